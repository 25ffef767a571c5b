"""Reads an ARPA file as a vocabulary of words and an automaton. See docs/formats.md."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness import MAX_DEPTH, Array, HarnessError, Vocabulary, log, map_in_threads, mark_ranges

from .._inference.automaton import BackoffAutomaton
from .._reading.documents import open_decompressed
from .._reading.words import build_slots, find_values
from .builder import AutomatonBuilder
from .lines import ParsedLines, parse_lines

BLOCK_BYTES = 2**18
BLOCKS_PER_GROUP = 8
MAX_HEADER_LINES = 1_000
MAX_LINE_BYTES = 2**16
MISSING_LOG_PROB = -100.0  # of a special word that the file lacks, as in KenLM
COUNT_LINE = re.compile(rb"ngram\s+(\d+)\s*=\s*(\d+)")
SEPARATORS_TO_NEWLINES = bytes.maketrans(b" \t\r", b"\n\n\n")
ESCAPED_WORD = re.compile(r"^\\(?=\\*<(?:unk|UNK|/?s)>$)", re.MULTILINE)
OTHER_SPACE = re.compile(r"[^\S\n]")  # here, such as a no-break space, it is part of a word
SPECIAL_WORDS = ("</s>", "<unk>", "<s>", "<UNK>")


class ArpaContent(NamedTuple):
    vocabulary: Vocabulary
    automaton: BackoffAutomaton


class _ArpaParser:
    """Reads `stream` once.

    Attributes:
        missing_contexts: by length, arrays of those that n-grams have and the file does not list.
    """

    def __init__(
        self, stream: BufferedReader[Any], path: Path, missing_contexts: dict[int, list[Array]]
    ) -> None:
        self._stream = stream
        self._path = path
        self._line_number = 0  # of the last line that was read
        self._pending = b""  # whole lines that were read from `stream` too early
        self.missing_contexts = missing_contexts

    def _make_error(self, message: str, line_number: int = 0) -> HarnessError:
        return HarnessError(f"{self._path}:{line_number or self._line_number}: {message}")

    def _read_line(self) -> bytes:
        """Return the next line that is not blank, stripped, or nothing at the end of the file."""
        while True:
            line, newline, self._pending = self._pending.partition(b"\n")
            line = line + newline or self._stream.readline(MAX_LINE_BYTES)
            self._line_number += bool(line)
            if line.strip() or not line:
                return line.strip().removeprefix("\ufeff".encode())

    def _read_counts(self) -> list[int]:
        while (line := self._read_line()) != b"\\data\\":  # some tools write comments before it
            if line.startswith((b"iARPA", b"qARPA")):  # its numbers have other meanings
                raise self._make_error("convert this IRSTLM file with `compile-lm --text=yes`")
            if self._line_number > MAX_HEADER_LINES or not self._stream.peek(1):
                raise HarnessError(
                    f"{self._path} is not a saved model or an ARPA file, or is truncated"
                )
        counts: list[int] = []
        while match := COUNT_LINE.fullmatch(line := self._read_line()):
            if int(match[1]) != len(counts) + 1 or len(counts) > MAX_DEPTH:
                raise self._make_error(f"the orders must be 1, 2, ..., up to {MAX_DEPTH + 1}")
            counts.append(int(match[2]))
        if not counts or line != b"\\1-grams:":
            raise self._make_error(
                f"expected `ngram N=COUNT` lines and \\1-grams:, not {line[:80]!r}"
            )
        return counts

    def _read_blocks(self, heading: bytes) -> Iterator[bytes]:
        """Yield whole lines, up to the one that starts with `heading`."""
        while block := self._pending or self._stream.read(BLOCK_BYTES) + self._stream.readline():
            block += b"" if block.endswith(b"\n") else b"\n"
            end = 0 if block.startswith(heading) else block.find(b"\n" + heading) + 1 or len(block)
            self._pending = block[end:]
            yield block[:end]
            if self._pending:
                return

    def _parse_section[T](
        self, order: int, counts: list[int], convert: Callable[[bytes, ParsedLines], T]
    ) -> Iterator[tuple[T, Array, Array]]:
        """Yield `convert` of each block, with the logarithms and the line number of its n-grams."""

        def parse_block(block: bytes) -> tuple[T, ParsedLines]:
            lines = parse_lines(np.frombuffer(block, np.uint8), order)
            return convert(block, lines), lines._replace(keys=np.empty(0))

        heading = f"\\{order + 1}-grams:" if order < len(counts) else "\\end\\"
        ngram_count = 0
        all_blocks = self._read_blocks(heading.encode())
        for blocks in itertools.batched(all_blocks, BLOCKS_PER_GROUP, strict=False):
            for result, lines in map_in_threads(parse_block, blocks):
                line_numbers = self._line_number + 1 + lines.line_indices
                self._line_number += lines.line_count + (not lines.is_valid)
                ngram_count += len(line_numbers)
                if not lines.is_valid:
                    fields = f"a log-probability, {order} word(s) and an optional backoff weight"
                    raise self._make_error(f"expected {fields}, or {heading}")
                if ngram_count <= counts[order - 1]:
                    yield result, lines.logs, line_numbers
        if self._read_line() != heading.encode():
            raise self._make_error(f"expected {heading}: the file is truncated or out of order")
        if ngram_count != counts[order - 1]:
            message = f"the header counts {counts[order - 1]:,} {order}-grams, not {ngram_count:,}"
            raise self._make_error(f"{message} as before this line")

    def _read_unigrams(self, counts: list[int]) -> tuple[list[str], Array, Array]:
        """Return the symbols by id, a table from their keys to their ids, and their logarithms."""

        def convert(block: bytes, lines: ParsedLines) -> tuple[bytes, Array]:
            is_word = mark_ranges(lines.last_words, len(block))
            return np.frombuffer(block, np.uint8)[is_word].tobytes(), lines.keys[:, 0].copy()

        results, *arrays = zip(*self._parse_section(1, counts, convert), strict=True)
        logs, line_numbers = map(np.concatenate, arrays)
        word_blocks, key_blocks = zip(*results, strict=True)
        keys = np.concatenate(key_blocks)
        word_bytes = b"".join(word_blocks).translate(SEPARATORS_TO_NEWLINES)
        text = word_bytes.decode(errors="surrogateescape")
        words = text.split("\n")[:-1]
        indices = np.arange(len(words))
        index_slots = build_slots(keys, indices, len(keys), 0)
        duplicates = indices[find_values(index_slots, keys) != indices]
        if len(duplicates):
            index = duplicates[0]
            raise self._make_error(f"{words[index]!r} is listed twice", line_numbers[index])

        end, unknown, start, capitalized = (
            words.index(word) if word in words else len(words) for word in SPECIAL_WORDS
        )
        is_plain = ~np.isin(indices, [end, unknown, start, capitalized])
        unknown = unknown if unknown < len(words) else capitalized
        indices = np.append(indices[is_plain], [end, unknown, start])
        ids = np.full(len(words) + 1, len(indices) - 2)  # <UNK> beside <unk> is the same word
        ids[indices] = np.arange(len(indices))
        slots = build_slots(keys, ids[:-1], len(keys), len(indices))
        logs = np.vstack([logs, [MISSING_LOG_PROB, 0]])[indices]
        symbols = _convert_words(list(itertools.compress(words, is_plain.tolist())), self._path)
        return [*symbols, "\n"], slots, logs

    def _read_order(
        self, order: int, counts: list[int], slots: Array, builder: AutomatonBuilder
    ) -> bool:
        """Add the n-grams of `order`, unless some lack their context. Return whether it did."""
        word_count = len(builder.automaton.root) + 1

        def convert(_block: bytes, lines: ParsedLines) -> tuple[Array, Array]:
            words = find_values(slots, lines.keys.ravel()).reshape(-1, order)
            is_listed = words.max(initial=0) < word_count
            return words, builder.find_contexts(words[:, :-1] if is_listed else words[:0])

        added = np.vstack([np.empty((0, order), np.int32), *self.missing_contexts[order]])
        added = np.unique(added, axis=0)
        count = counts[order - 1] + len(added)
        contexts, tokens, all_line_numbers = np.zeros((3, count), np.int32)
        log_probs = np.full(count, np.nan, np.float32)
        log_backoffs = np.zeros(count * (order < len(counts)), np.float32)
        contexts[: len(added)] = builder.find_contexts(added[:, :-1])
        tokens[: len(added)] = added[:, -1]
        self.missing_contexts[order - 1].append(added[contexts[: len(added)] < 0, :-1])
        part = slice(0, len(added))
        for (words, rows), logs, line_numbers in self._parse_section(order, counts, convert):
            if len(rows) < len(words):
                line_number = line_numbers[words.argmax() // order]
                raise self._make_error("a word is not among the 1-grams", line_number)
            if rows.min(initial=0) < 0:
                self.missing_contexts[order - 1].append(words[rows < 0, :-1])
            part = slice(part.stop, part.stop + len(rows))
            contexts[part] = rows
            tokens[part] = words[:, -1]
            all_line_numbers[part] = line_numbers
            log_probs[part] = logs[:, 0]
            log_backoffs[part] = logs[: len(log_backoffs), 1]
        if contexts.min(initial=0) < 0:
            return False
        stored_indices = builder.add_order(contexts, tokens, log_probs, log_backoffs)
        if (index := builder.find_duplicate()) is not None:
            line_number = all_line_numbers[stored_indices[index]]
            raise self._make_error(f"this {order}-gram is listed twice", line_number)
        return True

    def read_content(self) -> ArpaContent | None:
        """Return None if `missing_contexts` has grown, which needs another pass."""
        counts = self._read_counts()
        symbols, slots, logs = self._read_unigrams(counts)
        added_count = sum(len(item) for arrays in self.missing_contexts.values() for item in arrays)
        builder = AutomatonBuilder(len(logs) + sum(counts[1:]) + added_count, *logs.T)
        for order in range(2, len(counts) + 1):
            if not self._read_order(order, counts, slots, builder):
                return None
        del slots
        vocabulary = Vocabulary("word", symbols, True, {"reads_markers": True})
        return ArpaContent(vocabulary, builder.finish_automaton())


def _convert_words(words: list[str], path: Path) -> list[str]:
    """Return distinct words as the word unit reads them."""
    text = "\n".join(words)
    if not text.replace("\n", "").isprintable():
        text = OTHER_SPACE.sub(lambda match: f"<U+{ord(match[0]):04X}>", text)
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        log.warning("%s has words that are not UTF-8, which no text will match", path)
    text = ESCAPED_WORD.sub("", text) if "\\<" in text else text
    normalized_text = unicodedata.normalize("NFC", text)
    if normalized_text != text and len(set(normalized_text.split("\n"))) == len(words):
        text = normalized_text
    return text.split("\n")[: len(words)]


def read_arpa(path: Path) -> ArpaContent:
    """A context that is not listed is added, with the probability that backing off gives it."""
    missing_contexts: dict[int, list[Array]] = defaultdict(list)
    while True:
        with open_decompressed(path) as stream:
            if content := _ArpaParser(stream, path, missing_contexts).read_content():
                return content
