"""The steps that all fire-set learners share."""

from collections.abc import Iterable, Iterator

import numpy as np

from harness import Array, select_fire_sets

from .._activations.clauses import Clause, TokenTest
from .._activations.program import Program, SplitScore, make_program
from .._activations.source import format_set_literal
from .._activations.table import ActivationTable, SplitCounts

LAST_TOKEN = TokenTest().name


def select_greedy_sets(table: ActivationTable, max_tokens: int) -> list[Array]:
    train = table.train_counts
    padded_sets = select_fire_sets(train.fires, train.occurrences, train.totals, max_tokens)
    return [tokens[tokens >= 0] for tokens in padded_sets]


def _gather_fire_counts(counts: SplitCounts, feature: int, tokens: Array, scratch: Array) -> Array:
    """Return how often `feature` fires on each of `tokens`. scratch: [vocab_size] zeros."""
    row_tokens, row_counts = counts.get_row(feature)
    scratch[row_tokens] = row_counts
    fire_counts = scratch[tokens]
    scratch[row_tokens] = 0
    return fire_counts


def _score_set(counts: SplitCounts, feature: int, tokens: Array, fire_counts: Array) -> SplitScore:
    prediction_count = int(counts.occurrences[tokens].sum())
    return SplitScore(int(fire_counts.sum()), prediction_count, int(counts.totals[feature]))


def make_fire_set_programs(
    table: ActivationTable, token_sets: Iterable[Array]
) -> Iterator[Program | None]:
    """Score and format each feature's set of token ids, as a `Learner` returns them."""
    train = table.train_counts
    test = table.test_counts
    scratch = np.zeros(len(table.strings), np.int64)
    for feature, tokens in enumerate(token_sets):
        if not train.totals[feature]:
            yield None
            continue
        train_hits = _gather_fire_counts(train, feature, tokens, scratch)
        test_hits = _gather_fire_counts(test, feature, tokens, scratch)
        denominators = train.totals[feature] + train.occurrences[tokens].cumsum()
        spellings = [table.spellings[token] for token in tokens.tolist()]
        clauses: list[Clause] = [{"fires": True, "when": {LAST_TOKEN: item}} for item in spellings]
        body = [*format_set_literal("fire = ", spellings), "return int(input_tokens[-1] in fire)"]
        program = make_program(
            feature,
            _score_set(train, feature, tokens, train_hits),
            _score_set(test, feature, tokens, test_hits),
            clauses,
            f1_after_each_pick=(2 * train_hits.cumsum() / denominators).tolist(),
            body_lines=body,
        )
        yield program | {"tokens": tokens.tolist()}
