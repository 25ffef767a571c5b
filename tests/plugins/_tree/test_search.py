"""One call at a time, with a vocabulary that is large enough for the tree to be searched."""

import random
from functools import cache

import numpy as np
import pytest
from helpers import FLOAT32_TOLERANCE

from harness.plugins._tree.search import TreeBackend
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel


def make_words(count, seed):
    """Each word depends on the one before it. The rarest are unknown to a model."""
    generator = random.Random(seed)
    words = []
    index = 0
    for _ in range(count):
        index = (7 * index + int(generator.paretovariate(0.7))) % 900 * (generator.random() < 0.8)
        words.append(
            "\n" if generator.random() < 0.1 and words[-1:] not in ([], ["\n"]) else f"w{index}"
        )
    return words


@cache
def get_model(tree_count):
    config = {
        "corpus": {"text": " ".join(make_words(20_000, 0)), "unit": "word", "min_count": 3},
        "model": {"gate": "tree", "baselines": []},
        "tree": {"hidden": [8], "fit_trees": 1, "ensemble": tree_count},
    }
    language_model = LanguageModel.fit(config)
    assert isinstance(language_model.get_backend(), TreeBackend)
    return language_model


@pytest.mark.parametrize("tree_count", [1, 3])
def test_search_finds_the_most_probable_tokens(tree_count):
    language_model = get_model(tree_count)
    state = language_model.get_start_state()
    for word in make_words(12, 1):
        _, state = language_model.advance_state(state, word)
        tokens, log_probs = zip(*language_model.get_top_tokens(state, 10**6), strict=True)
        for k in (0, 1, 10, 100):
            actual = language_model.get_top_tokens(state, k)
            assert [item for _, item in actual] == pytest.approx(
                log_probs[:k], abs=FLOAT32_TOLERANCE
            )
            expected = [log_probs[tokens.index(token)] for token, _ in actual]
            assert expected == pytest.approx(log_probs[:k], abs=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("tree_count", [1, 3])
def test_sampled_paths_follow_the_distribution(tree_count):
    language_model = get_model(tree_count)
    backend = language_model.get_backend()
    state = backend.read_prompt(language_model.encode_prompt("w1 w8"))
    expected = language_model.next_distribution("w1 w8")[:-1]
    samples = [backend.sample_directly(state, item) for item in np.arange(0.5, 600) / 600]
    frequencies = np.bincount(samples, minlength=len(expected)) / len(samples)
    assert frequencies == pytest.approx(expected / expected.sum(), abs=0.015)


def test_greedy_generation_takes_the_most_probable_known_token():
    language_model = get_model(3)
    tokens = generate(language_model, "w1", 8, temperature=0)
    for index, token in enumerate(tokens):
        context = "w1 " + language_model.decode(tokens[:index])
        assert token == language_model.next_distribution(context)[:-1].argmax()
    assert len(generate(language_model, length=20)) == 20


def test_state_stays_short_and_gives_the_scores_of_the_whole_text():
    language_model = get_model(1)
    words = make_words(1_500, 2)
    state = language_model.get_start_state()
    log_probs = []
    for word in words:
        log_prob, state = language_model.advance_state(state, word)
        log_probs.append(log_prob)
    expected = language_model.log_probs(" ".join(words))[: len(words)]
    assert log_probs == pytest.approx(expected, abs=FLOAT32_TOLERANCE)
    assert len(state) < 4 * len(words)
