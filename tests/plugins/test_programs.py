import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    BOS,
    copy_stored_files,
    learn_programs,
    save_shard,
    write_activations,
    write_file,
)

from harness import HarnessError
from harness.plugins._activations.summary import FEW_FIRINGS, TRIVIAL
from harness.plugins._storage.run_directory import list_history_files
from harness.plugins.programs import fit_programs
from harness.plugins.show import show_feature


@pytest.fixture(autouse=True)
def activations(working_directory):
    return write_activations()


def test_dead_features_are_counted_and_excluded_tokens_are_unused():
    overrides = ["programs.method=greedy", "activations.exclude=['a', 1]"]
    result = fit_programs("programs.toml", overrides)
    assert (result["features"], result["dead_features"]) == (17, [16])
    used_tokens = {token for program in result["programs"] for token in program["tokens"]}
    assert used_tokens.isdisjoint({0, 1, BOS})


def test_earlier_run_in_the_same_directory_can_still_be_shown():
    learn_programs("programs.method=greedy", out="out")
    expected = show_feature("out", 13)
    learn_programs(out="out")
    assert show_feature("out", 13) != expected
    assert show_feature(list_history_files(Path("out"))[-1], 13) == expected


@pytest.mark.parametrize("name", ["programs.py", "programs.jsonl"])
def test_edited_output_needs_force(name, run_cli):
    learn_programs(out="out")
    edited_text = Path("out", name).read_text("utf-8") + "\n"
    write_file(f"out/{name}", edited_text)
    with pytest.raises(HarnessError, match=f"{name} exists.*--force"):
        learn_programs(out="out")
    assert Path("out", name).read_text("utf-8") == edited_text
    process = run_cli("programs", "programs.toml", "--out=out", "--force", "--json")
    assert json.loads(process.stdout)["dead"] == 1
    assert Path("out", name).read_text("utf-8") != edited_text


def test_released_directory_accepts_a_new_run_and_keeps_the_old_one():
    copy_stored_files()
    expected = show_feature("programs-context-1", 1)
    learn_programs(
        "activations.path=shard-1.npz", "programs.method=exact", out="programs-context-1"
    )
    assert show_feature(list_history_files(Path("programs-context-1"))[-1], 1) == expected


def test_grid_is_chosen_on_validation_rows(activations, run_cli):
    grid = "grid={'programs.max_clauses'=[0,1]}"
    result = fit_programs("programs.toml", [grid], "out")
    assert result["varied"] == {"programs.max_clauses": 1}
    assert result["programs"] == learn_programs("programs.max_clauses=1")
    valid_scores = [cell["valid"]["mean_f1"] for cell in result["cells"]]
    assert valid_scores[0] == 0 < valid_scores[1]
    assert len(list_history_files(Path("out"))) == 2

    tokens, is_firing = activations
    is_firing[80:] = ~is_firing[80:]
    save_shard("all.npz", tokens, is_firing, width=17)
    output = run_cli("programs", "programs.toml", f"--set={grid}", "--json").stdout
    assert [cell["valid"]["mean_f1"] for cell in json.loads(output)["cells"]] == valid_scores
    assert "best on validation" in run_cli("programs", "programs.toml", f"--set={grid}").stdout


def test_means_have_intervals_and_weak_scores_have_flags(activations):
    tokens, is_firing = activations
    is_firing[..., 0] = True
    is_firing[80:, :, 1] = False
    save_shard("all.npz", tokens, is_firing)
    result = fit_programs("programs.toml", out="out")
    programs = result["programs"]
    assert [item["flags"] for item in programs[:3]] == [[TRIVIAL], [FEW_FIRINGS], []]
    assert f"warning: {FEW_FIRINGS}" in show_feature("out", 1)
    f1_scores = [program["test_f1"] for program in programs]
    weights = [program["test_firings"] for program in programs]
    assert result["weighted_test_f1"] == pytest.approx(np.average(f1_scores, weights=weights))
    for name, interval in result["intervals"].items():
        assert interval["low"] < result[name] < interval["high"]
    half_width = result["intervals"]["mean_test_f1"]["high"] - result["mean_test_f1"]
    assert half_width == pytest.approx(1.96 * np.std(f1_scores) / np.sqrt(16), rel=0.25)
    for program in programs:
        shown_source = show_feature("out", program["feature"], 0).split("\n\n")[1]
        assert program["lines"] == len(shown_source.split("\n"))
