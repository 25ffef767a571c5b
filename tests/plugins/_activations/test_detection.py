import runpy

import numpy as np
import pytest
from helpers import (
    BOS,
    PROGRAM_METHODS,
    copy_stored_files,
    learn_programs,
    save_shard,
    write_activations,
)

from harness import HarnessError
from harness.plugins._storage.run_store import read_run
from harness.plugins.apply import apply_programs
from harness.plugins.programs import fit_programs
from harness.plugins.show import show_feature

ROW_LENGTH = 50  # a window of 32 tokens, and one of 18


@pytest.fixture
def activations(working_directory):
    """Return the tokens [60, ROW_LENGTH] and the values [60, ROW_LENGTH, 3]."""
    write_activations()
    generator = np.random.default_rng(0)
    tokens = generator.choice(BOS, (60, ROW_LENGTH), p=[0.02] * 3 + [0.094] * 10)
    is_firing = tokens[..., None] == np.arange(3)
    is_firing ^= generator.random(is_firing.shape) < 0.01
    values = (is_firing * generator.uniform(0.1, 8, is_firing.shape)).astype(np.float32)
    values[48:] *= 1.5
    save_shard("all.npz", tokens, values)
    return tokens, values


@pytest.mark.parametrize("method", PROGRAM_METHODS)
def test_scores_match_a_direct_evaluation(activations, method):
    tokens, values = activations
    result = fit_programs("programs.toml", f"programs.method={method}", "out")
    predict_ids = runpy.run_path("out/programs.py")["predict_ids"]
    is_predicted = np.zeros(values[48:].shape, bool)
    for row, index, feature in np.ndindex(is_predicted.shape):
        is_predicted[row, index, feature] = predict_ids(feature, tokens[48 + row, : index + 1])

    shares = values[48:] / values[:48].max(axis=(0, 1))
    for band in result["recall_by_strength"]:
        is_in_band = (shares > 0) & (shares >= band["low"]) & (shares < (band["high"] or np.inf))
        assert band["firings"] == is_in_band.sum()
        assert band["recall"] == is_predicted[is_in_band].mean()
    positive, predicted = (
        np.vstack([item[:, :32].any(axis=1), item[:, 32:].any(axis=1)])
        for item in (shares > 0, is_predicted)
    )
    true_positive_rates = (positive & predicted).sum(axis=0) / positive.sum(axis=0)
    true_negative_rates = (~positive & ~predicted).sum(axis=0) / (~positive).sum(axis=0)
    expected = np.mean([true_positive_rates, true_negative_rates])
    assert result["mean_balanced_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("method", ["greedy", "context"])
def test_relative_threshold_uses_the_train_maximum_also_in_apply(activations, method):
    tokens, values = activations
    overrides = [f"programs.method={method}", "activations.relative_threshold=0.5"]
    programs = learn_programs(*overrides, out="out")
    is_strong = values >= 0.5 * values[:48].max(axis=(0, 1))
    expected = is_strong[48:].sum(axis=(0, 1)).tolist()
    assert [program["test_firings"] for program in programs] == expected

    save_shard("other.npz", tokens[48:], values[48:])
    applied = apply_programs("out", "programs.toml", "activations.path=other.npz")
    for program in applied["programs"]:
        for name in ("f1", "firings", "balanced_accuracy", "hits_by_strength"):
            assert program[name] == program[f"test_{name}"]


def test_examples_are_the_strongest_and_quantiles(activations, run_cli):
    tokens, values = activations
    learn_programs("programs.method=greedy", out="out")
    hit_values = np.sort(values[..., 0][(tokens == 0) & (values[..., 0] > 0)])[::-1]
    lines = show_feature("out", 0).partition("hits:\n")[2].splitlines()[:5]
    actual = [float(line.split()[1]) for line in lines]
    assert actual[:2] == pytest.approx(hit_values[:2], rel=0.01)
    ranks = [np.abs(hit_values - value).argmin() / len(hit_values) for value in actual[2:]]
    assert ranks == pytest.approx([1 / 6, 1 / 2, 5 / 6], abs=0.06)

    save_shard("other.npz", [[4, 0]], [[[0, 0, 0], [77, 0, 0]]])
    other_config = {"activations": {"path": "other.npz", "vocabulary": "vocabulary.json"}}
    assert "hits:\n  other      77  '[[a]]" in show_feature("out", 0, activations=other_config)
    assert "  other " in run_cli("show", "out", 0, "--activations=programs.toml").stdout


def test_relative_threshold_needs_a_run_with_maxima():
    copy_stored_files()
    config = read_run("programs-context-1", "programs").record["config"]
    with pytest.raises(HarnessError, match="train maximum"):
        apply_programs("programs-context-1", config, "activations.relative_threshold=0.5")
