"""The count distributions that a mixture combines: n-grams, views, and the scored text so far."""

from typing import NamedTuple

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    ContextTable,
    IndexedCorpus,
    LevelCounter,
    PositionSelector,
    Text,
    Trie,
    borrowing_kernel,
    build_context_table,
    find_entries,
    kernel,
)

from .streams import StreamId

ADAPTIVE_WINDOW = 65_536  # tokens; about the size of a fold, which is what the fit sees
EMPTY = np.empty(0, np.int32)

# The statistics of a context, in the order that `summarize_source` returns them.
MASS = 0
TYPES = 1
SINGLETONS = 2
STATISTIC_COUNT = 3


class CountSource(NamedTuple):
    """One context for each of a batch's n positions, with sparse counts of the next token.

    An adaptive source ignores `counts` and replays the text instead: position i has the counts of
    the steps from `window_starts[i]` to `window_stops[i]`.

    Attributes:
        offsets, tokens, counts: as in `CsrCounts`.
        rows: [n] each position's context, or -1 if it was never counted.
        step_entries: [step_count] the entry that each token of the text increments, or -1.
        step_rows: [step_count] the row of that entry.
        window_starts, window_stops: [n], both ascending.
    """

    offsets: Array
    tokens: Array
    counts: Array
    rows: Array
    step_entries: Array = EMPTY
    step_rows: Array = EMPTY
    window_starts: Array = EMPTY
    window_stops: Array = EMPTY

    @property
    def is_adaptive(self) -> bool:
        return len(self.step_entries) > 0

    def find_candidate_entries(self, candidates: Array) -> Array:
        """Return [n, k]: the entry of each of `candidates` [n, k] at its position, or -1."""
        rows = np.repeat(self.rows, candidates.shape[1])
        entries = find_entries(self.offsets, self.tokens, rows, candidates.ravel())
        return entries.reshape(candidates.shape)

    def select_positions(self, part: slice) -> CountSource:
        return self._replace(
            rows=self.rows[part],
            window_starts=self.window_starts[part],
            window_stops=self.window_stops[part],
        )


class ReplayState(NamedTuple):
    counts: Array  # [entry_count]
    last_steps: Array  # [entry_count] the latest step that incremented each entry
    statistics: Array  # [row_count, STATISTIC_COUNT]


@kernel
def _start_replay(source: CountSource) -> ReplayState:
    """Return zero counts for an adaptive source, and otherwise the source's own counts."""
    if not len(source.step_entries):
        return ReplayState(source.counts, source.counts, np.zeros((0, STATISTIC_COUNT), np.int32))
    statistics = np.zeros((len(source.offsets), STATISTIC_COUNT), np.int32)
    return ReplayState(np.zeros_like(source.counts), np.zeros_like(source.counts), statistics)


@borrowing_kernel
def _apply_steps(
    source: CountSource, state: ReplayState, start: int, stop: int, increment: int
) -> None:
    """Add `increment`, which is 1 or -1, to the entry of each step from `start` to `stop`."""
    for step in range(start, stop):
        entry = source.step_entries[step]
        if entry >= 0:
            row = source.step_rows[step]
            old_count = state.counts[entry]
            new_count = old_count + increment
            state.counts[entry] = new_count
            state.last_steps[entry] = max(step, state.last_steps[entry])
            state.statistics[row, MASS] += increment
            state.statistics[row, TYPES] += int(new_count > 0) - int(old_count > 0)
            state.statistics[row, SINGLETONS] += int(new_count == 1) - int(old_count == 1)


@borrowing_kernel
def _advance_window(source: CountSource, state: ReplayState, i: int) -> None:
    """Move `state` from the window of position i - 1 to the window of position i."""
    previous_start = source.window_starts[max(0, i - 1)]
    previous_stop = source.window_stops[i - 1] if i else previous_start
    _apply_steps(source, state, previous_stop, source.window_stops[i], 1)
    _apply_steps(source, state, previous_start, source.window_starts[i], -1)


@kernel
def summarize_source(source: CountSource) -> Array:
    """Return int32 [STATISTIC_COUNT, n]: each context's mass, types, and types with count 1."""
    is_adaptive = len(source.step_entries) > 0
    state = _start_replay(source)
    statistics = state.statistics
    if not is_adaptive:
        statistics = np.zeros((len(source.offsets), STATISTIC_COUNT), np.int32)
    summaries = np.zeros((STATISTIC_COUNT, len(source.rows)), np.int32)
    for i, row in enumerate(source.rows):
        if is_adaptive:
            _advance_window(source, state, i)
        if row < 0:
            continue
        if not is_adaptive and not statistics[row, MASS]:
            for entry in range(source.offsets[row], source.offsets[row + 1]):
                statistics[row, MASS] += source.counts[entry]
                statistics[row, TYPES] += 1
                statistics[row, SINGLETONS] += source.counts[entry] == 1
        for statistic in range(STATISTIC_COUNT):
            summaries[statistic, i] = statistics[row, statistic]
    return summaries


@kernel
def gather_counts(source: CountSource, entries: Array) -> tuple[Array, Array]:
    """Return the counts [n, k] at `entries` [n, k], and the steps since each was incremented.

    The second array has no rows unless the source is adaptive.
    """
    is_adaptive = len(source.step_entries) > 0
    state = _start_replay(source)
    counts = np.zeros(entries.shape, np.int32)
    ages = np.zeros((len(entries) * is_adaptive, entries.shape[1]), np.int32)
    for i in range(len(entries)):
        if is_adaptive:
            _advance_window(source, state, i)
        if source.rows[i] < 0:
            continue
        for k in range(entries.shape[1]):
            entry = entries[i, k]
            if entry >= 0:
                counts[i, k] = state.counts[entry]
                if is_adaptive and counts[i, k]:
                    ages[i, k] = source.window_stops[i] - state.last_steps[entry]
    return counts, ages


@kernel
def add_discounted_counts(
    source: CountSource, scales: Array, discounts: Array, distributions: Array
) -> None:
    """distributions[i, y] += scales[i] * max(count(y) - discounts[i], 0).

    scales, discounts: [n]. distributions: [n, vocab_size].
    """
    state = _start_replay(source)
    for i, row in enumerate(source.rows):
        if len(source.step_entries):
            _advance_window(source, state, i)
        if row >= 0:
            for entry in range(source.offsets[row], source.offsets[row + 1]):
                discounted_count = max(0.0, state.counts[entry] - discounts[i])
                distributions[i, source.tokens[entry]] += scales[i] * discounted_count


def make_ngram_sources(batch: Batch) -> list[CountSource]:
    """Return, for each depth from 0, its counts and then its continuation counts."""
    csr = batch.table.forward.csr
    return [
        CountSource(csr.offsets, csr.tokens, counts, rows)
        for rows in batch.table.rows
        for counts in (csr.counts, csr.continuation_counts)
    ]


def _get_view_counter(counts: IndexedCorpus, stream_id: StreamId, symbols: Array) -> LevelCounter:
    def build_counter() -> LevelCounter:
        return LevelCounter(Trie.build(symbols, counts.text, depth=1))

    return counts.cache.get((_get_view_counter, stream_id), build_counter)


def make_view_source(
    batch: Batch, stream_id: StreamId, counted_symbols: Array, scored_symbols: Array
) -> CountSource:
    """Return a view's counts, given its stream over the counted text and over `batch.text`."""
    counter = _get_view_counter(batch.counts, stream_id, counted_symbols)
    if batch.fold:
        counter = counter.exclude_fold(batch.fold)
    table = build_context_table(counter, PositionSelector(scored_symbols, batch.positions, 1))
    csr = table.forward.csr
    return CountSource(csr.offsets, csr.tokens, csr.counts, table.rows[1])


def _index_every_position(symbols: Array, text: Text, depth: int) -> ContextTable:
    counter = LevelCounter(Trie.build(symbols, text, depth))
    return build_context_table(
        counter, PositionSelector(symbols, np.arange(1, len(symbols)), depth)
    )


def make_adaptive_sources(batch: Batch, view_streams: list[Array]) -> list[CountSource]:
    """Return counts over the text before each position: for each depth from 0, then each view."""
    first_index = max(0, batch.positions[0] - ADAPTIVE_WINDOW - batch.depth)
    indices = np.arange(first_index, batch.positions[-1] + 1)

    def take_excerpt(symbols: Array) -> Array:
        return np.insert(symbols[indices], [0, len(indices)], BOUNDARY)

    def convert_to_steps(text_indices: Array) -> Array:
        return (np.searchsorted(indices, text_indices) + 1).astype(np.int32)

    segment_starts = batch.text.segment_starts
    segments = np.searchsorted(segment_starts, batch.positions) - 1
    window_stops = convert_to_steps(batch.positions)
    segment_steps = convert_to_steps(segment_starts[segments])
    window_starts = np.maximum(window_stops - ADAPTIVE_WINDOW, segment_steps)

    excerpt = Text(take_excerpt(batch.text.tokens), batch.text.vocabulary)
    targets = np.where(excerpt.is_target(excerpt.tokens), excerpt.tokens, -1).astype(np.int32)[1:]
    streams = [(excerpt.tokens, range(batch.depth + 1))]
    streams += [(take_excerpt(symbols), range(1, 2)) for symbols in view_streams]
    sources = []
    for symbols, depths in streams:
        table = _index_every_position(symbols, excerpt, depths[-1])
        csr = table.forward.csr
        step_rows = np.insert(table.rows, 0, -1, axis=1)  # step 0 is the first BOUNDARY
        step_entries = np.insert(table.find_token_entries(targets), 0, -1, axis=1)
        for depth in depths:
            source = CountSource(
                csr.offsets,
                csr.tokens,
                csr.counts,
                rows=step_rows[depth, window_stops],
                step_entries=step_entries[depth],
                step_rows=step_rows[depth],
                window_starts=window_starts,
                window_stops=window_stops,
            )
            sources.append(source)
    return sources
