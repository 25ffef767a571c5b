"""Expected values of the features that tests/reference.py does not cover."""

import math

import pytest

from harness import Batch, Contexts, FeatureSet, IndexedCorpus, Registry, Vocabulary

TEXT = "A cat. A cat, a cow\nA car" + "x" * 55  # at least 15 blocks of 5
LN = math.log

# " ca" is followed by t, t and r; "ca" too. "A" precedes it 3 times, in 3 different blocks.
EXPECTED = {
    "word_boundary": [True, False, False],
    "token_class": [True, False, False],
    "word_span": [True, True],
    "singleton_share": [1 / 3, 1 / 2],
    "burstiness": [0],
    "mass_ratio": [1, 0],
    "suffix_branching": [0, 0],
    "longest_depth": [True, LN(1 / 3)],
}
# " c" is followed by a, a, o and a, and "c" too. "A" and "a" precede it.
EXPECTED_SHORTER = {
    "singleton_share": [1 / 4, 1 / 2],
    "suffix_branching": [LN(2), 0],
    "longest_depth": [False, 0],
}
# "x" has 54 followers in 12 blocks, of the root's 80. "r" and "x" precede it.
EXPECTED_REPEATED = {"burstiness": [LN(54 / 12)], "mass_ratio": [54 / 80, LN(54 / 80)]}


def compute_values(name, context):
    text = Vocabulary("char", sorted(set(TEXT)), is_open=True).encode([TEXT])
    batch = Batch(IndexedCorpus.build(text, 3), text, text.find_target_positions(), 3)
    config = {"fit": {"block": 5, "folds": 3}}
    columns = FeatureSet([name], Registry(), config).compute_columns(batch)
    row = batch.table.rows[len(context), TEXT.index(context) + len(context)]
    return [column[row - 1] for column in columns.values()], Contexts(batch, [row], 5)


@pytest.mark.parametrize(
    ("context", "expected"), [(" ca", EXPECTED), (" c", EXPECTED_SHORTER), ("x", EXPECTED_REPEATED)]
)
def test_features_have_their_expected_values(context, expected):
    for name, expected_values in expected.items():
        values, _ = compute_values(name, context)
        assert values == pytest.approx(list(map(float, expected_values))), name


def test_derived_features_match_the_columns_of_contexts():
    [value], contexts = compute_values("log_kl_gain", " c")
    assert value == pytest.approx(LN(0.1 + contexts.kl_gain[0]))
    values, _ = compute_values("backoff_stats", " c")
    assert values == pytest.approx([4 / 6, contexts.backoff.kl_gain[0], 0])
