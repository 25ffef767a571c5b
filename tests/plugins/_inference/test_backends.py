"""`score_text`, `score_texts` and the state methods, against `log_probs`."""

import math

import numpy as np
import pytest
from helpers import MLP, fit_model, for_each_gate, get_shared_model, make_prose, write_file

from harness import HarnessError
from harness.plugins.arpa import export_arpa
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel

TEXTS = ["The cat sat on a zebra", "cafe\u0301 food,\n", "Why?\n\n No <unk>\r\nknows"]
WORDS = ["The cat sat on a zebra \n", "cafe\u0301 food, \n", "Why? \n No <unk> \n knows \n"]

for_each_backend = pytest.mark.parametrize("backend", ["automaton", "trie"])


def list_tokens(index, unit):
    if unit == "word":
        return WORDS[index].split(" ")
    if unit == "byte":
        return list(TEXTS[index].encode())
    return list(TEXTS[index].replace("e\u0301", "é").replace("\r", ""))


def advance_through(language_model, tokens, bos=True):
    state = language_model.get_start_state(bos)
    log_probs = []
    for token in tokens:
        log_prob, state = language_model.advance_state(state, token)
        log_probs.append(log_prob)
    return log_probs, state


@for_each_gate
@pytest.mark.parametrize("unit", ["char", "byte", "word"])
def test_all_ways_of_scoring_agree(gate, unit):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    totals = language_model.score_texts(TEXTS)
    for index, text in enumerate(TEXTS):
        expected = language_model.log_probs(text)
        log_probs, _ = advance_through(language_model, list_tokens(index, unit))
        assert log_probs == pytest.approx(expected, abs=1e-4)
        assert language_model.score_text(text) == pytest.approx(expected.sum(), abs=1e-4)
        assert totals[index] == pytest.approx(expected.sum(), abs=1e-4)


@for_each_gate
def test_markers_can_be_left_out(gate):
    language_model = get_shared_model(*gate, "corpus.unit=word")
    texts = ["on a mat", "", "The dog"]
    for bos in (True, False):
        for eos in (True, False):
            token_lists = [text.split() + ["</s>"] * eos for text in texts]
            totals = [sum(advance_through(language_model, item, bos)[0]) for item in token_lists]
            expected = pytest.approx(totals, abs=1e-4)
            assert language_model.score_texts(texts, bos, eos) == expected
            assert [language_model.score_text(text, bos, eos) for text in texts] == expected


@for_each_backend
@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("eos", [True, False])
def test_sentence_scores_equal_kenlm(backend, bos, eos):
    kenlm = pytest.importorskip("kenlm", reason="docs/benchmarks.md explains how to build KenLM")
    language_model = LanguageModel.fit("small.toml", ["corpus.unit=word"], backend)
    export_arpa(language_model, "model.arpa")
    kenlm_model = kenlm.Model("model.arpa")
    lines = [*make_prose(500, 1).split("\n"), "zebra  The\tcat"]
    scores = [kenlm_model.score(line, bos, eos) * math.log(10) for line in lines]
    assert language_model.score_texts(iter(lines), bos, eos) == pytest.approx(scores, abs=1e-4)
    assert language_model.score_text(lines[-1], bos, eos) == pytest.approx(scores[-1], abs=1e-4)


@for_each_gate
@pytest.mark.parametrize("unit", ["char", "byte", "word"])
def test_top_tokens_are_sorted_and_can_be_fed_back(gate, unit):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    _, state = advance_through(language_model, list_tokens(0, unit)[:3])
    tokens, log_probs = zip(*language_model.get_top_tokens(state, k=1_000), strict=True)
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)
    assert list(log_probs) == sorted(log_probs, reverse=True)
    assert [token for token, _ in language_model.get_top_tokens(state, 2)] == list(tokens[:2])
    advanced = [language_model.advance_state(state, token)[0] for token in tokens]
    assert advanced == pytest.approx(log_probs, abs=1e-4)


@for_each_backend
def test_equal_contexts_have_equal_states(backend):
    language_model = LanguageModel.fit("small.toml", ["corpus.unit=word"], backend)
    endings = ["The cat sat on", "a cat sat on", "Why? \n", "", "the dog"]
    states = [advance_through(language_model, filter(None, text.split(" ")))[1] for text in endings]
    assert len(set(states)) == 3
    assert (states[0], states[2]) == (states[1], states[3])


@for_each_backend
@pytest.mark.parametrize("unit", ["char", "word"])
def test_invalid_state_or_token_raises_harness_error(backend, unit):
    language_model = LanguageModel.fit("small.toml", [f"corpus.unit={unit}"], backend)
    for state in (None, -1, 10**9, 1.0, b"abc", b"abcd"):
        with pytest.raises(HarnessError, match="state="):
            language_model.advance_state(state, "a")
        with pytest.raises(HarnessError, match="state="):
            language_model.get_top_tokens(state)
    for token in ("", "two words", 3, None, ["a", "a"]):
        with pytest.raises(HarnessError):
            language_model.advance_state(language_model.get_start_state(), token)
    with pytest.raises(HarnessError, match="score_text"):
        language_model.score_texts("one text")
    assert language_model.score_texts([]).shape == (0,)


@for_each_backend
def test_custom_chain_gets_the_root_and_reverse_counts(backend):
    source = """
        import numpy as np
        from harness import BackoffChain, plugin

        @plugin("model")
        class Custom(BackoffChain):
            def compute_weights(self, batch):
                forward, reverse = batch.table.forward, batch.table.reverse
                root_mass = forward.csr.counts[: forward.csr.offsets[1]].sum()
                odds = np.log(root_mass) / (1 + reverse.types[reverse.backoff_rows])
                return self.interpolate_counts(forward, odds / (1 + odds))
    """
    write_file("plugins/custom.py", source)
    language_model = LanguageModel.fit("small.toml", ["model.gate=custom"], backend)
    text = make_prose(40, 1)
    token_ids = language_model.encode(text).tokens[1:-1]
    expected = np.log(language_model.distributions(text)[np.arange(len(text)), token_ids])
    assert advance_through(language_model, text)[0] == pytest.approx(expected)


@for_each_backend
def test_closed_vocabulary_names_an_unknown_word(backend):
    overrides = ["corpus.unit=word", "corpus.vocabulary=closed"]
    language_model = LanguageModel.fit("small.toml", overrides, backend)
    expected = [language_model.log_probs(text).sum() for text in ("The cat", "a mat")]
    assert language_model.score_texts(["The cat", "a mat"]) == pytest.approx(expected)
    with pytest.raises(HarnessError, match="'zebra' is not in"):
        language_model.score_texts(["The cat", "a zebra"])


def test_backend_does_not_depend_on_earlier_calls(monkeypatch):
    assert fit_model().get_backend().name == "automaton"
    assert fit_model(*MLP).get_backend().name == "trie"
    with pytest.raises(HarnessError, match="mlp is not one"):
        LanguageModel.fit("small.toml", MLP, "automaton").score_text("The")

    language_model = fit_model("corpus={builtin='python-docs'}")
    monkeypatch.setattr("harness.plugins.model.build_automaton", None)
    for _ in range(50):
        generate(language_model, length=1)  # too small a job for an automaton
    monkeypatch.setattr("harness.plugins._inference.backends.get_memory_limit", lambda: 0)
    assert language_model.get_backend().name == "trie"
