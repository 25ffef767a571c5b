"""Relative-entropy pruning of a backoff automaton (Stolcke, 1998).

The kept n-grams are then re-estimated to cover for the longer ones that were removed, following
Suresh, Roark, Riley and Schogol (2019). docs/method.md has the formulas.
"""

import itertools

import numpy as np

from harness import Array, BackoffChain, IndexedCorpus, find_entries, require_memory

from .all_contexts import count_all_contexts, make_table_batch
from .automaton import BackoffAutomaton, convert_to_automaton
from .ngram_lists import NgramTable
from .top_k import select_top_k

BYTES_PER_ENTRY = 150  # measured, besides the automaton
CONTEXT_DISCOUNT = 0.8  # a context of several tokens recurs in new text less often than in train
REESTIMATION_STEPS = 5
MIN_MASS = 1e-12  # replaces a difference that rounding made zero or negative


class _NgramIndex:
    """The relations between the entries of an automaton, which include those of the root.

    Attributes:
        rows: [entry_count] each n-gram's context.
        suffixes: [entry_count] the entry of each n-gram without its oldest token.
        probabilities: [entry_count].
        row_slices, entry_slices: by context length.
    """

    def __init__(self, automaton: BackoffAutomaton) -> None:
        offsets = automaton.offsets
        self.automaton = automaton
        self.row_count = len(automaton.backoff)
        self.rows = np.repeat(np.arange(self.row_count, dtype=np.int32), np.diff(offsets))
        backoff_rows = automaton.backoff_rows[self.rows]
        self.suffixes = find_entries(offsets, automaton.tokens, backoff_rows, automaton.tokens)
        row_edges = automaton.depth_offsets
        self.row_slices = list(itertools.starmap(slice, itertools.pairwise(row_edges)))
        self.entry_slices = list(itertools.starmap(slice, itertools.pairwise(offsets[row_edges])))
        self.unigrams = self.entry_slices[0]
        self.probabilities = automaton.probabilities.copy()
        self.probabilities[self.unigrams] = automaton.root[automaton.tokens[self.unigrams]]

    def sum_by_row(self, values: Array) -> Array:
        return np.bincount(self.rows, values, self.row_count)

    def sum_by_suffix(self, values: Array) -> Array:
        """Return [entry_count]: the sum of `values` over each n-gram's one-token-older forms."""
        longer = slice(self.unigrams.stop, None)
        return np.bincount(self.suffixes[longer], values[longer], len(values))

    def compute_remaining_mass(self, values: Array) -> Array:
        return np.maximum(1 - self.sum_by_row(values), MIN_MASS)


def _compute_entropy_changes(index: _NgramIndex, frequencies: Array) -> Array:
    """Return [entry_count]: the rise in relative entropy if only that n-gram is removed."""
    rows = index.rows
    probabilities = np.maximum(index.probabilities, np.finfo(float).tiny)
    lower_probabilities = probabilities[index.suffixes]
    backoff = np.maximum(index.automaton.backoff, MIN_MASS)[rows]
    lower_mass = index.compute_remaining_mass(lower_probabilities)[rows]
    backoff_mass = backoff * lower_mass
    new_backoff = (backoff_mass + probabilities) / (lower_mass + lower_probabilities)
    own_change = probabilities * (np.log(probabilities / lower_probabilities) - np.log(new_backoff))
    other_change = backoff_mass * np.log(backoff / new_backoff)
    return frequencies[rows] * (own_change + other_change)


def _select_ngrams(index: _NgramIndex, scores: Array, count: int) -> Array:
    """Return bool [entry_count]: all unigrams, and the `count` best other n-grams.

    A prefix or suffix takes the score of its best extension, and wins ties, so it is kept with it.
    """
    best_by_row = np.zeros(index.row_count)
    for row_slice, entries in zip(index.row_slices[:0:-1], index.entry_slices[:0:-1], strict=True):
        next_rows = index.automaton.next_rows[entries]
        extension_scores = np.where(next_rows >= row_slice.stop, best_by_row[next_rows], 0)
        level_scores = np.maximum(scores[entries], extension_scores)
        scores[entries] = level_scores
        np.maximum.at(best_by_row, index.rows[entries], level_scores)
        np.maximum.at(scores, index.suffixes[entries], level_scores)
    scores[index.unigrams] = np.inf
    is_kept = np.zeros(len(scores), bool)
    is_kept[select_top_k(scores[None], index.unigrams.stop + count)] = True
    return is_kept


def _compute_expected_counts(index: _NgramIndex, frequencies: Array) -> tuple[Array, Array]:
    """Return how often the full model expects each n-gram [entry_count] and context [row_count]."""
    automaton = index.automaton
    backoff_rows = automaton.backoff_rows
    longer_frequencies = np.bincount(backoff_rows[1:], frequencies[1:], index.row_count)
    context_counts = np.maximum(frequencies - longer_frequencies, 0)  # as the longest context
    reaching_counts = context_counts.copy()  # the part that backs off as far as each context
    longer_counts = np.zeros(len(index.rows))  # the part that longer contexts predict directly
    for rows, entries in zip(index.row_slices[:0:-1], index.entry_slices[:0:-1], strict=True):
        direct_counts = reaching_counts[index.rows[entries]] * automaton.direct[entries]
        np.add.at(longer_counts, index.suffixes[entries], longer_counts[entries] + direct_counts)
        backoff_counts = reaching_counts[rows] * automaton.backoff[rows]
        np.add.at(reaching_counts, backoff_rows[rows], backoff_counts)
        np.add.at(context_counts, backoff_rows[rows], context_counts[rows].copy())
    return reaching_counts[index.rows] * index.probabilities + longer_counts, context_counts


def _reestimate_probabilities(index: _NgramIndex, frequencies: Array, is_kept: Array) -> Array:
    """Return [entry_count]: the probabilities that fit the expected counts, or 0 if not kept."""
    ngram_counts, context_counts = _compute_expected_counts(index, frequencies)
    ngram_counts *= is_kept
    backoff_counts = np.maximum(context_counts - index.sum_by_row(ngram_counts), MIN_MASS)
    longest_counts = np.maximum(ngram_counts - index.sum_by_suffix(ngram_counts), MIN_MASS)
    probabilities = index.probabilities
    for _ in range(REESTIMATION_STEPS):
        lower_mass = index.compute_remaining_mass(probabilities[index.suffixes] * is_kept)
        # A backoff is a draw from the suffix that is repeated until its token is not kept.
        draw_counts = (backoff_counts / lower_mass)[index.rows] * is_kept
        counts = (longest_counts + index.sum_by_suffix(draw_counts) * probabilities) * is_kept
        probabilities = counts / (index.sum_by_row(counts) + backoff_counts)[index.rows]
    unigrams = index.unigrams
    probabilities[unigrams] *= index.probabilities[unigrams].sum() / probabilities[unigrams].sum()
    return probabilities


def prune_ngrams(counts: IndexedCorpus, model: BackoffChain, count: int) -> NgramTable:
    """Keep at most `count` n-grams besides the unigrams, and the contexts that they extend."""
    contexts = count_all_contexts(counts, model.components.depth)
    frequencies = contexts.table.forward.mass.astype(float)
    positions = contexts.positions
    weights = model.compute_weights(make_table_batch(counts, contexts.table))
    automaton = convert_to_automaton(contexts, weights)
    del contexts, weights
    depth_offsets = automaton.depth_offsets
    entry_count = len(automaton.tokens)
    if entry_count - automaton.offsets[1] <= count:
        arrays = (automaton.root, automaton.backoff, automaton.probabilities)
        return NgramTable(depth_offsets, positions, automaton.offsets, automaton.tokens, *arrays)

    task = f"pruning {entry_count:,} n-grams"
    require_memory(BYTES_PER_ENTRY * entry_count, task, "fit at a lower model.depth")
    index = _NgramIndex(automaton)
    frequencies[depth_offsets[2] :] -= CONTEXT_DISCOUNT
    is_kept = _select_ngrams(index, _compute_entropy_changes(index, frequencies), count)
    probabilities = _reestimate_probabilities(index, frequencies, is_kept)

    lower_mass = index.compute_remaining_mass(probabilities[index.suffixes] * is_kept)
    backoff = index.compute_remaining_mass(probabilities) / lower_mass
    root = automaton.root.copy()
    root[automaton.tokens[index.unigrams]] = probabilities[index.unigrams]
    offsets = np.append(0, np.cumsum(is_kept))[automaton.offsets]
    kept_rows = np.flatnonzero(np.diff(offsets))
    return NgramTable(
        depth_offsets=np.unique(np.searchsorted(kept_rows, depth_offsets)),
        positions=positions[kept_rows],
        offsets=np.append(offsets[kept_rows], offsets[-1]),
        tokens=automaton.tokens[is_kept],
        root=root,
        backoff=backoff[kept_rows],
        probabilities=probabilities[is_kept],
    )
