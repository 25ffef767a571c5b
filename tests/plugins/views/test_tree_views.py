"""The views that read the tree gate's lexicon, or look across sentences."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_random_text

from harness import VIEW, Registry, Vocabulary
from harness.plugins._tree.lexicon import Lexicon

WORDS = ["the", "a", "cat", "dog", "\n"]
THE, A, CAT, DOG, END = range(5)
# The leaves are: the, a | cat, dog, end, unknown. "cat" and "dog" are rare.
LEXICON = Lexicon(
    np.arange(6), np.array([2, 1, 4, 3, 5]), np.array([0.4, 0.3, 0, 1e-3, 0.3, 0, 0, 0])
)


def compute_view(name, **parameters):
    """Return the view's result for two documents, and the index of the last word."""
    text = Vocabulary("word", WORDS, is_open=True).encode(["dog dog dog", "the cat\na"])
    view = Registry().load(VIEW, name).value
    return view(replace(text, lexicon=LEXICON), **parameters), len(text.tokens) - 3


def get_last_keys(name, **parameters):
    keys, index = compute_view(name, **parameters)
    return {key: [part[index] for part in parts] for key, parts in keys.items()}


def test_distant_words_cross_sentences():
    assert get_last_keys("distant_words") == {
        "2": [END],
        "3": [CAT],
        "4": [THE],
        "1_3": [A, CAT],
        "2_3": [END, CAT],
        "1_4": [A, THE],
    }


def test_word_classes_are_subtrees():
    keys = get_last_keys("word_classes", coarse_level=1, medium_level=2, fine_level=3)
    assert keys["cccc"] == [0, 1, 1, 0]
    assert keys["mmm"] == [1, 3, 2]
    assert keys["ff"] == [1, 4]
    assert keys["wcc"] == [A, 1, 1]


def test_content_words_stop_at_the_document():
    keys = get_last_keys("content_words", max_frequency=0.01)
    assert (keys["last"], keys["second"]) == ([CAT], [-1])
    assert keys["function_words"] == [A, END, THE, False]


def test_triggers_pool_words_by_frequency():
    pools, _ = compute_view("triggers", max_content_frequency=0.01)
    members = {name: pool.keys[pool.is_member].tolist() for name, pool in pools.items()}
    assert members["recent"] == [DOG, DOG, DOG, END, THE, CAT, END, A, END]
    assert members["content"] == [DOG, DOG, DOG, CAT]
    assert members["rare"] == [CAT]


def test_phrases_pool_pairs_and_function_words():
    pools, index = compute_view("phrases")
    assert pools["recent"].keys[index] == A * len(LEXICON.frequencies) + END
    assert pools["content"].is_member.sum() == 3  # a missing token is no more frequent than "dog"
    function_pool = pools["function_words"]
    assert set(function_pool.keys[function_pool.is_member]) == {THE, A, DOG, END}


@pytest.mark.parametrize("seed", range(5))
def test_match_proposes_the_token_after_an_earlier_occurrence(seed):
    text = make_random_text(np.random.default_rng(seed), 4, 200)
    candidates = Registry().load(VIEW, "match").value(text, min_lengths=[3])["3"]
    for start, stop in itertools.pairwise([*text.document_starts, len(text.tokens) - 1]):
        for index in range(start + 1, stop):
            prefix = bytes(text.tokens[start + 1 : index + 1].tolist())
            length = round(np.expm1(candidates.strengths[index]))
            has_match = len(prefix) > 3 and prefix[-3:] in prefix[:-1]
            assert (candidates.tokens[index] >= 0) == (length >= 3) == has_match
            if has_match:
                assert prefix[-length:] + bytes([candidates.tokens[index]]) in prefix
