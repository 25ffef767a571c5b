"""What records and a tokenizer cost, compared with the same text in a plain file."""

import json
import sys
from pathlib import Path

from harness import split_range

from .timing import HARNESS, Command, Row, make_set_options, measure_commands

COPY_COUNT = 5
RECORD_LENGTH = 1_900
TOKENIZER = "openai-community/gpt2"
TOKENIZER_BATCH_SIZE = 4_000

TOKENIZE_RECORDS = f"""
import itertools, json, tokenizers
tokenizer = tokenizers.Tokenizer.from_pretrained({TOKENIZER!r})
texts = [json.loads(line)["text"] for line in open("corpus.jsonl")]
for batch in itertools.batched(texts, {TOKENIZER_BATCH_SIZE}):
    [encoding.ids for encoding in tokenizer.encode_batch_fast(batch)]
"""


def _write_corpora(data: bytes) -> None:
    """Write COPY_COUNT copies of `data`, each with its letters rotated, as text and as records."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    source = data.decode("ascii", "ignore")
    tables = [str.maketrans(letters, letters[i:] + letters[:i]) for i in range(COPY_COUNT)]
    text = "".join(map(source.translate, tables))
    Path("corpus.txt").write_text(text)
    with Path("corpus.jsonl").open("w") as file:
        for index, part in enumerate(split_range(len(text), RECORD_LENGTH)):
            print(json.dumps({"id": index, "text": text[part]}), file=file)
    Path("run.toml").write_text('[corpus]\npath = "corpus.jsonl"\n[split]\ntail = 0.005')


def _make_read_command(*overrides: str) -> Command:
    load_config = f"[(_, config)] = harness.load_cells('run.toml', {overrides})"
    read = "harness.read_corpus(config['corpus'], config['split'])"
    return [sys.executable, "-c", f"import harness; {load_config}; {read}"]


def compare_readers(data: bytes, repeats: int) -> list[Row]:
    _write_corpora(data)
    commands: dict[str, Command] = {
        "run, plain text": [
            *HARNESS,
            "run",
            "run.toml",
            *make_set_options("corpus.path=corpus.txt"),
        ],
        "run, JSON Lines": [*HARNESS, "run", "run.toml"],
        "read plain text": _make_read_command("corpus.path=corpus.txt"),
        "read JSON Lines": _make_read_command(),
        "read JSON Lines with GPT-2's tokenizer": _make_read_command(
            f"corpus.tokenizer={TOKENIZER}"
        ),
        "the tokenizer alone": [sys.executable, "-c", TOKENIZE_RECORDS],
    }
    costs = measure_commands(*commands.values(), repeats=repeats)
    return [
        {"job": name, "seconds": cost.seconds, "MB": cost.megabytes}
        for name, cost in zip(commands, costs, strict=True)
    ]
