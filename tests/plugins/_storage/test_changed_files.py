"""A loaded model never gives other scores because a file changed."""

import shutil
from pathlib import Path

import pytest
from helpers import MLP, fit_model, get_shared_model, make_prose, write_feature, write_file

from harness import HarnessError
from harness.plugins.model import LanguageModel


@pytest.mark.parametrize("is_used", [False, True])
def test_model_keeps_its_scores_when_its_file_is_overwritten(is_used):
    get_shared_model().save("live.bin", automata=["gate"])
    write_file("corpus.txt", make_prose(500, 1))
    fit_model().save("new.bin")
    language_model = LanguageModel.load("live.bin")
    if is_used:
        language_model.score_text("The dog")
    shutil.copyfile("new.bin", "live.bin")
    assert language_model.score_text("The cat") == get_shared_model().score_text("The cat")


@pytest.mark.parametrize("backend", ["automaton", "trie"])
@pytest.mark.parametrize("unit", ["char", "word"])
def test_state_of_another_model_is_refused(backend, unit):
    first = LanguageModel.fit("small.toml", [f"corpus.unit={unit}"], backend)
    first.save("first.bin")
    write_file("corpus.txt", make_prose(6_000, 1))
    second = LanguageModel.fit("small.toml", [f"corpus.unit={unit}"], backend)
    _, state = first.advance_state(first.get_start_state(), "a")
    for other, model in ((second, None), (first, "kneser_ney")):
        with pytest.raises(HarnessError, match="not from this model"):
            other.advance_state(state, "a", model)
        with pytest.raises(HarnessError, match="not from this model"):
            other.get_top_tokens(state, model=model)
    loaded = LanguageModel.load("first.bin", backend=backend)
    assert loaded.advance_state(state, "a") == first.advance_state(state, "a")


@pytest.mark.parametrize("gate", [[], MLP], ids=["linear", "mlp"])
@pytest.mark.parametrize("side", ["newest", "oldest"])
def test_probe_reaches_a_rare_token_at_the_full_depth(gate, side):
    write_file("corpus.txt", make_prose(3_000) + "¶" + make_prose(3_000, 1))
    write_feature("mine", "return contexts.entropy")
    fit_model(*gate, "model.features=['r','mine']").save("model.bin")
    is_changed = f"(contexts.{side}_token == contexts.vocabulary.ids['¶']) & (contexts.depth == 3)"
    write_feature("mine", f"return contexts.entropy + ({is_changed})")
    with pytest.raises(HarnessError, match="predicts differently"):
        LanguageModel.load("model.bin")


def test_warning_about_an_edit_says_what_was_checked(caplog):
    write_feature("mine", "return contexts.entropy")
    fit_model("model.features=mine").save("model.bin")
    path = Path("features/mine.py")
    path.write_text(path.read_text() + "# a comment\n")
    LanguageModel.load("model.bin")
    assert "stored positions are the same, but others may differ" in caplog.text
