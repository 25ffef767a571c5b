import numpy as np
import pytest
from helpers import make_fold

from harness import HarnessError, Vocabulary
from harness.plugins._tree.lexicon import Lexicon, build_lexicons, export_lexicons


def make_text(tokens, symbol_count):
    return Vocabulary("ids", list(range(symbol_count)), is_open=True).encode([tokens])


def test_classes_recover_the_categories_of_a_grammar():
    """The text cycles through four categories, and an id's category is its remainder."""
    members = np.random.default_rng(0).integers(10, size=8_000)
    [lexicon] = build_lexicons(make_text(4 * members + np.arange(8_000) % 4, 40))
    classes = lexicon.get_classes(3)[:40]
    assert all(len(set(np.flatnonzero(classes == item) % 4)) == 1 for item in set(classes))


@pytest.mark.parametrize("clusters", [True, False])
def test_paths_form_a_complete_prefix_code(clusters):
    tokens = np.random.default_rng(0).zipf(1.3, 5_000) % 300
    [lexicon] = build_lexicons(make_text(tokens, 1_000), clusters=clusters)
    decisions, is_right = lexicon.list_path_decisions(np.arange(1_001))
    codes = [tuple(bits) for bits in np.split(is_right, decisions.offsets[1:-1])]
    assert len(set(codes)) == 1_001
    assert sum(2.0 ** -len(code) for code in codes) == 1
    assert [codes[token] for token in lexicon.leaf_tokens] == sorted(codes)
    assert lexicon.path_lengths.max() < 35


def test_excluded_folds_do_not_affect_the_lexicon():
    generator = np.random.default_rng(0)
    text = make_text(generator.integers(30, size=3_000), 30)
    fold, positions = make_fold(text, 100, 5, 2)
    expected = export_lexicons(build_lexicons(text, [fold], seeds=[0, 1]))
    text.tokens[positions] = generator.integers(3, size=len(positions))
    np.testing.assert_equal(export_lexicons(build_lexicons(text, [fold], seeds=[0, 1])), expected)


def test_corrupt_tree_is_refused():
    with pytest.raises(HarnessError, match="corrupt"):
        Lexicon(np.arange(3), np.array([1, 7]), np.zeros(5)).list_class_starts(1)


def test_trees_and_vectors_do_not_depend_on_the_order_of_ids():
    tokens = np.random.default_rng(0).zipf(1.2, 8_000) % 400
    results = []
    for symbols in (list(range(400)), list(range(399, -1, -1))):
        vocabulary = Vocabulary("ids", symbols, is_open=True)
        for lexicon in build_lexicons(vocabulary.encode([tokens]), seeds=[0, 1]):
            leaf_vectors = lexicon.vectors["topic"][lexicon.leaf_tokens]
            results.append([vocabulary.list_symbols(lexicon.leaf_tokens), leaf_vectors])
    np.testing.assert_equal(results[:2], results[2:])
    assert results[0][0] != results[1][0]
