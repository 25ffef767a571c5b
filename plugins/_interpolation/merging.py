"""Approximates a constant mixture of backoff chains by one chain, as SRILM's `-mix-lm` does.

It has every n-gram of any member, with the mixture's probability, and normalising backoff weights.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from harness import BOUNDARY, Array, HarnessError, Model, Text

from .._arpa.builder import AutomatonBuilder, list_ngram_words
from .._inference.automaton import BackoffAutomaton, build_automaton
from .._inference.backends import map_batches
from .external import ExternalModel, map_ids
from .mixture import Interpolation

MIN_MASS = 1e-12  # replaces a difference that rounding made zero or negative


def _get_automaton(role: str, member: Model) -> BackoffAutomaton:
    model = member.model if isinstance(member, ExternalModel) else member
    if chain := model.get_chain():
        return build_automaton(model.components.counts, chain)
    if automaton := getattr(model, "automaton", None):
        return automaton
    raise HarnessError(f"ARPA needs a mixture of backoff chains, and {role} is not one")


def _list_member_ngrams(member: Model, automaton: BackoffAutomaton) -> Iterator[Array]:
    """Yield the n-grams of each order from 2, in the ids of the mixture."""
    union = member.components.counts.text.vocabulary
    own = member.fitted.train.vocabulary if isinstance(member, ExternalModel) else union
    ids = map_ids(own, union, union.unknown_id).astype(np.int32)
    for _, words in list_ngram_words(automaton):
        yield ids[words[words[:, -1] < own.size]]


def _compute_probabilities(mixture: Interpolation, words: Array) -> Array:
    """Return [n]: the probability of the last of each of `words` [n, order] after the others."""
    components = mixture.components
    counts = components.counts
    tokens = np.append(np.insert(words, 0, BOUNDARY, axis=1), BOUNDARY)
    text = Text(tokens.astype(counts.text.tokens.dtype), counts.text.vocabulary)
    positions = np.arange(1, len(words) + 1) * (words.shape[1] + 1) - 1
    if not len(positions):
        return np.empty(0)
    return np.exp(map_batches(mixture.compute_log_probs, counts, text, positions, components.depth))


def merge_members(mixture: Interpolation) -> BackoffAutomaton:
    if mixture.is_gated:
        raise HarnessError("ARPA cannot hold gated weights: use --model constant_interpolation")
    automata = list(itertools.starmap(_get_automaton, mixture.members.items()))
    vocab_size = mixture.components.counts.text.vocabulary.size
    root = _compute_probabilities(mixture, np.arange(vocab_size)[:, None])
    capacity = vocab_size + 1 + sum(len(automaton.tokens) for automaton in automata)
    builder = AutomatonBuilder(capacity, np.append(np.log10(root), 0), np.zeros(vocab_size + 1))
    member_orders = map(_list_member_ngrams, mixture.members.values(), automata, strict=True)
    for parts in itertools.zip_longest(*member_orders):
        words = np.vstack([part for part in parts if part is not None])
        contexts = builder.find_contexts(words[:, :-1])
        keys = contexts.astype(np.int64) * vocab_size + words[:, -1]
        keys, indices = np.unique(keys, return_index=True)
        indices = indices[keys >= 0]  # an n-gram that predicts the sentence start is no context
        contexts = contexts[indices]
        probabilities = _compute_probabilities(mixture, words[indices])
        no_backoffs = np.zeros(len(indices))
        builder.add_order(contexts, words[indices, -1], np.log10(probabilities), no_backoffs)
        lower = builder.compute_lower_probabilities(contexts)
        rows, row_indices = np.unique_inverse(contexts)
        remaining_mass = np.maximum(1 - np.bincount(row_indices, probabilities), MIN_MASS)
        lower_mass = np.maximum(1 - np.bincount(row_indices, lower), MIN_MASS)
        builder.automaton.backoff[rows] = remaining_mass / lower_mass
    return builder.finish_automaton()
