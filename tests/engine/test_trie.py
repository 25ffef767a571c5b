import numpy as np
import pytest
from helpers import make_random_text

from harness import BOUNDARY, Trie, Vocabulary


def test_trie_matches_the_example_in_its_docstring():
    text = Vocabulary("char", ["a", "b"], is_open=False).encode(["abab"])
    trie = Trie.build(text.tokens, text, depth=4)
    assert trie.sorted_positions.tolist() == [1, 2, 4, 3, 5]
    assert trie.lcp_lengths.tolist() == [0, 0, 1, 0, 2]
    assert trie.next_tokens.tolist() == [0, 1, 1, 0, -1]


@pytest.mark.parametrize("is_bucketed", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_slots_are_sorted_by_context(seed, is_bucketed, monkeypatch):
    if is_bucketed:
        monkeypatch.setattr("harness._MIN_BUCKETED_SLOTS", 0)
    depth = [1, 5, 23, 65][seed % 4]
    symbol_count = [2, 300, 250_000][seed % 3]
    text = make_random_text(np.random.default_rng(seed), symbol_count, max_length=900)
    trie = Trie.build(text.tokens, text, depth)
    tokens = text.tokens.tolist()
    keys = [tokens[max(0, position - depth) : position][::-1] for position in trie.sorted_positions]
    keys = [key[: key.index(BOUNDARY)] if BOUNDARY in key else key for key in keys]
    assert sorted(trie.sorted_positions) == list(range(1, len(tokens)))
    assert keys == sorted(keys)
    for slot in range(1, len(keys)):
        is_equal = [a == b for a, b in zip(keys[slot - 1], keys[slot], strict=False)]
        assert trie.lcp_lengths[slot] == [*is_equal, False].index(False)


@pytest.mark.parametrize("copy_count", [2, 500])
def test_repetitive_text_is_sorted_over_many_rounds(copy_count):
    period = np.random.default_rng(0).integers(100, size=80_000 // copy_count)
    text = Vocabulary("ids", list(range(100)), is_open=True).encode([np.tile(period, copy_count)])
    trie = Trie.build(text.tokens, text, depth=20)
    keys = text.tokens.take(trie.sorted_positions[:, None] - np.arange(1, 21), mode="clip")
    assert keys.tolist() == sorted(keys.tolist())
    is_shared = np.logical_and.accumulate((keys[1:] == keys[:-1]) & (keys[1:] >= 0), axis=1)
    assert np.array_equal(trie.lcp_lengths[1:], is_shared.sum(axis=1))
