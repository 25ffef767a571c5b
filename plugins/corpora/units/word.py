"""Whitespace-separated words. Each line is a sentence, whose end is the symbol "\\n"."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from harness import Array, CharacterUnit, CodedDocuments, Config, Document, HarnessError, plugin

from ..._reading.words import UNKNOWN_WORD
from ._word_codes import encode_words, find_word_offsets

# Each starts with a literal, which the regular expression engine finds quickly.
START_MARKER = re.compile(r"\n([^\S\n]*)<s>(?!\S)")
END_MARKER = re.compile(r"</s>(?<!\S</s>)(?=[^\S\n]*$)", re.MULTILINE)


def _terminate_last_line(document: str) -> tuple[str, str]:
    """Return `document`, and a newline if it ends with an unterminated sentence."""
    last_line = document[document.rfind("\n") + 1 :]
    return document, "\n" if last_line and not last_line.isspace() else ""


def _read_word_list(path: Path, encoding: str) -> list[str]:
    [text] = CharacterUnit().parse_file(path.read_bytes(), str(path), encoding)
    words = []
    for line_number, line in enumerate(str(text).split("\n"), 1):
        if len(line.split()) > 1:
            raise HarnessError(f"{path}:{line_number}: expected one word per line: {line[:80]!r}")
        words += line.split()
    if not words:
        raise HarnessError(f"{path} is empty: corpus.word_list needs one word per line")
    return [word for word in dict.fromkeys(words) if word not in ("<s>", "</s>")]


@plugin("unit")
class WordUnit(CharacterUnit):
    """Each word is a token, and so is each sentence end.

    Options, which a model file of version 1 does not have:
        reads_markers: whether `<s>` and `</s>` around a line are its markers, not words.
        keep_blank_lines: whether a blank line is a sentence without words.
        words: the content of `corpus.word_list`.
    """

    optional_keys = frozenset({"word_list", "min_count"})
    has_sentences = True
    is_character_level = False
    separator = " "

    @classmethod
    def from_config(cls, corpus_config: Config) -> Self:
        keeps_blank_lines = corpus_config.get("keep_blank_lines", False)
        options = {"reads_markers": True, "keep_blank_lines": keeps_blank_lines}
        if "word_list" in corpus_config:
            if "min_count" in corpus_config:
                raise HarnessError("give either corpus.word_list or corpus.min_count, not both")
            path = Path(corpus_config["word_list"])
            options["words"] = _read_word_list(path, corpus_config["encoding"])
        return cls(options)

    def convert_record(self, text: str) -> Document:
        text = str(super().convert_record(text))
        if "<" in text and self.options.get("reads_markers"):  # spaces keep the offsets
            if "<s>" in text:
                text = START_MARKER.sub(r"\n\1   ", "\n" + text)[1:]
            text = END_MARKER.sub("    ", text)
        return text

    def select_symbols(
        self, coded_parts: Sequence[CodedDocuments], corpus_config: Config
    ) -> tuple[list[Any], bool]:
        symbols, is_open = super().select_symbols(coded_parts, corpus_config)
        symbols = self.options.get("words", symbols)
        if UNKNOWN_WORD in symbols:
            symbols = [word for word in symbols if word != UNKNOWN_WORD]
            is_open = True
        return (symbols if "\n" in symbols else [*symbols, "\n"]), is_open

    def find_token_offsets(self, document: Any) -> Array:
        return find_word_offsets(document)

    def hash_document(self, document: Any) -> str:
        return super().hash_document(" ".join(document.split()))

    def encode_documents(self, documents: Sequence[Any]) -> CodedDocuments:
        pieces = [piece for document in documents for piece in _terminate_last_line(document)]
        piece_offsets = np.cumsum([0, *map(len, pieces)])
        keeps_blank_lines = self.options.get("keep_blank_lines", False)
        return encode_words("".join(pieces), piece_offsets[:-1:2], keeps_blank_lines)

    def is_one_token(self, text: str) -> bool:
        return text == "\n" or text.split() == [text]

    def name_symbol(self, symbol: Any) -> str:
        return symbol

    def decode_symbols(self, symbols: list[Any]) -> str:
        return re.sub(" ?\n ?", "\n", super().decode_symbols(symbols))
