import hashlib
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FEATURE_GRID,
    MLP,
    copy_stored_files,
    get_figures,
    make_prose,
    run_cell,
    start_cli,
    wait_until,
    write_feature,
    write_file,
)

import harness
from harness import HarnessError
from harness.plugins._storage.run_directory import list_history_files
from harness.plugins.model import LanguageModel

FEATURE_DRIVEN_CHAIN = """
    import numpy as np
    from harness import BackoffChain, plugin

    @plugin("model")
    class MeanFeature(BackoffChain):
        def compute_weights(self, batch):
            columns = list(self.components.features.compute_columns(batch).values())
            trust = np.append(0, np.clip(np.mean(columns, axis=0), 0.1, 0.9))
            return self.interpolate_counts(batch.table.forward, trust)
"""


def list_reused(*overrides):
    return [result["reused"] for result in harness.run("small.toml", overrides, "out")]


def test_run_records_what_is_needed_to_repeat_it():
    result = run_cell(out="out")
    record = json.loads(Path("out/results.json").read_text())
    checksum = hashlib.sha256(Path("corpus.txt").read_bytes()).hexdigest()
    assert record["cells"] == [result]
    assert result["checksums"] == {str(Path("corpus.txt").absolute()): checksum}
    assert record["versions"]["numpy"] == np.__version__
    assert get_figures(harness.run(result["config"])) == get_figures([result])


@pytest.mark.parametrize("gate", ["linear", "mean_feature"])
def test_grid_cells_equal_single_runs(gate):
    write_feature("mine", "return contexts.entropy")
    write_file("plugins/mean_feature.py", FEATURE_DRIVEN_CHAIN)
    results = harness.run("small.toml", [FEATURE_GRID, f"model.gate={gate}"])
    assert len({result["heldout"]["gate"]["ppl"] for result in results}) == 6
    for result in results:
        assert get_figures(harness.run(result["config"])) == get_figures([result])


def test_cells_are_compared_on_common_positions():
    first, second = harness.run("small.toml", ["fit.recipe=published", "grid.model.depth=[1,5]"])
    change = second["versus"]
    assert change["positions"] == second["heldout"]["gate"]["positions"] == 295
    assert change["low"] < change["delta"] < change["high"] < 0
    assert "versus" not in first


def test_edits_rerun_exactly_the_affected_cells():
    write_file("features/_shared.py", "POWER = 1")
    write_feature("mine", "from ._shared import POWER; return contexts.entropy ** POWER")
    assert list_reused(FEATURE_GRID) == [False] * 6
    assert list_reused(FEATURE_GRID) == [True] * 6
    write_file("features/_shared.py", "POWER = 2")
    assert list_reused(FEATURE_GRID) == [True, False] * 3
    write_feature("mine", "return contexts.kl_gain")
    assert list_reused(FEATURE_GRID) == [True, False] * 3
    write_file("corpus.txt", make_prose(6_000, 1))
    assert list_reused(FEATURE_GRID) == [False] * 6


@pytest.mark.parametrize("overrides", [[], ["output.save=[]"], MLP], ids=["linear", "bare", "mlp"])
@pytest.mark.parametrize("is_read_on_import", [True, False])
def test_cell_is_rerun_when_a_table_changes_outside_the_probe(overrides, is_read_on_import):
    load_table = "TABLE = np.loadtxt('table.txt')\n"
    body = "return TABLE[contexts.tokens[:, -1]]"
    if is_read_on_import:
        write_feature("mine", body, preamble=load_table)
    else:
        write_feature("mine", load_table + body)
    write_file("corpus.txt", make_prose(3_000) + "~~~" + make_prose(3_000, 1))
    overrides = [*overrides, "model.features=mine"]
    table = np.arange(26.0)  # "~" is the last but one symbol
    np.savetxt("table.txt", table)
    assert list_reused(*overrides) + list_reused(*overrides) == [False, True]
    table[-2] = -50
    np.savetxt("table.txt", table)
    assert list_reused(*overrides) + list_reused(*overrides) == [False, True]
    assert get_figures([run_cell(*overrides, out="out")]) == get_figures([run_cell(*overrides)])


def test_cell_is_rerun_when_its_probe_changes(monkeypatch):
    write_feature("mine", "import os; return contexts.entropy ** float(os.environ['POWER'])")
    monkeypatch.setenv("POWER", "1")
    assert list_reused("model.features=mine") == [False]
    monkeypatch.setenv("POWER", "2")
    assert list_reused("model.features=mine") == [False]
    assert list_reused("model.features=mine") == [True]


@pytest.mark.parametrize("name", ["model.bin", "scores.npz", "result.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_cell_with_a_missing_or_truncated_file_is_rerun(name, damage):
    result = run_cell(out="out")
    damage(Path("out/cells", result["key"], name))
    assert list_reused() == [False]
    assert LanguageModel.load("out").log_probs("The").shape == (3,)


def test_reused_cells_are_announced(run_cli):
    harness.run("small.toml", ["grid.model.depth=[1,3]"], "out")
    process = run_cli("run", "small.toml", "--set=grid.model.depth=[1,2,3]", "--out=out")
    assert "reused 2 of 3 cells: 1, 3\n" in process.stderr


def test_foreign_or_edited_results_file_needs_force(run_cli):
    write_file("out/results.json", '{"accuracy": 0.9}')
    assert "--force" in run_cli("run", "small.toml", "--out=out", status=2).stderr
    assert [path.name for path in Path("out").iterdir()] == ["results.json"]
    run_cli("run", "small.toml", "--out=out", "--force")
    run_cell("model.depth=2", out="out")
    write_file("out/results.json", Path("out/results.json").read_text().replace("run", "mine"))
    with pytest.raises(HarnessError, match=r"results\.json exists"):
        run_cell(out="out")


def test_released_run_directory_accepts_new_runs():
    copy_stored_files()
    run_cell(out="run-1")
    assert len(list_history_files(Path("run-1"))) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_grid_resumes(run_cli, signal_number):
    body = """
        while os.path.exists("hold"):
            time.sleep(0.02)
        return contexts.entropy
    """
    write_feature("mine", body, preamble="import os, time")
    Path("hold").touch()
    arguments = ["run", "small.toml", "--set", FEATURE_GRID, "--json", "--out", "out"]
    with start_cli(*arguments) as process:
        wait_until(lambda: list(Path("out").glob("cells/*/result.json")))
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    Path("hold").unlink()
    finished_count = len(list(Path("out").glob("cells/*/result.json")))
    results = json.loads(run_cli(*arguments).stdout)
    assert 0 < sum(result["reused"] for result in results) == finished_count < 6
    assert get_figures(results) == get_figures(harness.run("small.toml", [FEATURE_GRID]))


def test_concurrent_runs_can_share_a_directory():
    write_feature("mine", "return contexts.entropy")
    arguments = ["run", "small.toml", "--set", FEATURE_GRID, "--json", "--out", "out"]
    processes = [start_cli(*arguments) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in processes)
    assert get_figures(first) == get_figures(second)
    assert len(list_history_files(Path("out"))) == 2
    for result in first:
        assert LanguageModel.load(Path("out/cells", result["key"])).log_probs("The").shape == (3,)


def test_gate_is_compared_with_each_baseline_in_pairs():
    result = run_cell()
    assert list(result["versus_baselines"]) == ["unigram", "witten_bell", "kneser_ney"]
    for name, change in result["versus_baselines"].items():
        scores = result["heldout"]
        assert change["delta"] == pytest.approx(scores["gate"]["ppl"] - scores[name]["ppl"])
        assert change["low"] < change["delta"] < change["high"]
    paired = result["versus_baselines"]["kneser_ney"]
    assert paired["high"] - paired["low"] < scores["gate"]["high"] - scores["gate"]["low"]


def test_invalid_combinations_are_skipped(caplog):
    np.save("ids.npy", np.arange(20_000) % 11_000)
    grid = "grid={model.gate=['product','linear','mlp'],model.views=[['skips'],[]]}"
    overrides = ["corpus={path='ids.npy',unit='ids'}", "mlp={hidden=[4],epochs=1}", grid]
    results = harness.run("small.toml", overrides, out="out")
    assert [result["varied"]["model.gate"] for result in results] == ["linear", "mlp", "mlp"]
    assert [result["versus"]["cell"] for result in results[1:]] == [0, 0]
    assert caplog.text.count("skipped the cell") == 3
    assert len(json.loads(Path("out/results.json").read_text())["skipped_cells"]) == 3


def test_notes_report_fallbacks_and_unconverged_fits(monkeypatch):
    write_file("corpus.txt", "abc" * 1_000)  # no n-gram is a singleton
    assert "kneser_ney: the discounts of order 1" in run_cell()["notes"][0]
    assert run_cell("model.baselines=[]")["notes"] == []
    monkeypatch.setattr(harness, "_BFGS_MAX_ITERATIONS", 2)
    assert run_cell("model.baselines=[]")["notes"] == ["linear: did not converge in 2 steps"]
