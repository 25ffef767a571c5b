import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TREE,
    copy_stored_files,
    learn_programs,
    make_prose,
    run_cell,
    save_shard,
    write_activations,
    write_file,
)

from harness import HarnessError
from harness.plugins.report import write_report

pytest.importorskip("matplotlib", reason='pip install ".[report]"')

MARKUP = "<script>window.ran=1</script> <img/src=x/onerror=window.ran=1> =1+1 $x^$ "


@pytest.fixture
def open_report(run_cli):
    """Return a function that writes the report of `out` and opens it in a browser."""
    playwright = pytest.importorskip("playwright.sync_api", reason='pip install ".[dev]"')
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium_path).new_page()
        errors = []
        urls = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))

        def open_page():
            path = Path(run_cli("report", "out").stdout.strip())
            page.goto(path.absolute().as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("window.ran") is None
            return page

        yield open_page
        assert not errors
        assert all(url.startswith(("file:", "data:")) for url in urls)


def test_run_report_shows_users_text_as_text(run_cli, open_report):
    write_file("corpus.txt", (MARKUP + make_prose(150)) * 60)
    overrides = ["--set=corpus.unit=word", "--set=grid.model.depth=[1,2]"]
    run_cli("run", "small.toml", *overrides, "--out=out")
    page = open_report()
    assert page.locator("img").count() == 4
    assert MARKUP in page.inner_text("#passage")
    span = "document.querySelector('#passage span:nth-child(9)')"
    get_color = f"getComputedStyle({span}).backgroundColor"
    surprise_color = page.evaluate(get_color)
    page.click("text=by depth trusted")
    assert page.evaluate(get_color) != surprise_color
    with open("out/report-passage.csv", encoding="utf-8-sig", newline="") as file:
        tokens = {row["token"] for row in csv.DictReader(file)}
    assert "'=1+1" in tokens
    assert "=1+1" not in tokens


def test_ablation_report_lists_the_features(run_cli, open_report):
    run_cli("ablate", "small.toml", "--out", "out")
    assert "suffix_stats" in open_report().inner_text("#ablation")


def test_programs_report_can_be_searched(open_report):
    write_activations()
    tokens = np.random.default_rng(0).integers(3, size=(20, 20))
    save_shard("all.npz", tokens, tokens[..., None] == np.arange(3))
    write_file("vocabulary.json", json.dumps(["</script></pre>", MARKUP, " plain"]))
    learn_programs("programs.method=greedy", out="out")
    page = open_report()
    page.fill("#search", "{' plain'}")
    assert page.locator("#programs tbody tr:visible").count() == 1
    page.click("tr:visible summary")
    assert "hits" in page.inner_text("#programs")


def test_programs_report_sorts_and_plots_a_grid(open_report):
    write_activations()
    programs = learn_programs("grid={'programs.max_clauses'=[1,5]}", out="out")
    page = open_report()
    assert page.get_by_alt_text("Validation F1 against program length").count() == 1
    firing_counts = sorted(program["train_firings"] for program in programs)
    for expected in (firing_counts[::-1], firing_counts):
        page.click("#programs th:has-text('train firings')")
        cells = page.locator("#programs td:nth-child(6)").all_inner_texts()
        assert list(map(int, cells)) == expected


def test_programs_report_omits_examples_from_replaced_shards():
    write_activations()
    learn_programs(out="out")
    assert "<mark>" in write_report("out").read_text("utf-8")
    write_activations(seed=1)
    content = write_report("out").read_text("utf-8")
    assert "<mark>" not in content
    assert "changed after this run" in content


def test_report_without_a_saved_model_says_why_and_removes_stale_tables():
    run_cell(out="out")
    write_report("out")
    assert Path("out/report-passage.csv").exists()
    run_cell("output.save=[]", out="out")
    content = write_report("out").read_text("utf-8")
    assert "there is no saved model" in content
    assert "Errno" not in content
    assert not Path("out/report-passage.csv").exists()


def test_edited_table_needs_force():
    run_cell(out="out")
    write_report("out")
    write_file("out/report-trust.csv", "my notes")
    with pytest.raises(HarnessError, match=r"report-trust\.csv exists"):
        write_report("out")
    write_report("out", force=True)
    assert "mean trust" in Path("out/report-trust.csv").read_text("utf-8")


def test_released_run_directories_can_be_reported(run_cli):
    copy_stored_files()
    assert "oracle (oracle)" in run_cli("report", "run-1", "--out=-").stdout
    assert "<mark>" in write_report("programs-context-1").read_text("utf-8")


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_several_runs_are_plotted_against_the_key_that_differs(run_cli):
    for offset in (0.1, 10):
        run_cell(
            "model.features=log_kl_gain", f"features.log_kl_gain.offset={offset}", out=f"r{offset}"
        )
    run_cli("report", "r0.1", "r10")
    assert "perplexity by features.log_kl_gain.offset" in Path("report.html").read_text("utf-8")
    settings = [row["settings"] for row in read_table("report-cells.csv")]
    assert settings == [f"features.log_kl_gain.offset = {offset}" for offset in (0.1, 10)]


def test_feature_effects_have_the_sign_of_the_weights():
    result = run_cell("model.features=['r','l']", out="out")
    write_report("out")
    rows = read_table("out/report-effects.csv")
    assert [row["column"] for row in rows] == ["r", "l"]
    for row in rows:
        change = float(row["trust at high"]) - float(row["trust at low"])
        assert np.sign(change) == np.sign(result["theta"][row["column"]])


def test_tree_report_lists_classes_that_cover_the_text():
    run_cell(*TREE, "corpus.unit=word", out="out")
    write_report("out")
    rows = read_table("out/report-classes.csv")
    assert sum(float(row["share of the text"]) for row in rows) == pytest.approx(1)
    assert sum(2.0 ** -len(row["path"]) for row in rows) == 1
