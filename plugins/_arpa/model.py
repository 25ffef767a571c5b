"""An ARPA file as a fitted model."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    HarnessError,
    IndexedCorpus,
    Model,
    RunComponents,
    Text,
    TrainingData,
    borrowing_kernel,
    resolve_config,
)

from .._inference.automaton import (
    BackoffAutomaton,
    compute_token_log_probs,
    predict_substrings,
    read_tokens,
)
from .._storage.model_file import FittedModel
from .._storage.stored_automaton import is_automaton_valid
from .reader import read_arpa


@borrowing_kernel
def _fill_trust(automaton: BackoffAutomaton, tokens: Array, positions: Array, trust: Array) -> None:
    """Write 1 - backoff for each context that the file lists. trust: [depth, n], NaN on entry."""
    for i, position in enumerate(positions):
        row = read_tokens(automaton, 0, tokens[max(0, position - len(trust)) : position])
        for depth in range(len(automaton.depth_offsets) - 2, 0, -1):
            if row >= automaton.depth_offsets[depth]:
                trust[depth - 1, i] = max(0, 1 - automaton.backoff[row])
                row = automaton.backoff_rows[row]


class ArpaModel(Model):
    """State: the fields of its automaton. Its counted text has only the words, each alone."""

    def fit(self, training: TrainingData) -> None:
        raise HarnessError("an ARPA file is not fitted: list it in interpolation.models")

    @cached_property
    def automaton(self) -> BackoffAutomaton:
        automaton = BackoffAutomaton(**self.state)
        has_depth = len(automaton.depth_offsets) == self.components.depth + 2
        if not (
            has_depth and is_automaton_valid(automaton, self.components.counts.trie.vocab_size)
        ):
            raise HarnessError("the n-grams of a saved ARPA model are corrupt")
        return automaton

    def compute_log_probs(self, batch: Batch) -> Array:
        start = max(0, batch.positions[0] - batch.depth)
        tokens = batch.text.tokens[start : batch.positions[-1] + 1]
        return compute_token_log_probs(self.automaton, tokens, batch.depth)[batch.positions - start]

    def compute_distributions(self, batch: Batch) -> Array:
        lengths = np.minimum(batch.positions, batch.depth)
        starts = batch.positions - lengths
        return predict_substrings(self.automaton, batch.text.tokens, starts, lengths)

    def compute_trust(self, batch: Batch) -> Array:
        trust = super().compute_trust(batch)
        _fill_trust(self.automaton, batch.text.tokens, batch.positions, trust)
        return trust

    def explain_token(self, batch: Batch, token: int) -> dict[str, Any]:
        trust = self.compute_trust(batch)[:, 0]
        values = np.where(np.isnan(trust), np.array(None), trust).tolist()
        return {"gate_values": {"trust": [None, *values]}}


def load_arpa(path: Path) -> FittedModel:
    vocabulary, automaton = read_arpa(path)
    depth = len(automaton.depth_offsets) - 2
    model_config = {"gate": "arpa", "depth": depth, "features": [], "baselines": []}
    config = {"corpus": {"unit": "word"}, "model": model_config, "output": {"save": []}}
    components = RunComponents(resolve_config(config))
    tokens = np.full(2 * len(vocabulary.symbols) + 1, BOUNDARY, np.int32)
    tokens[1::2] = np.arange(len(vocabulary.symbols))
    text = Text(tokens, vocabulary)
    components.counts = IndexedCorpus.build(text, depth)
    model: Any = components.models["gate"]
    model.state = automaton._asdict()
    model.automaton = automaton  # which needs no check
    return FittedModel(components, components.counts, text, [], [], [])
