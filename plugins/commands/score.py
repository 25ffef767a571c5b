"""`harness score`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, cast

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

from ..model import LanguageModel
from ..score import GROUPINGS, RowBlock, TokenRows, stream_score_blocks
from ._options import add_model_options, add_reader_options, backend_option
from ._run_options import force_option

LINES_PER_WRITE = 100_000
JSON_SEPARATOR = ", "
MAX_TOKEN_COLUMN_WIDTH = 24  # a longer token shifts only its own line


def _format_token_lines(
    rows: TokenRows, line_format: str, spellings: dict[int, str]
) -> Iterator[str]:
    """`line_format` takes the index, the token's spelling and its log-probability."""
    tokens, log_probs = rows.scores
    for part in split_range(len(tokens), LINES_PER_WRITE):
        values: list[object] = [None] * 3 * (part.stop - part.start)
        values[0::3] = range(rows.first_index + part.start, rows.first_index + part.stop)
        values[1::3] = map(spellings.__getitem__, tokens[part].tolist())
        values[2::3] = log_probs[part].tolist()
        yield line_format * (part.stop - part.start) % tuple(values)


def _format_json_block(block: RowBlock, vocabulary: Vocabulary) -> Iterator[str]:
    """Yield the rows as JSON, with a separator before each."""
    if isinstance(block, TokenRows) and np.isfinite(block.scores.log_probs).all():
        spellings = block.spell_tokens(vocabulary, json.dumps)
        fields = json.dumps(block.common_fields)[1:-1].replace("%", "%%")
        line_format = f'{JSON_SEPARATOR}{{{fields}, "index": %d, "token": %s, "log_prob": %.15f}}'
        yield from _format_token_lines(block, line_format, spellings)
    elif rows := block.list_rows(vocabulary) if isinstance(block, TokenRows) else block:
        yield JSON_SEPARATOR + json.dumps(rows)[1:-1]


def _format_json(blocks: Iterable[RowBlock], vocabulary: Vocabulary) -> Iterator[str]:
    parts = (part for block in blocks for part in _format_json_block(block, vocabulary))
    yield "[" + next(parts, "").removeprefix(JSON_SEPARATOR)
    yield from parts
    yield "]\n"


def _format_table_block(block: RowBlock, vocabulary: Vocabulary) -> Iterator[str]:
    """Yield the header and then the rows, or nothing if there are no rows."""
    if isinstance(block, TokenRows) and len(block.scores.tokens):
        spellings = block.spell_tokens(vocabulary, repr)
        token_width = min(max(map(len, ["token", *spellings.values()])), MAX_TOKEN_COLUMN_WIDTH)
        index_width = max(len("index"), len(str(block.first_index + len(block.scores.tokens) - 1)))
        names = [*block.common_fields, "index".ljust(index_width), "token".ljust(token_width)]
        table = format_table([*names, "log_prob"], [[*block.common_fields.values(), "|", "", ""]])
        header, _, prefix = table.removesuffix("|").partition("\n")
        yield header + "\n"
        line_format = prefix.replace("%", "%%") + f"%-{index_width}d  %-{token_width}s  %.3f\n"
        yield from _format_token_lines(block, line_format, spellings)
    elif isinstance(block, list) and block:
        header, _, lines = format_table(
            list(block[0]), [[*row.values()] for row in block]
        ).partition("\n")
        yield header + "\n"
        yield lines + "\n"


def _format_table(blocks: Iterable[RowBlock], vocabulary: Vocabulary) -> Iterator[str]:
    """Columns are aligned within each block."""
    first_line = 0
    for block in blocks:
        for part in itertools.islice(_format_table_block(block, vocabulary), first_line, None):
            yield part
            first_line = 1  # later blocks omit their header
    if not first_line:
        yield "file\n"


@plugin("command")
@click.command("score")
@add_model_options
@click.argument("files", nargs=-1, required=True)
@click.option("--by", type=click.Choice(GROUPINGS), default="file")
@add_reader_options
@click.option("--skip", type=click.IntRange(0), default=0, help="Unscored tokens at each start.")
@click.option("--overlap", is_flag=True, help="Add how much of each text is in train.")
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
    blocks = stream_score_blocks(language_model, **options)
    if options["by"] == "file" or options["out"]:
        rows: Any = list(itertools.chain.from_iterable(cast(Any, blocks)))  # for one aligned table
        blocks = iter([rows])
    if writes_standard_output:
        return
    for text in (_format_json if as_json else _format_table)(blocks, vocabulary):
        print_result(text.encode(errors="backslashreplace"), ends_line=False)
