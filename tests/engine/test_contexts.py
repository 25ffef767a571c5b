import numpy as np
import pytest
from helpers import make_fold, make_random_text, make_word_text
from reference import FEATURE_NAMES, ReferenceCounts

from harness import Batch, Contexts, FeatureSet, IndexedCorpus, Registry, Vocabulary


def get_row(sparse_counts, row):
    entries = slice(sparse_counts.start[row], sparse_counts.stop[row])
    return list(zip(sparse_counts.tokens[entries], sparse_counts.counts[entries], strict=True))


def make_text(generator, seed):
    if seed % 4 == 3:
        return make_word_text(seed)
    symbol_count = 300 if seed % 2 else 3
    return make_random_text(generator, symbol_count, max_length=40 if seed % 3 else 500)


@pytest.mark.parametrize("seed", range(24))
def test_contexts_and_shipped_features_match_the_reference(seed):
    generator = np.random.default_rng(seed)
    depth = int(generator.integers(1, 8))
    text = make_text(generator, seed)
    block_length = int(generator.integers(2, 9))
    fold, positions = make_fold(text, block_length, 3, 1)
    excluded_positions = np.flatnonzero(
        np.arange(len(text.tokens)) // block_length % 3 == 1
    ).tolist()
    if seed % 3 == 1:
        fold, excluded_positions = None, ()
    tokens = text.tokens.tolist()
    reference = ReferenceCounts(tokens, text.vocabulary.size, depth, excluded_positions)

    batch = Batch(IndexedCorpus.build(text, depth + seed % 2), text, positions, depth, fold)
    columns = FeatureSet(
        FEATURE_NAMES, Registry(), {"fit": {"block": 4, "folds": 20}}
    ).compute_columns(batch)
    contexts = Contexts(batch, slice(1, batch.table.row_count), block_length)
    counted_positions = np.setdiff1d(text.find_target_positions(), excluded_positions).tolist()
    for position, rows in zip(positions, batch.table.rows[1:].T - 1, strict=True):
        expected_contexts = reference.list_counted_contexts(tokens, position)
        for row, context in zip(rows[rows >= 0], expected_contexts, strict=True):
            next_counts = sorted(reference.next_counts[context].items())
            previous_counts = sorted(reference.previous_counts[context].items())
            predecessors = reference.predecessors[context].items()
            continuation_counts = sorted((token, len(items)) for token, items in predecessors)
            assert contexts.tokens[row].tolist() == [-1] * (depth - len(context)) + list(context)
            assert get_row(contexts.next_counts, row) == next_counts
            assert get_row(contexts.reverse.next_counts, row) == previous_counts
            assert get_row(contexts.continuation_counts, row) == continuation_counts
            assert (contexts.oldest_token[row], contexts.newest_token[row]) == (
                context[0],
                context[-1],
            )
            blocks = {
                index // block_length
                for index in counted_positions
                if tuple(tokens[max(0, index - len(context)) : index]) == context
            }
            assert contexts.block_frequency[row] == len(blocks)
            values = {name: column[row] for name, column in columns.items()}
            assert values == pytest.approx(reference.compute_features(context), abs=1e-9)


def test_no_context_crosses_documents():
    text = Vocabulary("char", ["a", "b"], is_open=True).encode(["aaa", "bbb"])
    batch = Batch(IndexedCorpus.build(text, 2), text, text.find_target_positions(), 2)
    contexts = Contexts(batch, slice(1, batch.table.row_count), block_length=4)
    assert contexts.tokens.tolist() == [[-1, 0], [-1, 1], [0, 0], [1, 1]]
    assert contexts.next_counts.tokens[contexts.next_counts.start].tolist() == [0, 1, 0, 1]
    assert contexts.mass.tolist() == [2, 2, 1, 1]
    assert (batch.table.rows > 0).sum(axis=0).tolist() == [0, 1, 2, 0, 1, 2]
