"""Explains the decisions that lead to one token."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness import Array

from .encoder import BatchEncoder
from .examples import MAX_LOGIT, compute_log_sigmoid

ALWAYS_PRESENT_SOURCES = ("node", "depth 0", "continuations 0")  # zero inputs never occur for these
EXPLAINED_SOURCE_COUNT = 3
EXPLAINED_TOKEN_COUNT = 3


def explain_path(
    encoder: BatchEncoder,
    run_network: Callable[[Array], Array],
    token: int,
    spell: Callable[[int], str],
) -> list[dict[str, Any]]:
    """For each decision: its sides, and the sources whose removal moves its log-odds most."""
    lexicon = encoder.lexicon
    decisions, is_right = lexicon.list_path_decisions(np.array([token]))
    inputs = np.empty((len(is_right), encoder.width), np.int8)
    encoder.encode(slice(0, 1), decisions, inputs)
    signs = np.where(is_right, 1, -1)
    outputs = signs * run_network(inputs)
    prior_logits = signs * encoder.priors.log_odds[decisions.nodes]
    logits = (prior_logits + outputs).clip(-MAX_LOGIT, MAX_LOGIT)
    effects = {}
    for name, columns in encoder.columns.items():
        if name not in ALWAYS_PRESENT_SOURCES:
            occluded_inputs = inputs.copy()
            occluded_inputs[:, columns] = 0
            effects[name] = outputs - signs * run_network(occluded_inputs)

    def spell_frequent(start: int, stop: int) -> list[str]:
        return list(map(spell, lexicon.list_frequent_tokens(start, stop, EXPLAINED_TOKEN_COUNT)))

    path = []
    for index, node in enumerate(decisions.nodes):
        left = spell_frequent(lexicon.nodes.starts[node], lexicon.splits[node])
        right = spell_frequent(lexicon.splits[node], lexicon.nodes.stops[node])
        values = {name: float(item[index]) for name, item in effects.items()}
        names = sorted(filter(values.get, values), key=lambda name: -abs(values[name]))
        step = {
            "chosen": right if is_right[index] else left,
            "other": left if is_right[index] else right,
            "prior": float(np.exp(compute_log_sigmoid(prior_logits[index]))),
            "probability": float(np.exp(compute_log_sigmoid(logits[index]))),
            "sources": {name: values[name] for name in names[:EXPLAINED_SOURCE_COUNT]},
        }
        path.append(step)
    return path
