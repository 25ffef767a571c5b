"""Formats one feature's program with its examples, or the features that fire on a token."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from harness import ConfigSource, HarnessError, format_table

from ._activations.examples import Example, ExampleFinder, get_clauses, open_run_table
from ._activations.other_text import open_other_table, resolve_other_config
from ._activations.program import Program
from ._activations.source import format_short_form
from ._activations.table import ActivationTable
from ._storage.program_store import load_programs
from ._storage.run_store import StoredRun, read_run

METRICS = ("precision", "recall", "f1", "firings", "correlation")


def _find_program(run: StoredRun, programs: list[Program], feature: int) -> Program:
    for program in programs:
        if program["feature"] == feature:
            return program
    feature_count = run.record["features"]
    if 0 <= feature < feature_count:
        raise HarnessError(f"feature {feature} is dead: it never fires in train")
    raise HarnessError(f"feature {feature} is not in the range 0 to {feature_count - 1}")


def _format_example(example: Example) -> str:
    text = repr(f"{example.before}[[{example.token}]]{example.after}")[1:-1]
    return f"{example.split:5} {example.value:7.3g}  {text}"


def _format_examples(table: ActivationTable, program: Program, count: int) -> list[str]:
    try:
        clauses = get_clauses(program)
    except HarnessError as error:
        return [f"no examples, because {error}"]
    finder = ExampleFinder(table)
    sections = []
    for outcome, examples in finder.find_examples(program, clauses, count).items():
        heading = f"{outcome}:" if examples else f"{outcome}: none"
        sections.append("\n  ".join([heading, *map(_format_example, examples)]))
    return sections


def show_feature(
    run: str | Path, feature: int, count: int = 5, activations: ConfigSource | None = None
) -> str:
    """Return what `harness show` prints, with up to `count` examples of each outcome.

    They are from the run's own text, or from the config `activations`, as `apply` reads it.
    """
    stored_run = read_run(run, "programs")
    programs = load_programs(stored_run)
    program = _find_program(stored_run, programs, feature)
    if activations:
        config = resolve_other_config(stored_run.record, activations)
        table = open_other_table(stored_run.record, programs, config)
    else:
        table = open_run_table(stored_run.record)
    example_sections = _format_examples(table, program, count)
    title = program.get("label", f"feature {feature}")
    metrics = [metric for metric in METRICS if f"test_{metric}" in program]
    rows = [
        [split, *(program[f"{split}_{metric}"] for metric in metrics)]
        for split in ("train", "test")
    ]
    flag_lines = [f"warning: {flag} in test" for flag in program.get("flags", [])]
    scores = "\n".join([format_table([title, *metrics], rows), *flag_lines])
    return "\n\n".join([scores, format_short_form(program).rstrip(), *example_sections])


def list_token_features(run: str | Path, token: str) -> list[dict[str, Any]]:
    """Return the features that fire on the string `token` in any row, most frequent first."""
    stored_run = read_run(run, "programs")
    programs = {program["feature"]: program for program in load_programs(stored_run)}
    table = open_run_table(stored_run.record)
    pairs = zip(table.strings, table.spellings, strict=True)
    is_selected_id = np.array([token in pair for pair in pairs])
    if not is_selected_id.any():
        suggestions = "".join(
            f" Did you mean {item!r}?" for item in get_close_matches(token, table.strings, 1)
        )
        raise HarnessError(f"--token {token!r} is not one token of the vocabulary.{suggestions}")
    is_selected = is_selected_id[table.tokens]
    occurrence_count = int(is_selected.sum())
    rows = []
    for feature in range(len(table.firings.start)):
        positions, values = table.get_firings(feature)
        values = values[is_selected[positions]]
        if len(values):
            program = programs.get(feature, {})
            row = {
                "feature": feature,
                "firings": len(values),
                "occurrences": occurrence_count,
                "mean_value": float(values.mean()),
                "test_f1": program.get("test_f1"),
                "gist": program.get("gist", "(dead in train)"),
            }
            rows.append(row)
    return sorted(rows, key=lambda row: (-row["firings"], -row["mean_value"]))
