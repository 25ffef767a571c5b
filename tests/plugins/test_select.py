import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from helpers import TWO_FILES, write_feature, write_file

import harness
from harness import HarnessError
from harness.plugins.runs import list_runs
from harness.plugins.select import select_features


def test_chosen_config_reproduces_the_final_perplexity(run_cli):
    write_file("corpus.txt", topics["specialnames"])
    write_feature("useless", "return np.zeros(len(contexts))")
    options = ["--set=model.features=['l','useless']", "--set=features.log_kl_gain.offset=0.5"]
    process = run_cli("select", "small.toml", *options, "--out=out", "--json")
    record = json.loads(process.stdout)
    changes = {step["name"]: step["change"] for step in record["steps"]}
    assert changes["useless"] == "left out"
    assert "useless" not in record["features"]
    assert record["ppl"] < 0.98 * record["initial_ppl"]
    assert f"added {record['steps'][0]['name']}" in process.stderr

    [result] = harness.run("out/selected.toml")
    assert result["config"]["model"]["features"] == record["features"]
    assert result["config"]["features"]["log_kl_gain"] == {"offset": 0.5}
    assert result["valid"]["gate"]["ppl"] == pytest.approx(record["ppl"], rel=1e-4)
    assert [run["kind"] for run in list_runs("out")] == ["selection"]


def test_selection_is_independent_of_heldout_text():
    def list_steps(heldout_text):
        write_file("heldout.txt", heldout_text)
        return select_features("small.toml", [TWO_FILES, "model.features=l"])["steps"]

    assert list_steps("one text") == list_steps("and quite another") != []


def test_edited_config_is_not_replaced():
    select_features({"corpus": {"text": Path("corpus.txt").read_text("utf-8")}}, out="out")
    assert len(harness.run("out/selected.toml")) == 1
    with pytest.raises(HarnessError, match="is an input"):
        select_features("out/selected.toml", out="out")
    write_file("out/selected.toml", "# edited")
    with pytest.raises(HarnessError, match="--force"):
        select_features("small.toml", out="out")


@pytest.mark.slow
def test_tree_gate_is_selected_with_quick_fits_and_written_at_full_size():
    overrides = ["model={gate='tree', depth=1, views=[], features=[]}", "tree.epochs=1"]
    record = select_features("small.toml", overrides, out="out", seeds=2)
    assert record["quick"]["tree.hidden"] == [32, 16]
    assert record["ppl"] < 0.9 * record["initial_ppl"]
    assert not record["label"]
    [result] = harness.run("out/selected.toml")
    assert result["config"]["tree"]["hidden"] == [128, 32]
