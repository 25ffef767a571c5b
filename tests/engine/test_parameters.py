"""Keyword parameters of features and views, and functions and text inside a config."""

import json
from pathlib import Path

import pytest
from helpers import MLP, compute_perplexity, fit_model, get_figures, run_cell, write_file

import harness
from harness import HarnessError, Vocabulary
from harness.plugins.model import LanguageModel

SMOOTHED = """
    from typing import Literal
    from harness import feature

    @feature
    def smoothed(
        contexts,
        *,
        strength: float = 1.0,
        side: Literal["forward", "reverse"] = "forward",
        depths: list[int] | None = None,
        power=1,
    ):
        counts = contexts if side == "forward" else contexts.reverse
        return (counts.mass / (1e-9 + counts.mass + strength * counts.types)) ** power
"""
MINE = "model.features=smoothed"


@pytest.fixture(autouse=True)
def write_smoothed(working_directory):
    write_file("features/smoothed.py", SMOOTHED)


def test_parameters_come_from_tables_overrides_and_grids():
    expected = [compute_perplexity(MINE, f"features.smoothed.strength={n}") for n in (1, 4)]
    assert expected[0] == pytest.approx(compute_perplexity("model.features=r"))
    assert expected[0] != expected[1]
    for grid in (
        "{'features.smoothed.strength'=[1,4]}",
        "{features.smoothed.strength=[1,4]}",
        "{features.smoothed=[{strength=1},{strength=4}]}",
    ):
        results = harness.run("small.toml", [MINE, f"grid={grid}"])
        assert [result["heldout"]["gate"]["ppl"] for result in results] == expected
        assert (
            compute_perplexity(MINE, f"grid={grid}", "features.smoothed.strength=4") == expected[1]
        )
    write_file("small.toml", Path("small.toml").read_text() + "[features.smoothed]\nstrength = 4")
    assert compute_perplexity(MINE) == expected[1]
    assert compute_perplexity(MINE, "features={}") == expected[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("smoothed.strength=high", "features.smoothed.strength must be of type float"),
        ("smoothed.strenght=1", "Did you mean 'features.smoothed.strength'"),
        ("smoothed.side=back", "unknown features.smoothed.side 'back'"),
        ("smoothed.depths=[1.5]", "depths must be of type int"),
        ("smoothed.power=0.5", "power must be of type int"),
        ("smothed.strength=1", "unknown feature 'smothed'"),
        ("r.strength=1", "unknown key 'features.r.strength'"),
    ],
)
def test_invalid_parameter_is_reported_by_key(override, message):
    with pytest.raises(HarnessError, match=message):
        run_cell(MINE, f"features.{override}")


def test_saved_model_keeps_its_parameters_and_defaults():
    language_model = fit_model(MINE, "features.smoothed.side=reverse")
    language_model.save("model.bin")
    write_file("features/smoothed.py", SMOOTHED.replace("= 1.0", "= 9.0"))
    expected = language_model.log_probs("The cat").tolist()
    assert LanguageModel.load("model.bin").log_probs("The cat").tolist() == expected


def test_unused_parameters_warn_and_are_not_saved(caplog):
    fit_model("features.smoothed.strength=2").save("model.bin")
    assert "[features.smoothed] has no effect" in caplog.text
    Path("features/smoothed.py").unlink()
    assert len(LanguageModel.load("model.bin").log_probs("The")) == 3


def test_views_take_parameters():
    source = "import harness\n@harness.plugin('view')\ndef view(text, *, size: int = 1): return "
    write_file("plugins/coarse.py", source + "text.tokens // size")
    overrides = [*MLP, "model.views=coarse"]
    results = harness.run("small.toml", [*overrides, "grid={views.coarse.size=[1,5]}"])
    assert get_figures(results[1:]) == get_figures([run_cell(*overrides, "views.coarse.size=5")])
    assert get_figures(results[1:]) != get_figures(results[:1])


def test_feature_can_call_a_shipped_feature():
    source = "from harness import feature\nfrom harness.features.r import reliability\n"
    write_file("features/twice.py", source + "@feature\ndef twice(c): return 2 * reliability(c)")
    expected = compute_perplexity("model.features=r")
    assert compute_perplexity("model.features=twice") == pytest.approx(expected)


def make_config(*features):
    text = Path("corpus.txt").read_text("utf-8")
    return {"corpus": {"text": text}, "model": {"depth": 3, "features": list(features)}}


@harness.feature
def reliability(contexts, *, strength: float = 1.0):
    return contexts.mass / (contexts.mass + strength * contexts.types)


def test_functions_and_text_stand_for_files():
    expected = run_cell("model.features=['l','smoothed']", "features.smoothed.strength=4")
    [result] = harness.run(make_config("l", reliability), ["features.reliability.strength=4"])
    assert result["heldout"]["gate"]["ppl"] == pytest.approx(expected["heldout"]["gate"]["ppl"])
    assert list(result["theta"]) == ["l", "reliability", "bias"]
    assert harness.run(result["config"])[0]["heldout"] == result["heldout"]
    stored_corpus = json.loads(json.dumps(result))["config"]["corpus"]
    with pytest.raises(HarnessError, match="only the label"):
        harness.run({"corpus": stored_corpus})


def test_functions_with_one_name_stay_distinct_and_are_never_reused():
    def make_feature(divisor):
        return lambda contexts: contexts.mass % divisor

    config = make_config() | {"grid": {"model.features": [[make_feature(2)], [make_feature(3)]]}}
    first, second = harness.run(config, out="out")
    assert first["heldout"]["gate"] != second["heldout"]["gate"]
    [result] = harness.run(make_config(make_feature(3)), out="out")
    assert result["heldout"] == second["heldout"]


def test_saving_explains_how_to_move_a_function_to_a_file(caplog):
    with pytest.raises(HarnessError, match=r"in features/reliability\.py"):
        LanguageModel.fit(make_config(reliability)).save("model.bin")
    assert not Path("model.bin").exists()
    harness.run(make_config(reliability), out="out")
    assert "in features/reliability.py" in caplog.text


def test_tabulate_covers_special_ids_and_distinguishes_closures():
    vocabulary = Vocabulary("char", ["a", " "], is_open=True)
    assert vocabulary.tabulate(str).tolist() == ["a", " ", "<unk>", "<s>", "\n"]

    def tabulate_equality(expected):
        return vocabulary.tabulate(lambda text: text == expected)

    assert tabulate_equality("a") is tabulate_equality("a")
    assert [tabulate_equality(text).argmax() for text in "a "] == [0, 1]
