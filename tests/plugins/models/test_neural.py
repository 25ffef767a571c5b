import math

import pytest
from helpers import TWO_FILES, make_prose, run_cell, write_file

from harness.plugins.model import LanguageModel

pytest.importorskip("torch", reason='pip install ".[neural]"')

NEURAL = ["model.baselines=neural", "neural={hidden=32,window=4,steps=300,rate=0.01}"]


def test_residual_starts_at_its_prior():
    scores = run_cell(*NEURAL, "neural.residual=true", "neural.steps=0")["heldout"]
    assert scores["neural"]["ppl"] == pytest.approx(scores["gate"]["ppl"], rel=1e-6)


@pytest.mark.parametrize("option", ["sidecar=0", "sidecar=1", "residual=true"])
def test_neural_model_learns_and_is_proper_causal_and_saved(option):
    text = "Zebra " + make_prose(500, 1)
    write_file("heldout.txt", text)
    score = run_cell(*NEURAL, f"neural.{option}", TWO_FILES, out="out")["heldout"]["neural"]
    assert score["ppl"] < 4
    language_model = LanguageModel.load("out")
    mean_log_prob = language_model.log_probs(text, "neural").mean()
    assert math.exp(-mean_log_prob) == pytest.approx(score["ppl"], rel=1e-5)
    first = language_model.distributions(text[:50] + "aaa", "neural")
    second = language_model.distributions(text[:50] + "T?b", "neural")
    assert first.sum(axis=1) == pytest.approx(1)
    assert first[:51] == pytest.approx(second[:51], abs=1e-7)
