import json

import numpy as np
import pytest
from helpers import (
    PROGRAM_METHODS,
    copy_stored_files,
    learn_programs,
    save_shard,
    write_activations,
    write_file,
)

from harness import HarnessError
from harness.plugins.apply import apply_programs


@pytest.mark.parametrize("method", PROGRAM_METHODS)
def test_applying_to_the_test_rows_gives_the_test_scores(method, run_cli):
    tokens, is_firing = write_activations()
    programs = learn_programs(f"programs.method={method}", out="out")
    save_shard("other.npz", tokens[80:], is_firing[80:])
    write_file("other.toml", '[activations]\npath = "other.npz"\nvocabulary = "vocabulary.json"')
    result = json.loads(run_cli("apply", "out", "other.toml", "--json").stdout)
    assert [item["f1"] for item in result["programs"]] == [item["test_f1"] for item in programs]
    assert result["mean_f1"] == pytest.approx(result["mean_test_f1"])
    assert "mean F1" in run_cli("apply", "out", "other.toml").stdout


def test_feature_that_never_fires_scores_zero_and_counts_in_the_mean():
    tokens, is_firing = write_activations()
    learn_programs(out="out")
    is_firing[..., 1:] = False
    save_shard("all.npz", tokens, is_firing)
    result = apply_programs("out", "programs.toml")
    first, *others = result["programs"]
    assert [program["f1"] for program in others] == [0] * 15
    assert (result["silent"], result["mean_f1"]) == (15, pytest.approx(first["f1"] / 16))
    assert result["weighted_f1"] == pytest.approx(first["f1"])
    assert first["f1"] > 0.8


def test_activations_of_another_sae_are_refused():
    tokens, _ = write_activations()
    learn_programs(out="out")
    save_shard("all.npz", tokens, np.ones((*tokens.shape, 20)), width=20)
    with pytest.raises(HarnessError, match="not from the same SAE"):
        apply_programs("out", "programs.toml")


@pytest.mark.parametrize("directory", ["programs-context-1", "programs-greedy-1"])
def test_released_programs_can_be_applied(directory):
    copy_stored_files()
    config = {"activations": {"path": "shard-1.npz", "vocabulary": "vocabulary.json"}}
    assert apply_programs(directory, config)["mean_f1"] > 0.5
