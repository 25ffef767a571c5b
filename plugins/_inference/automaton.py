"""A backoff chain with precomputed weights for every context, for jobs that visit most of them."""

from typing import Any, NamedTuple

import numpy as np

from harness import (
    MAX_DEPTH,
    PREFETCH_DISTANCE,
    UNDERFLOW_THRESHOLD,
    Array,
    BackoffChain,
    BackoffWeights,
    CsrCounts,
    IndexedCorpus,
    apply_backoff,
    borrowing_kernel,
    get_clamped,
    inline_kernel,
    kernel,
    map_in_threads,
    prefetch,
    search_sorted_range,
    split_range,
)

from .._reading.words import HASH_MULTIPLIER, NEWLINE, WordTable, find_word_id, hash_word
from .all_contexts import FullTable, count_all_contexts, make_table_batch

LANE_COUNT = 32  # independent sequences that are interleaved, so that their cache misses overlap
LANE_LOOKAHEAD = 8  # how many lanes ahead a row's entries are prefetched
SEARCH_STEPS = 4
MAX_SEARCHED_ENTRIES = 2**SEARCH_STEPS  # a longer row is hashed
TOKENS_PER_SCORING_TASK = 50_000


class BackoffAutomaton(NamedTuple):
    """A deterministic automaton whose state is the row of the longest counted context.

    Attributes:
        depth_offsets: [max_depth + 2] the first row of each context length.
        backoff_rows: [row_count], as in `DirectionalCounts`.
        offsets, tokens: the n-grams, as in `CsrCounts`.
        entry_table: int32 [a power of 2] an open-addressing table from (row, token) to the entry,
            for the rows with over MAX_SEARCHED_ENTRIES. 0 is an empty slot.
        root, direct, backoff: as in `BackoffWeights`. Only pruning reads `direct`.
        probabilities: [entry_count] the probability of each n-gram under the whole chain.
        next_rows: [entry_count] the state after each n-gram.
        root_next_rows: [vocab_size + 2] the state after each token from the root. The last two
            elements are for the sentence start and BOUNDARY.
    """

    depth_offsets: Array
    backoff_rows: Array
    offsets: Array
    tokens: Array
    entry_table: Array
    root: Array
    direct: Array
    backoff: Array
    probabilities: Array
    next_rows: Array
    root_next_rows: Array


def build_automaton(
    counts: IndexedCorpus, model: BackoffChain, max_length: int = MAX_DEPTH
) -> BackoffAutomaton:
    """Return the automaton of the contexts that have up to `max_length` tokens."""
    contexts = count_all_contexts(counts, model.components.depth, max_length)
    weights = model.compute_weights(make_table_batch(counts, contexts.table))
    return convert_to_automaton(contexts, weights)


def convert_to_automaton(contexts: FullTable, weights: BackoffWeights) -> BackoffAutomaton:
    table, _, next_rows = contexts
    offsets, tokens, _, _ = table.forward.csr
    root_next_rows = np.zeros(len(weights.root) + 2, np.int32)
    if table.depth_slices:
        rows = table.depth_slices[0]
        root_next_rows[table.oldest_tokens[rows]] = np.arange(rows.start, rows.stop)
    backoff_rows = table.forward.backoff_rows
    probabilities = compute_probabilities(
        table.forward.csr, backoff_rows, weights, next_rows, root_next_rows
    )
    return BackoffAutomaton(
        depth_offsets=np.array(table.forward.depth_offsets),
        backoff_rows=backoff_rows,
        offsets=offsets,
        tokens=tokens,
        entry_table=build_entry_table(offsets, tokens),
        root=weights.root,
        direct=weights.direct,
        backoff=weights.backoff,
        probabilities=probabilities,
        next_rows=next_rows,
        root_next_rows=root_next_rows,
    )


@kernel
def compute_probabilities(
    csr: CsrCounts,
    backoff_rows: Array,
    weights: BackoffWeights,
    next_rows: Array,
    root_next_rows: Array,
) -> Array:
    """Return [entry_count]: direct + backoff * the probability without the oldest token.

    The root's entries are 0. Unless `next_rows` [entry_count] is empty, each 0 in it becomes the
    value without the oldest token, which at the root is `root_next_rows[token]`.
    """
    probabilities = np.zeros(len(weights.direct))
    offsets, tokens, _, _ = csr
    for row in range(1, len(backoff_rows)):
        lower_row = backoff_rows[row]
        start = offsets[lower_row]
        stop = offsets[lower_row + 1]
        for entry in range(max(0, offsets[row]), offsets[row + 1]):
            token = tokens[entry]
            lower_entry = search_sorted_range(tokens, start, stop, token) if lower_row else -1
            lower_probability = probabilities[lower_entry] if lower_row else weights.root[token]
            probabilities[entry] = weights.direct[entry] + weights.backoff[row] * lower_probability
            if len(next_rows) and not next_rows[entry]:
                next_rows[entry] = next_rows[lower_entry] if lower_row else root_next_rows[token]
    return probabilities


@inline_kernel
def _get_home_slot(entry_table: Array, row: int, token: int) -> int:
    key_hash = (np.uint64(row) << np.uint64(32) | np.uint64(token)) * HASH_MULTIPLIER
    return int(np.int64(key_hash >> np.uint64(32))) & (len(entry_table) - 1)


@borrowing_kernel
def _count_hashed_entries(offsets: Array) -> int:
    hashed_count = 0
    for row in range(1, len(offsets) - 1):
        row_length = offsets[row + 1] - offsets[row]
        hashed_count += row_length * (row_length > MAX_SEARCHED_ENTRIES)
    return hashed_count


@borrowing_kernel
def _insert_entries(offsets: Array, tokens: Array, entry_table: Array) -> None:
    for row in range(1, len(offsets) - 1):
        if offsets[row + 1] - offsets[row] > MAX_SEARCHED_ENTRIES:
            for entry in range(offsets[row], offsets[row + 1]):
                later_token = get_clamped(tokens, entry + PREFETCH_DISTANCE)
                prefetch(entry_table, _get_home_slot(entry_table, row, later_token))
                slot = _get_home_slot(entry_table, row, tokens[entry])
                while entry_table[slot]:
                    slot = (slot + 1) & (len(entry_table) - 1)
                entry_table[slot] = entry


def build_entry_table(offsets: Array, tokens: Array) -> Array:
    """Return `BackoffAutomaton.entry_table`, which is at most half full."""
    slot_count = 2 << _count_hashed_entries(offsets).bit_length()
    entry_table = np.zeros(slot_count, np.int32)  # NumPy, unlike Numba, asks for huge pages
    _insert_entries(offsets, tokens, entry_table)
    return entry_table


@inline_kernel
def _find_entry(automaton: BackoffAutomaton, row: Any, token: int) -> int:
    """Return the entry of `token` in the uint64 `row`, which is not the root, or -1."""
    tokens = automaton.tokens
    start = automaton.offsets[row]
    size = automaton.offsets[row + np.uint64(1)] - start
    if size <= MAX_SEARCHED_ENTRIES:  # a row of an ARPA file can be empty
        for _ in range(SEARCH_STEPS):  # unlike in `search_sorted_range`, no branch is mispredicted
            half = size >> 1
            start += half * (tokens[np.uint64(start + half)] <= token)
            size -= half
        return start if (tokens[np.uint64(start)] == token) & (size > 0) else -1
    entry_table = automaton.entry_table
    slot = _get_home_slot(entry_table, row, token)
    while entry_table[np.uint64(slot)]:
        entry = entry_table[np.uint64(slot)]
        if np.uint64(entry - start) < np.uint64(size) and tokens[np.uint64(entry)] == token:
            return int(entry)
        slot = (slot + 1) & (len(entry_table) - 1)
    return -1


@inline_kernel
def advance_state(automaton: BackoffAutomaton, row: int, token: int) -> tuple[float, float, int]:
    """Read `token` in state `row`, backing off to the longest context that has seen it.

    Returns its probability and log scale, as `apply_backoff` does, and the next state. A token
    that is not predicted has probability 1.
    """
    if not 0 <= token < len(automaton.root):
        return 1.0, 0.0, automaton.root_next_rows[token]
    probability = 1.0
    log_scale = 0.0
    context = np.uint64(row)
    while context:
        entry = _find_entry(automaton, context, token)
        if entry >= 0:
            probability *= automaton.probabilities[np.uint64(entry)]
            return probability, log_scale, automaton.next_rows[np.uint64(entry)]
        backoff = automaton.backoff[context]
        probability, log_scale = apply_backoff(probability, log_scale, backoff, 0.0)
        context = np.uint64(automaton.backoff_rows[context])
    probability *= automaton.root[np.uint64(token)]
    return probability, log_scale, automaton.root_next_rows[np.uint64(token)]


@borrowing_kernel
def read_tokens(automaton: BackoffAutomaton, row: int, tokens: Array) -> int:
    """Return the state after reading `tokens` [n] in state `row`."""
    for token in tokens:
        _, _, row = advance_state(automaton, row, token)
    return row


@borrowing_kernel
def advance_by_word(
    automaton: BackoffAutomaton, words: WordTable, root_state: int, code_points: Any, state: int
) -> tuple[float, int]:
    """Return the log-probability of one word in `state`, a row plus `root_state`, and the next.

    That is -1 if `code_points` is not exactly one word, or if `state` is out of range.
    """
    row = state - root_state
    stop, word_hash = hash_word(code_points, words.is_space, 0)
    if not (0 < stop == len(code_points) and 0 <= row < len(automaton.backoff)):
        return 0.0, -1
    probability, log_scale, row = advance_state(automaton, row, find_word_id(words, word_hash))
    return log_scale + np.log(probability), root_state + row


@borrowing_kernel
def score_line(
    automaton: BackoffAutomaton, words: WordTable, code_points: Any, row: int, has_end: bool
) -> float:
    """Return the log-probability of the words in `code_points`, read in state `row`.

    Returns NaN if the text has several lines. has_end: whether to add the sentence end.
    """
    log_prob = 0.0
    start = 0
    while start < len(code_points):
        stop, word_hash = hash_word(code_points, words.is_space, start)
        if stop + 1 < len(code_points) and code_points[stop] == NEWLINE:
            return np.nan
        if stop > start:
            word_id = find_word_id(words, word_hash)
            probability, log_scale, row = advance_state(automaton, row, word_id)
            log_prob += log_scale + np.log(probability)
        start = stop + 1
    if has_end:
        probability, log_scale, _ = advance_state(automaton, row, words.sentence_end_id)
        log_prob += log_scale + np.log(probability)
    return log_prob


@inline_kernel
def _advance_lane(
    automaton: BackoffAutomaton, rows: Array, lane: int, token: int, next_token: int
) -> tuple[float, float]:
    """Apply `advance_state` to `rows[lane]`, in a loop that cycles through `rows` [LANE_COUNT].

    It prefetches this lane's next row, and the entries of the lane LANE_LOOKAHEAD later.
    """
    later_row = np.uint64(rows[np.uint64(lane + LANE_LOOKAHEAD) % np.uint64(LANE_COUNT)])
    later_entry = automaton.offsets[later_row]
    prefetch(automaton.tokens, later_entry)
    prefetch(automaton.next_rows, later_entry)
    prefetch(automaton.probabilities, later_entry)
    prefetch(automaton.offsets, automaton.backoff_rows[later_row])

    probability, log_scale, row = advance_state(automaton, rows[np.uint64(lane)], token)
    rows[np.uint64(lane)] = row
    prefetch(automaton.offsets, row)
    prefetch(automaton.backoff, row)
    prefetch(automaton.backoff_rows, row)
    prefetch(automaton.entry_table, _get_home_slot(automaton.entry_table, row, next_token))
    return probability, log_scale


@kernel
def score_tokens(
    automaton: BackoffAutomaton, tokens: Array, depth: int, part: slice
) -> tuple[Array, Array]:
    """Return the probability and the log scale of each of `tokens[part]`, as `advance_state` does.

    tokens: [n] a `Text.tokens`. depth: the model's maximum context length.
    """
    part_tokens = tokens[part.start : part.stop]
    lane_length = len(part_tokens) // LANE_COUNT + 1
    probabilities = np.empty(len(part_tokens))
    log_scales = np.empty(len(part_tokens))
    rows = np.empty(LANE_COUNT, np.int64)
    for lane in range(LANE_COUNT):
        lane_start = part.start + lane * lane_length
        rows[lane] = read_tokens(automaton, 0, tokens[max(0, lane_start - depth) : lane_start])
    for step in range(lane_length):
        for lane, index in enumerate(range(step, len(part_tokens), lane_length)):
            token = part_tokens[np.uint64(index)]
            next_token = get_clamped(part_tokens, index + 1)
            probability, log_scale = _advance_lane(automaton, rows, lane, token, next_token)
            probabilities[np.uint64(index)] = probability
            log_scales[np.uint64(index)] = log_scale
    return probabilities, log_scales


def compute_token_log_probs(automaton: BackoffAutomaton, tokens: Array, depth: int) -> Array:
    """Return [len(tokens)]: the log-probability of each target, and 0 for the other tokens."""

    def score_part(part: slice) -> Array:
        probabilities, log_scales = score_tokens(automaton, tokens, depth, part)
        with np.errstate(divide="ignore"):  # an unsmoothed root has zeros
            return log_scales + np.log(probabilities)

    parts = split_range(len(tokens), TOKENS_PER_SCORING_TASK)
    return np.concatenate(map_in_threads(score_part, parts))


@kernel
def sum_log_probs(probabilities: Array, log_scales: Array, starts: Array) -> Array:
    """Return the total of `score_tokens` from each of `starts` to the next, with few logarithms."""
    totals = np.empty(len(starts))
    for segment, start in enumerate(starts):
        stop = starts[segment + 1] if segment + 1 < len(starts) else len(probabilities)
        product = 1.0
        total = 0.0
        for index in range(max(0, start), stop):
            if product * probabilities[index] < UNDERFLOW_THRESHOLD:
                total += np.log(product)
                product = 1.0
            product *= probabilities[index]
            total += log_scales[index]
        totals[segment] = total + np.log(product)
    return totals


@borrowing_kernel
def fill_distribution(automaton: BackoffAutomaton, row: int, distribution: Array) -> None:
    """Write the next-token `distribution` [vocab_size] of the state `row`."""
    context_count = 0
    context = row
    while context:
        context = automaton.backoff_rows[context]
        context_count += 1
    for backoff_count in range(context_count, -1, -1):  # longer contexts overwrite shorter ones
        context = row
        scale = 1.0
        for _ in range(backoff_count):
            scale *= automaton.backoff[context]
            context = automaton.backoff_rows[context]
        if not context:
            for token in range(len(distribution)):
                distribution[token] = scale * automaton.root[token]
            continue
        for entry in range(max(0, automaton.offsets[context]), automaton.offsets[context + 1]):
            index = np.uint32(automaton.tokens[entry])
            if index < len(distribution):  # an ARPA file can predict the sentence start
                distribution[index] = scale * automaton.probabilities[entry]


@kernel
def predict_substrings(
    automaton: BackoffAutomaton, tokens: Array, starts: Array, lengths: Array
) -> Array:
    """Return [n, vocab_size]: the distribution after each `tokens[start:start + length]`."""
    distributions = np.empty((len(starts), len(automaton.root)))
    for i, start in enumerate(starts):
        row = read_tokens(automaton, 0, tokens[start : start + lengths[i]])
        fill_distribution(automaton, row, distributions[i])
    return distributions
