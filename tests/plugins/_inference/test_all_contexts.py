import numpy as np
import pytest
from helpers import make_random_text, make_word_text
from reference import FEATURE_NAMES, ReferenceCounts

from harness import Contexts, FeatureSet, IndexedCorpus, Registry, Vocabulary
from harness.plugins._inference import all_contexts
from harness.plugins._inference.all_contexts import count_all_contexts, make_table_batch


def make_text(generator, seed):
    if seed % 3 == 2:
        return make_word_text(seed)
    return make_random_text(generator, 300 if seed % 3 else 4)


@pytest.mark.parametrize("seed", range(24))
def test_all_contexts_match_the_reference(seed):
    generator = np.random.default_rng(seed)
    depth = int(generator.integers(1, 7))
    text = make_text(generator, seed)
    counts = IndexedCorpus.build(text, depth)
    table, positions, next_rows = count_all_contexts(counts, depth)
    tokens = text.tokens.tolist()
    reference = ReferenceCounts(tokens, text.vocabulary.size, depth)
    expected_contexts = {context for context, items in reference.next_counts.items() if items}

    batch = make_table_batch(counts, table)
    padded_contexts = Contexts(batch, slice(0, table.row_count), 4).tokens
    contexts = [tuple(row[row >= 0].tolist()) for row in padded_contexts]
    assert contexts == sorted(expected_contexts, key=lambda item: (len(item), item[::-1]))
    row_by_context = {context: row for row, context in enumerate(contexts)}
    columns = FeatureSet(
        FEATURE_NAMES, Registry(), {"fit": {"block": 4, "folds": 20}}
    ).compute_columns(batch)
    csr = table.forward.csr
    for row, context in enumerate(contexts):
        position = positions[row]
        assert tuple(tokens[position - len(context) : position]) == context
        assert contexts[table.reverse.backoff_rows[row]] == context[:-1]
        entries = slice(csr.offsets[row], csr.offsets[row + 1])
        next_tokens = csr.tokens[entries].tolist()
        next_counts = dict(zip(next_tokens, csr.counts[entries], strict=True))
        assert next_counts == reference.next_counts[context]
        expected_rows = [row_by_context.get((*context, token), 0) for token in next_tokens]
        assert next_rows[entries].tolist() == expected_rows
        if row:
            values = {name: column[row - 1] for name, column in columns.items()}
            assert values == pytest.approx(reference.compute_features(context), abs=1e-9)


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize("copy_count", [1, 2, 4])
def test_context_count_is_estimated_from_a_sample(unit, copy_count, monkeypatch):
    generator = np.random.default_rng(0)
    document = "".join(generator.choice(list("abcd   \n"), 20_000))
    symbols = sorted({"\n", *(document.split() if unit == "word" else document)})
    text = Vocabulary(unit, symbols, is_open=True).encode([document] * copy_count)
    monkeypatch.setattr(
        all_contexts, "MAX_SAMPLED_SLOTS", len(text.tokens) // 8 + 1
    )  # a stride of 8
    counts = IndexedCorpus.build(text, 6)
    row_count = count_all_contexts(counts, 6).table.row_count
    assert all_contexts.estimate_context_count(counts, 6) == pytest.approx(row_count, rel=0.1)
