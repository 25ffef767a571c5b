import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import GATES, TREE, fit_model, make_prose, run_cell, write_file
from reference import ArpaModel

import harness
from harness import HarnessError
from harness.plugins.arpa import export_arpa
from harness.plugins.model import LanguageModel

WORDS = "corpus.unit=word"


def make_other_prose(length, seed):
    """Text with some words of `make_prose`, and some of its own."""
    return make_prose(length, seed).replace("cat", "lynx").replace("the dog ate", "we saw QX")


def make_mixed_prose(line_count, seed):
    generator = random.Random(seed)
    sources = [make_prose(9_000, seed).split("\n"), make_other_prose(9_000, seed).split("\n")]
    lines = [generator.choice(generator.choice(sources)) for _ in range(line_count)]
    return "\n".join(lines) + " zebra\n"


def prepare_models(*overrides):
    """Save a model of other text, and return the overrides that mix it in."""
    write_file("other.txt", make_other_prose(8_000, 1))
    write_file("valid.txt", make_mixed_prose(80, 2))
    write_file("heldout.txt", make_mixed_prose(80, 3))
    run_cell("corpus.path=other.txt", *overrides, out="runs/other")
    parts = "corpus={train='corpus.txt',valid='valid.txt',heldout='heldout.txt'}"
    return [parts, "interpolation.models=runs/other"]


@pytest.mark.parametrize(
    ("unit", "other_overrides"),
    [
        ("word", []),
        ("char", ["corpus.vocabulary=closed", "model.depth=5"]),
        ("byte", GATES["discount"]),
        pytest.param("word", GATES["adaptive tree"], marks=pytest.mark.slow),
    ],
)
def test_mixture_is_proper_causal_and_self_contained(unit, other_overrides):
    unit_override = f"corpus.unit={unit}"
    overrides = [*prepare_models(unit_override, *other_overrides), unit_override]
    result = run_cell(*overrides, out="mixed")
    shutil.rmtree("runs")
    language_model = LanguageModel.load("mixed")
    heldout = result["heldout"]
    text = Path("heldout.txt").read_text("utf-8")
    assert math.exp(-language_model.log_probs(text).mean()) == pytest.approx(
        heldout["interpolation"]["ppl"]
    )
    assert heldout["interpolation"]["ppl"] < min(heldout[role]["ppl"] for role in ("gate", "other"))
    assert heldout["interpolation"]["versus"]["gate"]["high"] < 0
    assert heldout["interpolation"]["label"] == ("adaptive" if TREE[0] in other_overrides else "")

    encoded = language_model.encode("lynx QX Zz\n" + text[:150])
    positions = encoded.find_target_positions()
    for role in ("interpolation", "constant_interpolation", "other"):
        distributions = language_model.distributions(encoded, role)
        assert distributions.min() > 0
        assert distributions.sum(axis=1) == pytest.approx(1)
        expected = np.log(distributions[np.arange(len(positions)), encoded.tokens[positions]])
        assert language_model.log_probs(encoded, role) == pytest.approx(expected, abs=1e-5)
    state = language_model.get_start_state()
    for position, expected in zip(positions, language_model.log_probs(encoded), strict=True):
        token = language_model.get_backend().converter.get_token(encoded.tokens[position])
        log_prob, state = language_model.advance_state(state, token)
        assert log_prob == pytest.approx(expected, abs=1e-5)


def test_weights_are_fitted_on_validation_alone_and_gating_helps():
    overrides = [*prepare_models(WORDS), WORDS]
    result = run_cell(*overrides)
    assert result["heldout"]["interpolation"]["versus"]["constant_interpolation"]["delta"] < 0
    constant = run_cell(*overrides, "interpolation.weights=constant")["heldout"]
    assert constant["interpolation"]["ppl"] == result["heldout"]["constant_interpolation"]["ppl"]
    assert constant["gated_interpolation"]["ppl"] == result["heldout"]["interpolation"]["ppl"]
    write_file("heldout.txt", "quite another text")
    assert run_cell(*overrides)["valid"] == result["valid"]


def test_words_of_other_models_are_known_in_the_folds():
    write_file("corpus.txt", "".join(f"{make_prose(90, i)} word{i}\n" for i in range(100)))
    write_file("other.txt", " ".join(f"word{i}" for i in range(100)) + "\n" + make_prose(900))
    run_cell("corpus.path=other.txt", WORDS, out="other")
    alone = run_cell(WORDS)["valid"]["gate"]["unknown"]
    mixed = run_cell(WORDS, "interpolation.models=other")["valid"]["gate"]["unknown"]
    assert mixed <= alone - 9


def test_constant_mixture_exports_as_one_normalised_arpa_file():
    overrides = [*prepare_models(WORDS, "model.depth=2"), WORDS]
    export_arpa(LanguageModel.load("runs/other"), "other.arpa.gz", max_ngrams=150)
    language_model = fit_model(*overrides, "interpolation.models=['runs/other','other.arpa.gz']")
    with pytest.raises(HarnessError, match="--model constant_interpolation"):
        export_arpa(language_model, "mixed.arpa")
    export_arpa(language_model, "mixed.arpa", "constant_interpolation")
    text = Path("heldout.txt").read_text("utf-8")
    expected = language_model.log_probs(text, "constant_interpolation") / math.log(10)
    reference = ArpaModel(Path("mixed.arpa").read_text("utf-8"))
    sentences = [[*line.split(), "</s>"] for line in text.split("\n") if line.strip()]
    scores = [score for words in sentences for score in reference.score_sentence(words)]
    assert np.mean(scores) == pytest.approx(expected.mean(), abs=0.005)
    assert LanguageModel.load("mixed.arpa").distributions(text).sum(axis=1) == pytest.approx(1)


def test_commands_use_the_mixture_and_a_changed_model_is_refitted(run_cli):
    prepare_models(WORDS)
    config = (
        "[corpus]\npath='../corpus.txt'\nunit='word'\n[interpolation]\nmodels=['../runs/other']"
    )
    write_file("configs/mix.toml", config)
    output = run_cli("run", "configs/mix.toml", "--out=mixed").stdout
    assert output.startswith("interpolation has")
    assert "other depth 1 trust" in output
    assert "reused 1" in run_cli("run", "configs/mix.toml", "--out=mixed").stderr
    assert "weight" in run_cli("explain", "mixed", "The").stdout
    assert "lynx" in run_cli("generate", "mixed", "--length=2000").stdout
    assert "interpolation" in run_cli("table", "mixed").stdout
    [row] = json.loads(run_cli("score", "mixed", "heldout.txt", "--json").stdout)
    [alone] = json.loads(run_cli("score", "mixed", "heldout.txt", "--json", "--model=gate").stdout)
    assert row["bits_per_byte"] < alone["bits_per_byte"]
    run_cli("ablate", "configs/mix.toml", "--try=r")
    run_cell("corpus.path=valid.txt", WORDS, out="runs/other")
    assert "reused" not in run_cli("run", "configs/mix.toml", "--out=mixed").stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.unit=char", "has the unit word, and corpus.unit is char"),
        ("interpolation.models=missing", "no saved model at .*missing"),
        ("interpolation.models=[]", "must list"),
        ("interpolation.weights=equal", "unknown interpolation.weights"),
        ("model.gate=interpolation", "not a gate"),
        ("model.baselines=arpa", "not fitted"),
    ],
)
def test_invalid_settings_are_refused(override, message):
    with pytest.raises(HarnessError, match=message):
        harness.run("small.toml", [*prepare_models(WORDS), WORDS, override])
