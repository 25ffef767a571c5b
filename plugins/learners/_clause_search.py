"""Searches for one feature's clauses: greedy additions, and then removals and swaps.

A signed clause is c + 1 for the firing clause c, and -(c + 1) for the exception c.
"""

from typing import NamedTuple, Self

import numpy as np

from harness import (
    PREFETCH_DISTANCE,
    Array,
    borrowing_kernel,
    get_clamped,
    inline_kernel,
    kernel,
    prefetch,
)

from ._clause_index import MIN_SUPPORT, NO_CLAUSE, ClauseIndex

# The columns of `SearchState.marks`.
FIRES = 0
COVER_COUNT = 1  # how many firing clauses of the program hold
VETO_COUNT = 2  # how many of its exceptions hold
IS_VISITED = 3
MARK_COUNT = 4

# The columns of `SearchState.statistics`, over the positions where a clause holds.
MISSES = 0  # no clause of the program holds, and the feature fires
MATCHED = 1  # some clause holds
HITS = 2  # a firing is predicted, and the feature fires
FALSE_POSITIVES = 3  # a firing is predicted, and the feature does not fire
STATISTIC_COUNT = 4

# The elements of `SearchState.totals`. F1 = 2 * HIT_COUNT / DENOMINATOR.
HIT_COUNT = 0
DENOMINATOR = 1  # predictions plus firings
CANDIDATE_COUNT = 2
VISITED_COUNT = 3
MIN_FALSE_ALARMS = 4  # that make a clause a candidate exception
TOTAL_COUNT = 5

MIN_HIT_RATE = 0.2  # while F1 is near 0, any broad clause would otherwise have a positive gain
MAX_HIT_RATE = 0.5
EXCEPTION_SUPPORT = 3
EXCEPTION_PENALTY_FACTOR = 1.2
SWAP_MARGIN = 1.0  # in firings: swaps for less fit train better, and validation worse

MAX_CACHED_CLAUSES = 1_000_000
ROW_PREFETCH_DISTANCE = 8
STATISTICS_PREFETCH_DISTANCE = 2
SLOTS_PER_CACHE_LINE = 16


class SearchOptions(NamedTuple):
    """The limits of a program.

    Attributes:
        max_picks, max_groups: of clauses, before and after they are merged.
        min_gain: the rise in train F1 that a pick must give, besides its penalty.
    """

    max_picks: int
    max_groups: int
    min_gain: float


class SearchState(NamedTuple):
    """Scratch arrays, which are zero between features.

    Attributes:
        statistics: int32 [clause_count, STATISTIC_COUNT].
        marks: int16 [train_length, MARK_COUNT].
        visited_positions: those whose clauses may have non-zero statistics.
        candidates: signed clauses.
        is_exception_candidate: bool [clause_count].
        is_large: whether the arrays exceed the CPU's cache, so that prefetching pays off.
    """

    statistics: Array
    marks: Array
    visited_positions: Array
    candidates: Array
    is_exception_candidate: Array
    totals: Array
    is_large: bool

    @classmethod
    def allocate(cls, index: ClauseIndex) -> Self:
        clause_count = len(index.support)
        train_length = len(index.by_position)
        return cls(
            np.zeros((clause_count, STATISTIC_COUNT), np.int32),
            np.zeros((train_length, MARK_COUNT), np.int16),
            np.empty(train_length + 1, np.int32),
            np.empty(2 * clause_count + 1, np.int32),
            np.zeros(clause_count, bool),
            np.zeros(TOTAL_COUNT, np.int64),
            is_large=clause_count > MAX_CACHED_CLAUSES,
        )


@inline_kernel
def _visit_position(search: SearchState, position: int) -> None:
    search.visited_positions[search.totals[VISITED_COUNT]] = position
    search.totals[VISITED_COUNT] += 1 - search.marks[position, IS_VISITED]
    search.marks[position, IS_VISITED] = 1


@inline_kernel
def _prefetch_ahead(index: ClauseIndex, search: SearchState, positions: Array, rank: int) -> None:
    """Request the clauses of a later element of `positions`, and the statistics of a nearer one."""
    far_position = get_clamped(positions, rank + ROW_PREFETCH_DISTANCE)
    row_length = index.by_position.shape[1]
    for slot in range(0, row_length, SLOTS_PER_CACHE_LINE):
        prefetch(index.by_position, far_position * row_length + slot)
    prefetch(search.marks, far_position * MARK_COUNT)
    for clause in index.by_position[get_clamped(positions, rank + STATISTICS_PREFETCH_DISTANCE)]:
        if clause == NO_CLAUSE:
            break
        prefetch(search.statistics, np.int64(clause) * STATISTIC_COUNT)


@borrowing_kernel
def _start_feature(index: ClauseIndex, search: SearchState, firing_positions: Array) -> None:
    """Count each clause's misses at the train `firing_positions` [n], and list the candidates."""
    statistics = search.statistics
    candidate_count = 0
    for rank, position in enumerate(firing_positions):
        if search.is_large:
            _prefetch_ahead(index, search, firing_positions, rank)
        search.marks[position, FIRES] = 1
        _visit_position(search, position)
        for clause in index.by_position[position]:
            if clause == NO_CLAUSE:
                break
            statistics[np.uint32(clause), MISSES] += 1
            search.candidates[candidate_count] = clause + 1
            candidate_count += statistics[np.uint32(clause), MISSES] == MIN_SUPPORT
    search.totals[CANDIDATE_COUNT] = candidate_count
    search.totals[DENOMINATOR] = len(firing_positions)


@inline_kernel
def _get_hit_rate(search: SearchState) -> float:
    return search.totals[HIT_COUNT] / search.totals[DENOMINATOR]


@borrowing_kernel
def _drop_weak_candidates(index: ClauseIndex, search: SearchState, min_hits: float) -> None:
    """From now on, keep only the candidates that could gain more than `min_hits`."""
    kept_count = 0
    for signed_clause in search.candidates[: search.totals[CANDIDATE_COUNT]]:
        clause = signed_clause - 1
        max_gain = search.statistics[clause, MISSES] * (1 - MIN_HIT_RATE)
        search.candidates[kept_count] = signed_clause
        kept_count += max_gain > index.penalties[clause] + min_hits
    search.totals[CANDIDATE_COUNT] = kept_count
    search.totals[MIN_FALSE_ALARMS] = max(EXCEPTION_SUPPORT, min_hits / MAX_HIT_RATE)


@borrowing_kernel
def _find_best_clause(
    index: ClauseIndex, search: SearchState, hit_rate: float, min_hits: float
) -> int:
    """Return the signed clause with the largest gain over `min_hits`, or 0.

    gain = (change in hits) - hit_rate * (change in predictions) - penalty, where hit_rate = F1 / 2.
    """
    statistics = search.statistics
    hit_rate = max(MIN_HIT_RATE, hit_rate)
    best_clause = 0
    best_gain = min_hits
    for signed_clause in search.candidates[: search.totals[CANDIDATE_COUNT]]:
        clause = np.uint32(abs(signed_clause) - 1)
        corrected_count = statistics[clause, MISSES if signed_clause > 0 else FALSE_POSITIVES]
        if corrected_count < max(MIN_SUPPORT, best_gain):
            continue
        penalty = index.penalties[clause]
        if signed_clause > 0:
            new_predictions = index.support[clause] - statistics[clause, MATCHED]
            gain = corrected_count - hit_rate * new_predictions - penalty
        else:
            lost_hits = statistics[clause, HITS]
            removed_predictions = corrected_count + lost_hits
            gain = hit_rate * removed_predictions - lost_hits - EXCEPTION_PENALTY_FACTOR * penalty
        if gain > best_gain:
            best_clause = signed_clause
            best_gain = gain
    return best_clause


@inline_kernel
def _classify_position(marks: Array, position: int) -> tuple[int, int]:
    """Return whether a position counts as MATCHED, and whether a firing is predicted there.

    A broad exception holds at many positions with no firing and no other clause. Leaving those out
    of MATCHED saves their updates, and only understates gains.
    """
    is_covered = marks[position, COVER_COUNT] > 0
    is_vetoed = marks[position, VETO_COUNT] > 0
    is_matched = is_covered | (is_vetoed & (marks[position, FIRES] > 0))
    return int(is_matched), int(is_covered & (not is_vetoed))


@borrowing_kernel
def _toggle_clause(
    index: ClauseIndex, search: SearchState, signed_clause: int, step: int, updates_statistics: bool
) -> None:
    """Add (`step` 1) or remove (-1) a clause."""
    statistics, marks, _, candidates, is_exception_candidate, totals, _ = search
    clause = abs(signed_clause) - 1
    column = COVER_COUNT if signed_clause > 0 else VETO_COUNT
    min_false_alarms = totals[MIN_FALSE_ALARMS]
    rows = index.positions
    positions = rows.tokens[rows.start[clause] : rows.stop[clause]]
    for rank, position in enumerate(positions):
        if search.is_large and updates_statistics and signed_clause > 0:
            _prefetch_ahead(index, search, positions, rank)
        prefetch(marks, np.int64(get_clamped(positions, rank + PREFETCH_DISTANCE)) * MARK_COUNT)
        fires = marks[position, FIRES]
        was_matched, was_predicted = _classify_position(marks, position)
        marks[position, column] += step
        is_matched, is_predicted = _classify_position(marks, position)
        match_change = is_matched - was_matched
        prediction_change = is_predicted - was_predicted
        totals[HIT_COUNT] += prediction_change * fires
        totals[DENOMINATOR] += prediction_change
        if not (updates_statistics and (match_change or prediction_change)):
            continue
        _visit_position(search, position)
        for signed_other in index.by_position[position]:
            if signed_other == NO_CLAUSE:
                break
            other = np.uint32(signed_other)
            statistics[other, MATCHED] += match_change
            statistics[other, MISSES] -= match_change * fires
            statistics[other, HITS] += prediction_change * fires
            statistics[other, FALSE_POSITIVES] += prediction_change * (1 - fires)
            is_supported = statistics[other, FALSE_POSITIVES] == min_false_alarms
            if is_supported and not is_exception_candidate[other]:
                is_exception_candidate[other] = True
                candidates[totals[CANDIDATE_COUNT]] = -(signed_other + 1)
                totals[CANDIDATE_COUNT] += 1


@inline_kernel
def _compute_min_hits(search: SearchState, options: SearchOptions) -> float:
    return options.min_gain * search.totals[DENOMINATOR] / 2


@borrowing_kernel
def _extend_program(
    index: ClauseIndex, search: SearchState, options: SearchOptions, program: Array, size: int
) -> int:
    """Append the best clause to `program[:size]` until none gains enough; return the new size."""
    while size < len(program):
        min_hits = _compute_min_hits(search, options)
        program[size] = _find_best_clause(index, search, _get_hit_rate(search), min_hits)
        if not program[size]:
            break
        _toggle_clause(index, search, program[size], 1, True)
        size += 1
    return size


@borrowing_kernel
def _revise_program(
    index: ClauseIndex, search: SearchState, options: SearchOptions, program: Array
) -> int:
    """Swap each clause for a clearly better one, or remove a useless one; return the size."""
    size = 0
    for old_clause in program:
        hit_rate = _get_hit_rate(search)
        _toggle_clause(index, search, old_clause, -1, True)
        lost_hits = (hit_rate - _get_hit_rate(search)) * search.totals[DENOMINATOR]
        old_gain = lost_hits - index.penalties[abs(old_clause) - 1]
        min_hits = max(_compute_min_hits(search, options), old_gain + SWAP_MARGIN)
        new_clause = _find_best_clause(index, search, hit_rate, min_hits)
        if new_clause or old_gain > 0:
            program[size] = new_clause or old_clause
            _toggle_clause(index, search, program[size], 1, True)
            size += 1
    return size


@borrowing_kernel
def _reset_search(index: ClauseIndex, search: SearchState) -> None:
    """Zero `search`, after every clause was removed."""
    positions = search.visited_positions[: search.totals[VISITED_COUNT]]
    for rank, position in enumerate(positions):
        if search.is_large:
            _prefetch_ahead(index, search, positions, rank)
        search.marks[position, FIRES] = 0
        search.marks[position, IS_VISITED] = 0
        for clause in index.by_position[position]:
            if clause == NO_CLAUSE:
                break
            for statistic in range(STATISTIC_COUNT):
                search.statistics[np.uint32(clause), statistic] = 0
    for signed_clause in search.candidates[: search.totals[CANDIDATE_COUNT]]:
        search.is_exception_candidate[abs(signed_clause) - 1] = False
    search.totals[:] = 0


@kernel
def search_clauses(
    index: ClauseIndex, search: SearchState, options: SearchOptions, firing_positions: Array
) -> Array:
    """Return the signed clauses for the train `firing_positions` [n], with n > 0.

    They stay in `search` until `finish_search`.
    """
    _start_feature(index, search, firing_positions)
    _drop_weak_candidates(index, search, _compute_min_hits(search, options))
    program = np.empty(options.max_picks, np.int64)
    size = _extend_program(index, search, options, program, 0)
    size = _revise_program(index, search, options, program[:size])
    return program[: _extend_program(index, search, options, program, size)]


@borrowing_kernel
def _toggle_group(
    index: ClauseIndex, search: SearchState, program: Array, groups: Array, group: int, step: int
) -> None:
    for rank, signed_clause in enumerate(program):
        if groups[rank] == group:
            _toggle_clause(index, search, signed_clause, step, False)


@borrowing_kernel
def _rank_groups(
    index: ClauseIndex,
    search: SearchState,
    program: Array,
    groups: Array,
    order: Array,
    gains: Array,
) -> None:
    """Sort the groups `order` [n] by descending gain, which is written to `gains` [n]."""
    hit_rate = _get_hit_rate(search)
    for rank, group in enumerate(order):
        _toggle_group(index, search, program, groups, group, -1)
        gain = 2 * (hit_rate - _get_hit_rate(search))
        _toggle_group(index, search, program, groups, group, 1)
        while rank and gains[rank - 1] < gain:  # an insertion sort
            gains[rank] = gains[rank - 1]
            order[rank] = order[rank - 1]
            rank -= 1
        gains[rank] = gain
        order[rank] = group


@kernel
def finish_search(
    index: ClauseIndex,
    search: SearchState,
    options: SearchOptions,
    program: Array,
    groups: Array,
    group_count: int,
) -> Array:
    """Drop the weakest groups of disjoint clauses, reset `search`, and return the other groups.

    program, groups: [size].
    """
    order: Array = np.arange(group_count)
    gains = np.empty(group_count)
    _rank_groups(index, search, program, groups, order, gains)
    while len(order) > options.max_groups or (len(order) and gains[len(order) - 1] <= 0):
        _toggle_group(index, search, program, groups, order[-1], -1)
        order = order[:-1]
        _rank_groups(index, search, program, groups, order, gains)
    for group in order:
        _toggle_group(index, search, program, groups, group, -1)
    _reset_search(index, search)
    return order
