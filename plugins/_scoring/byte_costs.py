"""What bits per byte needs besides a model's losses. docs/method.md defines it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from harness import (
    Array,
    Document,
    IndexedCorpus,
    OnceCache,
    Text,
    estimate_smoothed_root,
    once_property,
)

from .._reading.words import UNKNOWN_WORD
from .spelling import LOSS_PER_BYTE, SpellingModel, sample_words


class ByteCosts(NamedTuple):
    """Each array is float32, with an element for each token.

    Attributes:
        byte_counts: how much of the text it stands for. NaN means that there is no figure.
        spelling_losses: in nats, what it takes to say which symbol an unknown token is.
    """

    byte_counts: Array
    spelling_losses: Array

    def select_tokens(self, selection: Array | slice) -> ByteCosts:
        return ByteCosts(self.byte_counts[selection], self.spelling_losses[selection])


class ByteMeter:
    """Measures texts for the models of `counts`, whose unknown tokens were `omitted_symbols`."""

    def __init__(self, counts: IndexedCorpus, omitted_symbols: Sequence[Any]) -> None:
        self.cache = OnceCache()
        self._counts = counts
        self._omitted_symbols = omitted_symbols
        self._vocabulary = counts.text.vocabulary
        self._unit = self._vocabulary.get_unit()
        self._byte_counts = np.zeros(self._vocabulary.size + 2, np.float32)  # by id, once needed

    @once_property
    def _train_words(self) -> list[str]:
        root, _ = self._counts.counter.get_roots(estimate_smoothed_root)
        symbols = self._vocabulary.symbols
        is_counted = np.bincount(root.csr.tokens, minlength=len(symbols)) > 0
        is_counted[symbols.index(self._unit.newline_symbol)] = False
        omitted_words = (
            word for word in dict.fromkeys(self._omitted_symbols) if word != UNKNOWN_WORD
        )
        return sample_words([*itertools.compress(symbols, is_counted.tolist()), *omitted_words])

    @once_property
    def _spelling_model(self) -> SpellingModel:
        return SpellingModel(self._train_words)

    def _measure_unknown(self, symbols: Sequence[Any], is_from_train: bool) -> tuple[Array, Array]:
        """Return the fields of `ByteCosts` for the `symbols` of some unknown tokens."""
        distinct_symbols = list(dict.fromkeys(symbols))
        index_by_symbol = dict(zip(distinct_symbols, itertools.count()))
        indices = np.fromiter(map(index_by_symbol.__getitem__, symbols), np.int64, len(symbols))
        byte_counts = np.array(self._unit.count_bytes(distinct_symbols))
        if not self._unit.has_sentences:
            return byte_counts[indices], LOSS_PER_BYTE * byte_counts[indices]
        if is_from_train:
            model = SpellingModel(
                [word for word in self._train_words if word not in index_by_symbol]
            )
        else:
            model = self._spelling_model
        losses = model.compute_losses(distinct_symbols)
        if UNKNOWN_WORD in index_by_symbol:
            losses[index_by_symbol[UNKNOWN_WORD]] = 0
        return byte_counts[indices], losses[indices]

    def _count_known_bytes(self, text: Text) -> Array:
        vocabulary = self._vocabulary
        is_new = np.zeros(len(self._byte_counts), bool)
        is_new[text.tokens] = self._byte_counts[text.tokens] == 0
        new_ids = np.flatnonzero(is_new[: len(vocabulary.symbols)])
        self._byte_counts[new_ids] = self._unit.count_bytes(vocabulary.list_symbols(new_ids))
        byte_counts = self._byte_counts[text.tokens]
        if self._unit.has_sentences:  # a line's last word has counted its newline as a separator
            end_id = vocabulary.symbols.index(self._unit.newline_symbol)
            ends = np.flatnonzero(text.tokens == end_id)
            byte_counts[ends] = text.tokens[ends - 1] == vocabulary.sentence_start_id
        return byte_counts

    def measure_text(
        self, text: Text, documents: Sequence[Document] = (), is_from_train: bool = False
    ) -> ByteCosts:
        """Return the costs of all `text.tokens`.

        documents: the source of `text`, if it is known.
        is_from_train: whether the unknown words must be left out of the spelling model.
        """
        costs = ByteCosts(self._count_known_bytes(text), np.zeros(len(text.tokens), np.float32))
        is_unknown = text.tokens == self._vocabulary.unknown_id
        if self._vocabulary.is_open and is_unknown.any():
            symbols = text.unknown_symbols or self._vocabulary.encode(documents).unknown_symbols
            byte_counts, losses = self._measure_unknown(symbols, is_from_train)
            costs.byte_counts[is_unknown] = byte_counts
            costs.spelling_losses[is_unknown] = losses
        if documents and (exact_counts := self._unit.count_document_bytes(documents, text)):
            sums = np.add.reduceat(costs.byte_counts, text.document_starts, dtype=float)
            costs.byte_counts[text.document_starts + 1] += exact_counts - sums
        return costs
