"""Samples text from a fitted model."""

from functools import lru_cache
from typing import Any, cast

import numpy as np

from harness import BOUNDARY, Array, Setting, report_progress

from ._inference.automaton import BackoffAutomaton, build_automaton
from ._inference.backends import CONTEXTS_PER_CALL, Backend, TrieBackend, prefers_automaton
from ._inference.context_cache import append_target, make_cached_batch
from ._inference.sampling import (
    MAX_IDS_PER_SAMPLE,
    Sampler,
    append_token,
    sample_sequence,
    sample_token,
)
from .model import LanguageModel

MAX_LENGTH = 100_000_000
MAX_TEMPERATURE = 1e6
MAX_PRECOMPUTED_LENGTH = 16  # longer contexts are numerous, and rarely reached
MAX_DRAFTS = 24  # in one call to the trie; those after the first mismatch are discarded
MAX_STEPS_PER_CALL = 100_000  # between progress reports
CACHED_STATE_COUNT = 8  # enough to keep the sentence start, which has the most entries


class _Generation:
    """A text that grows by one token for each of `uniform_samples`.

    Attributes:
        tokens: a buffer, of which the text is the first `token_count` elements.
        step: how many of `uniform_samples` the text has used.
    """

    def __init__(
        self, backend: Backend, sampler: Sampler, prompt_tokens: Array, uniform_samples: Array
    ) -> None:
        capacity = MAX_IDS_PER_SAMPLE * len(uniform_samples)
        self.tokens = np.pad(prompt_tokens, (0, capacity))
        self.token_count = len(prompt_tokens)
        self.step = 0
        self._backend = backend
        self._sampler = sampler
        self._uniform_samples = uniform_samples
        self._predict = lru_cache(CACHED_STATE_COUNT)(backend.compute_top_distribution)
        self._state = b""

    def _write_token(self, token: int, step: int, position: int) -> None:
        """Make `token` the result of `step`, and discard any text from `position` on."""
        self.token_count = append_token(self._sampler, self.tokens, position, token)
        self.step = step + 1

    def extend_from_trie(self, backend: TrieBackend) -> None:
        sampler = self._sampler
        state = self._state or backend.read_prompt(self.tokens[: self.token_count])
        uniform_sample = self._uniform_samples[self.step]
        is_unmodified = sampler.exponent == 1 and not sampler.top_k
        token = backend.sample_directly(state, uniform_sample) if is_unmodified else None
        if token is None:
            top_count = 1 + (sampler.top_k or sampler.symbol_count)  # one may be the unknown token
            token = sample_token(sampler, self._predict(state, top_count), uniform_sample)
        self._state = backend.append_token(state, token)
        self._write_token(token, self.step, self.token_count)

    def extend_from_automaton(self, automaton: BackoffAutomaton) -> None:
        """If `automaton` lacks the longer contexts, a token from one of its longest is a draft.

        The trie checks each draft with the same random number, so the text stays the same.
        """
        row_limit = int(automaton.depth_offsets[-2])
        if self._backend.automaton:
            row_limit = len(automaton.backoff)
        drafts = np.empty((MAX_DRAFTS, 2), np.int64)
        samples = self._uniform_samples[self.step : self.step + MAX_STEPS_PER_CALL]
        step_count, self.token_count, draft_count = sample_sequence(
            automaton, self._sampler, samples, self.tokens, self.token_count, row_limit, drafts
        )
        step_offsets, positions = drafts[:draft_count].T
        steps = self.step + step_offsets
        self.step += step_count
        if draft_count:
            self._correct_drafts(steps.tolist(), positions)

    def _correct_drafts(self, steps: list[int], positions: Array) -> None:
        backend = self._backend
        start = max(0, positions[0] - backend.depth - 1)
        excerpt, _ = append_target(self.tokens[start : positions[-1]])
        excerpt[0] = BOUNDARY
        batch = make_cached_batch(backend.counts, excerpt, positions - start, backend.depth)
        distributions = backend.model.compute_distributions(batch)
        for step, position, distribution in zip(steps, positions, distributions, strict=True):
            token = sample_token(self._sampler, distribution, self._uniform_samples[step])
            if token != self.tokens[position]:
                self._write_token(token, step, position)
                return


def _prepare_backend(
    language_model: LanguageModel, model: str | None, length: int
) -> tuple[Backend, BackoffAutomaton | None]:
    """Return the backend, and an automaton if that is worth having for `length` tokens.

    For a deep model, it has only the shorter contexts.
    """
    job_size = length * CONTEXTS_PER_CALL
    is_deep = language_model.depth > MAX_PRECOMPUTED_LENGTH
    backend = language_model.get_backend(model, 0 if is_deep else job_size)
    chain = backend.model.get_chain()
    if backend.automaton or not (is_deep and chain and language_model.backend == "auto"):
        return backend, backend.automaton
    if prefers_automaton(backend.counts, MAX_PRECOMPUTED_LENGTH, job_size):
        return backend, build_automaton(backend.counts, chain, MAX_PRECOMPUTED_LENGTH)
    return backend, None


def generate(
    language_model: LanguageModel,
    prompt: Any = "",
    length: int = 500,
    seed: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    model: str | None = None,
) -> Array:
    """Return the ids of `length` tokens that follow `prompt`. `decode` converts them to text."""
    Setting(int, low=0, high=MAX_LENGTH).check("length", length)
    Setting(float, low=0, high=MAX_TEMPERATURE).check("temperature", temperature)
    Setting(int, low=0).check("top_k", int(top_k))
    Setting(int, low=0).check("seed", int(seed))
    prompt_tokens = language_model.encode_prompt(prompt)
    backend, automaton = _prepare_backend(language_model, model, length)
    sampler = Sampler(
        exponent=1 / float(temperature or 1),
        top_k=int(top_k) if temperature else 1,
        symbol_count=len(backend.vocabulary.symbols),
        sentence_end_id=backend.converter.sentence_end_id,
        sentence_start_id=backend.vocabulary.sentence_start_id,
    )
    uniform_samples = np.random.default_rng(seed).random(length)
    generation = _Generation(backend, sampler, prompt_tokens, uniform_samples)
    while generation.step < length:
        report_progress("generating tokens", generation.step, length)
        if automaton:
            generation.extend_from_automaton(automaton)
        else:
            generation.extend_from_trie(cast(TrieBackend, backend))

    generated = generation.tokens[len(prompt_tokens) : generation.token_count]
    return generated[(generated >= 0) & (generated < language_model.vocabulary.size)]
