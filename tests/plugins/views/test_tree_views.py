"""The views that read the tree gate's lexicon, or look across sentences."""

from dataclasses import replace

import numpy as np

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
