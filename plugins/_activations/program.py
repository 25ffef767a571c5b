"""The interface of program learners, and the record that they return for each feature."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from harness import Config, PluginKind

from .clauses import COUNTER_TESTS, TEST_BY_NAME, Clause, list_alternatives
from .source import abbreviate_clause, format_condition
from .table import ActivationTable

GIST_LENGTH = 4

type Program = dict[str, Any]  # one line of `programs.jsonl`


class Learner(Protocol):
    """Yields a program for each feature in order, or None if it never fires in train."""

    def __call__(self, table: ActivationTable, settings: Config, /) -> Iterable[Program | None]: ...


LEARNER = PluginKind[Learner]("learner", "plugins/learners", Learner)


class SplitScore(NamedTuple):
    hit_count: int
    prediction_count: int
    firing_count: int

    def compute_fields(self, prefix: str) -> dict[str, float]:
        f1_denominator = max(1, self.prediction_count + self.firing_count)
        return {
            f"{prefix}f1": 2 * self.hit_count / f1_denominator,
            f"{prefix}precision": self.hit_count / max(1, self.prediction_count),
            f"{prefix}recall": self.hit_count / max(1, self.firing_count),
            f"{prefix}firings": self.firing_count,
        }


def _summarize_clause(clause: Clause) -> str:
    conditions = abbreviate_clause(clause)[0]["when"].items()
    if any(TEST_BY_NAME[name].subject in COUNTER_TESTS for name, _ in conditions):
        return format_condition(clause)
    if "words" in clause and len(conditions) == 1:
        return "|".join(map(repr, clause["words"]))
    values = ["|".join(map(repr, list_alternatives(value))) for _, value in conditions]
    return f"({', '.join(values)})" if len(values) > 1 else values[0]


def make_program(
    feature: int,
    train: SplitScore,
    test: SplitScore,
    clauses: list[Clause],
    f1_after_each_pick: list[float],
    body_lines: Iterable[str],
) -> Program:
    """Assemble a program. `clauses` are strongest first, and `body_lines` is their source."""
    firing_clauses = (clause for clause in clauses if clause["fires"])
    body = "".join(f"    {line}\n" for line in body_lines)
    return {
        "feature": feature,
        **train.compute_fields("train_"),
        **test.compute_fields("test_"),
        "size": len(clauses),
        "f1_after_each_pick": f1_after_each_pick,
        "gist": ", ".join(map(_summarize_clause, itertools.islice(firing_clauses, GIST_LENGTH))),
        "clauses": clauses,
        "source": f"def predict(input_tokens: list[str]) -> int:\n{body}",
    }
