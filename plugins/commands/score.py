"""`harness score`."""

import itertools
import json
from collections.abc import Buffer, Iterable, Iterator
from typing import Any

import click
import numpy as np

from harness import (
    STANDARD_STREAM,
    HarnessError,
    Vocabulary,
    format_table,
    json_option,
    plugin,
    print_result,
    split_range,
)

from .._inference.totals import TokenScores
from ..model import LanguageModel
from ..score import GROUPINGS, Row, RowBlock, TokenRows, stream_score_blocks
from ._options import add_model_options, add_reader_options, backend_option
from ._run_options import force_option
from ._token_lines import LineLayout, format_token_lines

LINES_PER_WRITE = 100_000
JSON_DECIMALS = 15
TABLE_DECIMALS = 3
JSON_SEPARATOR = ", "
COLUMN_SEPARATOR = "  "
MAX_TOKEN_COLUMN_WIDTH = 24  # a longer token shifts only its own line


def _split_blocks(blocks: Iterable[RowBlock], vocabulary: Vocabulary) -> Iterator[RowBlock]:
    """Yield blocks that are not empty, and that are small enough to format at once."""
    for block in blocks:
        if not isinstance(block, TokenRows):
            yield from filter(None, [block])
            continue
        for part in split_range(len(block.scores.tokens), LINES_PER_WRITE):
            scores = TokenScores(*(values[part] for values in block.scores))
            rows = TokenRows(block.common_fields, block.first_index + part.start, scores)
            yield rows if np.isfinite(scores.log_probs).all() else rows.list_rows(vocabulary)


def _format_json_block(block: RowBlock, vocabulary: Vocabulary) -> Buffer:
    """Return each row as JSON, with a separator before it."""
    if not isinstance(block, TokenRows):
        return (JSON_SEPARATOR + json.dumps(block)[1:-1]).encode()

    def spell(token: int) -> str:
        return f', "token": {json.dumps(vocabulary.spell(token))}, "log_prob": '

    prefix = f'{JSON_SEPARATOR}{json.dumps(block.common_fields)[:-1]}, "index": '
    return format_token_lines(block, LineLayout(prefix, 0, JSON_DECIMALS, "}"), spell).data


def _format_json(blocks: Iterator[RowBlock], vocabulary: Vocabulary) -> Iterator[Buffer]:
    parts = (_format_json_block(block, vocabulary) for block in blocks)
    first_part = next(parts, b"")
    yield b"[" + memoryview(first_part)[len(JSON_SEPARATOR) :]
    yield from parts
    yield b"]\n"


def _encode_line(line: str) -> bytes:
    return (line + "\n").encode(errors="backslashreplace")


def _format_rows(rows: list[Row], has_header: bool) -> bytes:
    table_rows = (
        [repr(value) if key == "token" else value for key, value in row.items()] for row in rows
    )
    table = format_table(list(rows[0]), table_rows)
    return _encode_line(table if has_header else table.partition("\n")[2])


def _format_token_table(
    rows: TokenRows, has_header: bool, vocabulary: Vocabulary
) -> Iterator[Buffer]:
    tokens = rows.scores.tokens
    used_tokens = np.flatnonzero(np.bincount(tokens)).tolist()
    spellings = {token: repr(vocabulary.spell(token)) for token in used_tokens}
    widths = {name: max(len(name), len(value)) for name, value in rows.common_fields.items()}
    widths["index"] = max(len("index"), len(str(rows.first_index + len(tokens) - 1)))
    longest_spelling = max(map(len, ["token", *spellings.values()]))
    widths["token"] = min(longest_spelling, MAX_TOKEN_COLUMN_WIDTH)
    if has_header:
        names = [name.ljust(width) for name, width in widths.items()]
        yield _encode_line(COLUMN_SEPARATOR.join([*names, "log_prob"]))

    def spell(token: int) -> str:
        return COLUMN_SEPARATOR + spellings[token].ljust(widths["token"]) + COLUMN_SEPARATOR

    cells = [value.ljust(widths[name]) for name, value in rows.common_fields.items()]
    prefix = COLUMN_SEPARATOR.join([*cells, ""])
    layout = LineLayout(prefix, widths["index"], TABLE_DECIMALS, "\n")
    yield format_token_lines(rows, layout, spell).data


def _format_table(blocks: Iterator[RowBlock], vocabulary: Vocabulary) -> Iterator[Buffer]:
    """Columns are aligned within each block."""
    has_header = True
    for block in blocks:
        if isinstance(block, TokenRows):
            yield from _format_token_table(block, has_header, vocabulary)
        else:
            yield _format_rows(block, has_header)
        has_header = False
    if has_header:
        yield _encode_line("file")


@plugin("command")
@click.command("score")
@add_model_options
@click.argument("files", nargs=-1, required=True)
@click.option("--by", type=click.Choice(GROUPINGS), default="file")
@add_reader_options
@click.option("--skip", type=click.IntRange(0), default=0, help="Unscored tokens at each start.")
@click.option("--out", metavar="PATH", help="Write the records with their scores added.")
@click.option("--prefix", default="", help="Start the names of the added fields with this.")
@click.option("--scheduler", metavar="ADDRESS", help="Score the files on this cluster.")
@backend_option
@force_option
@json_option
def print_scores(language_model: LanguageModel, as_json: bool, **options: Any) -> None:
    """Score FILES with a saved model."""
    writes_standard_output = options["out"] == str(STANDARD_STREAM)
    if writes_standard_output and as_json:
        raise HarnessError("--out - and --json would both write to standard output")
    vocabulary = language_model.vocabulary
    blocks = _split_blocks(stream_score_blocks(language_model, **options), vocabulary)
    if options["by"] == "file" or options["out"]:
        rows: Any = list(itertools.chain.from_iterable(blocks))  # so that one table aligns them
        blocks = iter([rows])
    if writes_standard_output:
        return
    for data in (_format_json if as_json else _format_table)(blocks, vocabulary):
        print_result(data, ends_line=False)
