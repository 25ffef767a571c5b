import json
from pathlib import Path

import pytest
from helpers import write_file

import harness
from harness import HarnessError
from harness.plugins.model import LanguageModel
from harness.plugins.report import write_report
from harness.plugins.survey import survey_models
from harness.plugins.table import tabulate_runs

SMALL_TREE = "--set=tree.hidden=[8]"


@pytest.mark.parametrize("unit", ["char", "word", pytest.param("byte", marks=pytest.mark.slow)])
def test_corpus_alone_compares_the_models_and_names_the_winner(unit, run_cli):
    arguments = ["run", "--corpus=corpus.txt", f"--set=corpus.unit={unit}", SMALL_TREE, "--out=out"]
    conclusion = run_cli(*arguments).stdout.splitlines()[-1]
    results = json.loads(run_cli(*arguments, "--json").stdout)
    models = [tuple(result["varied"].values()) for result in results]
    names = ["kneser_ney", "linear", "discount", "tree"]
    assert models == [*((name, False) for name in names), ("tree", True)]
    best = min(results, key=lambda result: result["valid"]["gate"]["bits_per_byte"])
    model_path = Path("out/cells", best["key"], "model.bin")
    assert conclusion.startswith(best["varied"]["model.gate"])
    assert f"{model_path}," in conclusion
    assert conclusion.endswith("out/best.toml")
    assert LanguageModel.load(model_path).vocabulary.unit == unit
    assert len(Path("out/best.toml").read_text().splitlines()) < 30
    [rerun] = harness.run("out/best.toml")
    assert rerun["heldout"] == best["heldout"]


@pytest.mark.parametrize("override", ["model.gate=mlp", "grid={'model.depth'=[1,2]}"])
def test_survey_refuses_settings_that_need_a_config(override):
    with pytest.raises(HarnessError, match="a config"):
        survey_models(["corpus.txt"], [override])


@pytest.mark.parametrize("command", [["run"], ["ablate", "--try=h"], ["select"]])
def test_corpus_replaces_the_files_and_the_split_of_a_config(command, run_cli):
    config = """
        [corpus]
        unit = "word"
        train = "missing.jsonl"
        train_sha256 = "00"
        heldout = "missing too.jsonl"
        format = "jsonl"
        [split]
        ranges = [[0, 99999999]]
        [model]
        depth = 1
    """
    write_file("other.toml", config)
    result = json.loads(run_cli(*command, "other.toml", "--corpus=corpus.txt", "--json").stdout)
    record = result[0] if command == ["run"] else result
    assert [Path(name).name for name in record["checksums"]] == ["corpus.txt"]
    assert (record["config"]["corpus"]["unit"], record["config"]["model"]["depth"]) == ("word", 1)


@pytest.mark.parametrize("name", ["corpus.txt", "."])
def test_text_in_place_of_a_config_suggests_the_option(name, run_cli):
    assert f"use --corpus {name}" in run_cli("run", name, status=2).stderr
    assert "--corpus PATH" in run_cli("run", status=2).stderr


@pytest.mark.parametrize(("name", "unit"), [("best", "char"), ("ptb", "word")])
def test_tree_gate_alone_has_the_inputs_of_the_record(name, unit):
    [record_cell] = harness.load_cells(harness.ROOT / "configs" / f"{name}.toml")
    [cell] = harness.load_cells({"corpus": {"unit": unit}, "model": {"gate": "tree"}})
    assert cell.config["model"]["views"]
    assert cell.config["model"] | {"baselines": ["kneser_ney"]} == record_cell.config["model"]


def test_run_leads_with_the_answer_and_says_when_the_linear_gate_loses(run_cli):
    write_file("corpus.txt", "\n".join(harness.python_docs.values())[:60_000])
    output = run_cli("run", "small.toml", "--set=model.features=[]").stdout
    answer, _, tables = output.partition("\n\n")
    assert answer.startswith("linear has a held-out perplexity of")
    assert "above Kneser-Ney's" in " ".join(answer.split())
    assert "model.gate=discount" in answer
    assert "Perplexity (ppl) is" in tables
    output = run_cli("run", "small.toml", "--set=model.gate=discount").stdout
    assert "model.gate=discount" not in output
    assert "How long a context is." in output


def test_table_and_report_of_several_runs_show_only_what_was_set():
    harness.run("small.toml", out="first")
    harness.run("small.toml", ["model.gate=mlp", "mlp.epochs=1"], out="second")
    assert not [key for key in tabulate_runs("first", "second")[0] if "." in key]
    pytest.importorskip("matplotlib", reason='pip install ".[report]"')
    write_report(["first", "second"])
    assert "max_positions" not in Path("report-cells.csv").read_text("utf-8-sig")
    assert "2,second," in Path("report-cells.csv").read_text("utf-8-sig")
    assert "change low" in Path("report-perplexity.csv").read_text("utf-8-sig")
    write_report("first")
    assert "change" not in Path("first/report-perplexity.csv").read_text("utf-8-sig")
