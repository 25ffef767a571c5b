"""The two ways to run a fitted model, from its trie or from an automaton, and the choice of one."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, ClassVar

import numba
import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    HarnessError,
    IndexedCorpus,
    Model,
    Text,
    get_memory_limit,
    get_wide_code_points,
    map_in_threads,
    report_progress,
    split_range,
)

from .._reading.words import get_word_table
from .all_contexts import BYTES_PER_CONTEXT, estimate_context_count
from .automaton import (
    TOKENS_PER_SCORING_TASK,
    BackoffAutomaton,
    advance_by_word,
    advance_state,
    compute_token_log_probs,
    fill_distribution,
    read_tokens,
    score_line,
    score_tokens,
    sum_log_probs,
)
from .context_cache import append_target, make_cached_batch
from .inputs import TokenConverter, encode_complete_texts
lazy from .._network.gate import NetworkGate
lazy from .._tree.gate import TreeGate
lazy from .._tree.search import TreeBackend

TEXTS_PER_TASK = 2_500
FINGERPRINT_SYMBOLS = 10_000
FINGERPRINT_ELEMENTS = 200_000  # of each array
MIN_HISTORY_LENGTH = 4_096  # a model that is not a backoff chain receives this many earlier tokens
TRIM_INTERVAL = 128  # tokens between the checks of what a state's views still need
MIN_SEARCHED_VOCABULARY = 500  # with fewer tokens, a tree's whole distribution is quicker

MAX_AUTOMATON_MEMORY_SHARE = 0.25
CONTEXTS_PER_CALL = 3_000  # precomputing this many takes about as long as one call to the trie

type State = Hashable


def _make_state_error(state: object) -> HarnessError:
    return HarnessError(
        f"state={state!r:.40} is not from this model's get_start_state or advance_state"
    )


def map_batches(
    compute: Callable[[Batch], Array],
    counts: IndexedCorpus,
    text: Text,
    positions: Array,
    depth: int,
) -> Array:
    """Return the concatenated results of `compute` for the batches of `positions` in `text`."""
    batches = counts.make_batches(text, positions, depth)

    def compute_batch(index: int) -> Array:
        report_progress("scoring batches", index, len(batches))
        return compute(batches[index].copy_uncached())

    return np.concatenate(map_in_threads(compute_batch, range(len(batches))))


class Backend(ABC):
    """Computes the predictions of one model. All backends give the same values, up to rounding."""

    name: ClassVar[str]
    automaton: BackoffAutomaton | None = None

    def __init__(self, counts: IndexedCorpus, model: Model) -> None:
        self.counts = counts
        self.model = model
        self.depth = model.components.depth
        self.vocabulary = counts.text.vocabulary
        self.converter = TokenConverter(self.vocabulary)
        self.has_views = bool(
            getattr(model, "views", model.components.config["model"].get("views"))
        )

    @cached_property
    def fingerprint(self) -> int:
        """30 bits that are part of each state, and tell it from that of another model."""
        checksum = zlib.crc32(f"{type(self.model).__name__} {self.depth}".encode())
        for array in (self.counts.text.tokens, *self.model.state.values()):
            stride = 1 + array.size // FINGERPRINT_ELEMENTS
            checksum = zlib.crc32(array.ravel()[::stride].copy(), checksum)
        symbols = self.vocabulary.symbols
        stride = 1 + len(symbols) // FINGERPRINT_SYMBOLS
        sampled_symbols = ascii(symbols[::stride]).encode()
        checksum = zlib.crc32(sampled_symbols, checksum)
        return checksum >> 2

    def count_obsolete_tokens(self, token_count: int, view_length: int) -> int:
        """Return how many of the first of `token_count` tokens no later prediction needs.

        It is a multiple of an adaptive model's `history_length`, so that its windows do not move.
        A view can read any earlier token: `view_length` is how many to keep for that.
        """
        if self.model.get_chain() or self.automaton:
            return max(0, token_count - self.depth)
        context_length = view_length if self.has_views else MIN_HISTORY_LENGTH
        needed_count = self.model.history_length + context_length
        period = self.model.history_length or 1
        return max(0, (token_count - needed_count) // period * period)

    @abstractmethod
    def compute_log_probs(self, text: Text, first_index: int = 0) -> Array:
        """Return the log-probability of each target in `text.tokens[first_index:]`."""

    @abstractmethod
    def read_prompt(self, tokens: Array) -> State:
        """Return the state after `tokens`, which start with BOUNDARY."""

    @abstractmethod
    def advance_state(self, state: Any, token: Any) -> tuple[float, State]:
        """Return the log-probability of `token`, as callers spell it, and the next state."""

    @abstractmethod
    def compute_distribution(self, state: Any) -> Array:
        """Return [vocab_size]: the probability of each token in `state`."""

    def compute_top_distribution(self, state: Any, k: int) -> Array:
        """Like `compute_distribution`, but only the `k` largest elements need to be exact."""
        return self.compute_distribution(state)

    def _score_segments(self, text: Text) -> Array:
        """Return the total log-probability of each segment."""
        log_probs = np.zeros(len(text.tokens))
        log_probs[text.is_target(text.tokens)] = self.compute_log_probs(text)
        return np.add.reduceat(log_probs, text.segment_starts)

    def score_texts(self, texts: Any, bos: bool, eos: bool) -> Array:
        text = encode_complete_texts(texts, self.vocabulary, bos, eos)
        if not len(text.segment_starts):
            return np.empty(0)
        return self._score_segments(text)

    def score_text(self, text: Any, bos: bool, eos: bool) -> float:
        return float(self.score_texts([text], bos, eos)[0])


class TrieBackend(Backend):
    """Counts what each call needs. A state is the int32 bytes of the fingerprint and recent ids."""

    name = "trie"

    def compute_log_probs(self, text: Text, first_index: int = 0) -> Array:
        positions = text.find_target_positions()
        positions = positions[positions >= first_index]
        if not len(positions):
            return np.empty(0)
        return map_batches(self.model.compute_log_probs, self.counts, text, positions, self.depth)

    def _count_view_tokens(self, tokens: Array) -> int:
        """Return how many of the last of `tokens` the model's views can still read."""
        model: Any = self.model
        is_short = len(tokens) <= model.history_length + TRIM_INTERVAL
        if is_short or not (self.has_views and isinstance(model, NetworkGate)):
            return len(tokens)
        text = Text(np.append(tokens, tokens[0]), self.vocabulary, lexicon=model.lexicon)
        return max(self.depth, model.views.count_needed_tokens(text))

    def read_prompt(self, tokens: Array, trims_views: bool = True) -> bytes:
        view_length = self._count_view_tokens(tokens) if trims_views else len(tokens)
        history = tokens[1 + self.count_obsolete_tokens(len(tokens) - 1, view_length) :]
        if self.model.get_chain():  # so that equal contexts have equal states
            history = history[np.flatnonzero(history == BOUNDARY).max(initial=-1) + 1 :]
        return np.int32(self.fingerprint).tobytes() + history.astype(np.int32).tobytes()

    def _decode_state(self, state: Any) -> Array:
        if not isinstance(state, bytes) or len(state) % np.dtype(np.int32).itemsize:
            raise _make_state_error(state)
        tokens = np.frombuffer(state, np.int32).copy()
        if tokens[:1].tolist() != [self.fingerprint]:
            raise _make_state_error(state)
        tokens[0] = BOUNDARY
        if tokens.min() < BOUNDARY or tokens.max() > self.vocabulary.sentence_start_id:
            raise _make_state_error(state)
        return tokens.astype(self.counts.text.tokens.dtype)

    def make_batch(self, state: Any, target: int = 0) -> Batch:
        """Return the batch of the one position after `state`."""
        tokens, positions = append_target(self._decode_state(state), target)
        return make_cached_batch(self.counts, tokens, positions, self.depth)

    def append_token(self, state: Any, token_id: int) -> bytes:
        """Return the state after `token_id`. `state` must have been validated."""
        new_ids = [token_id]
        if token_id == self.converter.sentence_end_id:
            new_ids += [BOUNDARY, self.vocabulary.sentence_start_id]
        tokens = np.append(np.frombuffer(state, np.int32), new_ids)
        tokens[0] = BOUNDARY
        return self.read_prompt(tokens, trims_views=len(tokens) % TRIM_INTERVAL < len(new_ids))

    def advance_state(self, state: Any, token: Any) -> tuple[float, bytes]:
        token_id = self.converter.find_id(token)
        [log_prob] = self.model.compute_log_probs(self.make_batch(state, token_id)).tolist()
        return log_prob, self.append_token(state, token_id)

    def compute_distribution(self, state: Any) -> Array:
        return self.model.compute_distributions(self.make_batch(state))[0]

    def sample_directly(self, state: Any, uniform_sample: float) -> int | None:
        """Return a known token from the distribution, or None if that needs all of it."""
        return None


def _bind_kernel(function: Any, tables: list[Any], *samples: object) -> Callable[..., Any]:
    """Bind the first arguments of a kernel. The others must have exactly the types of `samples`.

    This bypasses Numba's dispatcher, which spends microseconds on the type of a tuple of arrays.
    """
    argument_types = tuple(map(numba.typeof, [*tables, *samples]))
    return partial(function.compile(argument_types), *tables)


class AutomatonBackend(Backend):
    """Has every context of a backoff chain. A state is a row, plus the shifted fingerprint."""

    name = "automaton"
    automaton: BackoffAutomaton

    def __init__(self, counts: IndexedCorpus, model: Model, automaton: BackoffAutomaton) -> None:
        super().__init__(counts, model)
        self.automaton = automaton
        self._sentence_start_row = int(self.automaton.root_next_rows[self.vocabulary.size])
        self._root_state = self.fingerprint << 32
        self._advance = _bind_kernel(advance_state, [self.automaton], 0, 0)

    def _decode_state(self, state: Any) -> int:
        row_count = len(self.automaton.backoff)
        if type(state) is not int or not 0 <= state - self._root_state < row_count:
            raise _make_state_error(state)
        return state - self._root_state

    def _score_segments(self, text: Text) -> Array:
        if len(text.tokens) > TOKENS_PER_SCORING_TASK:
            return super()._score_segments(text)
        scores = score_tokens(self.automaton, text.tokens, self.depth, slice(0, len(text.tokens)))
        return sum_log_probs(*scores, text.segment_starts)

    def compute_log_probs(self, text: Text, first_index: int = 0) -> Array:
        log_probs = compute_token_log_probs(self.automaton, text.tokens, self.depth)
        return log_probs[first_index:][text.is_target(text.tokens[first_index:])]

    def read_prompt(self, tokens: Array) -> int:
        return self._root_state + read_tokens(self.automaton, 0, tokens)

    def advance_state(self, state: Any, token: Any) -> tuple[float, int]:
        row = self._decode_state(state)
        token_id = self.converter.find_id(token)
        probability, log_scale, row = self._advance(row, token_id)
        if token_id == self.converter.sentence_end_id:
            row = self._sentence_start_row
        log_prob = log_scale + math.log(probability) if probability else -math.inf
        return log_prob, self._root_state + row

    def compute_distribution(self, state: Any) -> Array:
        distribution = np.empty(self.vocabulary.size)
        fill_distribution(self.automaton, self._decode_state(state), distribution)
        return distribution


class WordAutomatonBackend(AutomatonBackend):
    """For an open vocabulary of words: a common call is one kernel, which also looks up words."""

    def __init__(self, counts: IndexedCorpus, model: Model, automaton: BackoffAutomaton) -> None:
        super().__init__(counts, model, automaton)
        tables = [self.automaton, get_word_table(self.vocabulary)]
        self._convert_record = self.vocabulary.get_unit().convert_record
        self._advance_by_word = _bind_kernel(advance_by_word, [*tables, self._root_state], b"", 0)
        self._score_ascii_line = _bind_kernel(score_line, tables, b"", 0, True)
        self._score_line = _bind_kernel(score_line, tables, get_wide_code_points(""), 0, True)

    def score_texts(self, texts: Any, bos: bool, eos: bool) -> Array:
        """Divide a list among the threads, so that they also share the encoding."""
        score_part = partial(super().score_texts, bos=bos, eos=eos)
        if not (isinstance(texts, list) and texts):
            return score_part(texts)
        parts = split_range(len(texts), TEXTS_PER_TASK)
        return np.concatenate(map_in_threads(lambda part: score_part(texts[part]), parts))

    def score_text(self, text: Any, bos: bool, eos: bool) -> float:
        if type(text) is str:
            row = self._sentence_start_row if bos else 0
            is_converted = text.isascii() and "s>" not in text and "\r" not in text
            line: Any = text if is_converted else self._convert_record(text)
            if line.isascii():
                log_prob = self._score_ascii_line(line.encode(), row, eos)
            else:
                log_prob = self._score_line(get_wide_code_points(line), row, eos)
            if not math.isnan(log_prob):
                return log_prob
        return super().score_text(text, bos, eos)

    def advance_state(self, state: Any, token: Any) -> tuple[float, int]:
        if type(state) is int and type(token) is str and token.isascii() and token != "</s>":
            result = self._advance_by_word(token.encode(), state)
            if result[1] >= 0:
                return result
        return super().advance_state(state, token)


def prefers_automaton(counts: IndexedCorpus, max_length: int, job_size: float) -> bool:
    """Return whether the contexts fit in memory, and are no more than `job_size`.

    A job's size is CONTEXTS_PER_CALL for each call, and 1 for each byte of text.
    """
    max_count = MAX_AUTOMATON_MEMORY_SHARE * get_memory_limit() / BYTES_PER_CONTEXT
    return estimate_context_count(counts, max_length) <= min(job_size, max_count)


def make_backend(
    counts: IndexedCorpus, model: Model, automaton: BackoffAutomaton | None
) -> Backend:
    vocabulary = counts.text.vocabulary
    if automaton and vocabulary.get_unit().has_sentences and vocabulary.is_open:
        return WordAutomatonBackend(counts, model, automaton)
    if automaton:
        return AutomatonBackend(counts, model, automaton)
    if vocabulary.size >= MIN_SEARCHED_VOCABULARY and model.lexicon and isinstance(model, TreeGate):
        return TreeBackend(counts, model)
    return TrieBackend(counts, model)
