"""A program's hits, misses and false alarms, in their text."""

from typing import Any, NamedTuple

import numpy as np

from harness import Array, HarnessError

from .._tokenizers.text import REPLACEMENT_CHARACTER
from .clauses import Clause
from .evaluation import ClauseEvaluator, FeatureOutcome
from .position_codes import PositionCodes
from .program import Program
from .source_parser import parse_clauses
from .table import ActivationTable

TOKENS_BEFORE = 10
TOKENS_AFTER = 3
MAX_CHARACTER_TOKENS = 4  # the bytes of a character in UTF-8


class Example(NamedTuple):
    before: str
    token: str
    after: str
    split: str
    value: float  # the activation, which is 0 for a false alarm


def get_clauses(program: Program) -> list[Clause]:
    """Return the stored clauses, or parse the source if the program has none."""
    return program["clauses"] if "clauses" in program else parse_clauses(program["source"])


def open_run_table(record: dict[str, Any]) -> ActivationTable:
    """Read a run's activations again. Before `median_lines`, a separator did not start a text."""
    return ActivationTable(record["config"], splits_texts="median_lines" in record)


def _select_ranks(total: int, count: int) -> Array:
    """Return `count` of `total` ranks: a third from the top, and quantiles of the rest."""
    top_count = min(total, (count + 1) // 3 or count)
    part_count = min(count, total) - top_count
    offsets = (2 * np.arange(part_count) + 1) * (total - top_count) // max(1, 2 * part_count)
    return np.append(np.arange(top_count), top_count + offsets)


class ExampleFinder:
    """`table` is the run's own, unless it has no train rows."""

    def __init__(self, table: ActivationTable) -> None:
        self.table = table
        self._evaluator = ClauseEvaluator(PositionCodes(table))

    def _decode_character(self, ids: list[int]) -> tuple[str, int]:
        """Return the text of `ids[0]`, or if that is part of a character, of all its tokens."""
        string = self.table.strings[ids[0]]
        if REPLACEMENT_CHARACTER in string and self.table.decoder:
            for length in range(2, min(len(ids), MAX_CHARACTER_TOKENS) + 1):
                text = self.table.decoder.decode_ids(ids[:length])
                if REPLACEMENT_CHARACTER not in text:
                    return text, length
        return string, 1

    def _make_example(self, position: int, value: float) -> Example:
        table = self.table
        offset = int(table.text_offsets[position])
        start = position - min(TOKENS_BEFORE + MAX_CHARACTER_TOKENS, offset)
        later_offsets = table.text_offsets[position + 1 :][: TOKENS_AFTER + MAX_CHARACTER_TOKENS]
        stop = position + 1 + int(np.append(later_offsets, 0).argmin())
        ids = table.tokens[start:stop].tolist()
        before = token = after = ""
        index = start
        while index < min(stop, position + TOKENS_AFTER + 1):
            text, length = self._decode_character(ids[index - start :])
            if index > position:
                after += text
            elif index + length > position:
                token = text
            elif index + length > position - TOKENS_BEFORE:
                before += text
            index += length
        split = "train" if position < table.train_length else "test"
        return Example(before, token, after, split if table.train_row_count else "other", value)

    def _require_stored_scores(self, program: Program, outcome: FeatureOutcome) -> None:
        table = self.table
        for split, part in outcome.split_outcome(table).items():
            for field, value in part.compute_score().compute_fields(f"{split}_").items():
                if not np.isclose(value, program[field], rtol=1e-9):
                    raise HarnessError(
                        f"the activations or the vocabulary changed after this run: feature "
                        f"{program['feature']} had {field} = {program[field]:g}, and now has "
                        f"{value:g}. Restore {table.input_paths[0]}, or run "
                        "`harness programs` again"
                    )

    def find_examples(
        self, program: Program, clauses: list[Clause], count: int
    ) -> dict[str, list[Example]]:
        """Return up to `count` examples of each outcome, by descending strength."""
        outcome = self._evaluator.evaluate_program(program["feature"], clauses)
        if self.table.train_row_count:
            self._require_stored_scores(program, outcome)

        def make_examples(positions: Array, values: Array, is_selected: Array) -> list[Example]:
            indices = np.flatnonzero(is_selected)[::-1]
            indices = indices[np.argsort(-np.abs(values[indices]), stable=True)]
            indices = indices[_select_ranks(len(indices), count)]
            pairs = zip(positions[indices].tolist(), values[indices].tolist(), strict=True)
            return [self._make_example(position, value) for position, value in pairs]

        predicted = (outcome.predictions.positions, outcome.values_at_predictions)
        is_missed = ~outcome.mark_recalled()
        return {
            "hits": make_examples(*predicted, outcome.is_hit),
            "misses": make_examples(outcome.firing_positions, outcome.firing_values, is_missed),
            "false alarms": make_examples(*predicted, ~outcome.is_hit),
        }
