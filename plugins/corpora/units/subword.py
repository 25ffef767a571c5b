"""The tokens of a Hugging Face tokenizer, with that tokenizer's own ids."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from harness import (
    Array,
    CharacterUnit,
    CodedDocuments,
    Config,
    Document,
    HarnessError,
    Text,
    plugin,
)

from ..._reading.streaming import Continuation, batch_records
from ..._tokenizers.files import add_unknown_token, build_tokenizer, find_unknown_id, load_tokenizer
from ..._tokenizers.text import BYTE_TOKEN, REPLACEMENT_CHARACTER, TokenDecoder

# A long document is tokenised in chunks, which bounds the memory and uses all threads.
CHUNK_LENGTH = 50_000
BATCH_LENGTH = 8_000_000
CUT_CANDIDATE = re.compile(r"(?<=\S)\s")
MAX_CUT_ATTEMPTS = 20
ANCHOR = "a"  # precedes a `Continuation`, since a tokenizer may add a space at the start
CUT_CHECK_LENGTH = 100  # on each side


@plugin("unit")
class SubwordUnit(CharacterUnit):
    """A document is a string, or an array of the tokenizer's ids.

    Options:
        tokenizer: the content of the tokenizer's file, made deterministic.
        spells_in_context: whether a token is spelled as it is after another. The features of a
            model file before version 3 read it as it is alone.
    """

    optional_keys = frozenset({"tokenizer"})
    newline_symbol = None
    is_character_level = False
    needs_utf8 = True

    @classmethod
    def from_config(cls, corpus_config: Config) -> Self:
        if "tokenizer" not in corpus_config:
            raise HarnessError('corpus.unit = "subword" needs corpus.tokenizer')
        definition, tokenizer = load_tokenizer(corpus_config["tokenizer"], "corpus.tokenizer")
        definition, tokenizer = add_unknown_token(definition, tokenizer)
        unit = cls({"tokenizer": definition, "spells_in_context": True})
        unit._tokenizer = tokenizer
        return unit

    @cached_property
    def _tokenizer(self) -> Any:
        return build_tokenizer(self.options["tokenizer"])

    @cached_property
    def _symbols(self) -> list[int]:
        return list(range(max(self._tokenizer.get_vocab().values()) + 1))

    @cached_property
    def unknown_symbol(self) -> int | None:
        return find_unknown_id(self.options["tokenizer"], self._tokenizer)

    @cached_property
    def _spellings(self) -> list[str]:
        return TokenDecoder(self._tokenizer).list_strings()

    @cached_property
    def _symbol_by_spelling(self) -> dict[str, int]:
        return dict(zip(reversed(self._spellings), reversed(self._symbols), strict=True))

    def select_symbols(
        self, coded_parts: Sequence[CodedDocuments], corpus_config: Config
    ) -> tuple[list[Any], bool]:
        return self._symbols, False

    def _encode_texts(self, texts: list[str]) -> list[Array]:
        encode_batch = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
        inputs = [ANCHOR + text if isinstance(text, Continuation) else text for text in texts]
        try:
            encodings = encode_batch(inputs, add_special_tokens=False)
        except Exception as error:  # for example, a word that the tokenizer cannot represent
            raise HarnessError(f"the tokenizer cannot encode the text: {error}") from error
        id_arrays = [np.fromiter(encoding.ids, np.int32, len(encoding)) for encoding in encodings]
        return [
            ids[self._anchor_length :] if isinstance(text, Continuation) else ids
            for text, ids in zip(texts, id_arrays, strict=True)
        ]

    @cached_property
    def _anchor_length(self) -> int:
        return len(self._encode_texts([ANCHOR])[0])

    def _is_safe_cut(self, text: str, index: int) -> bool:
        """Return whether the tokens around `index` stay the same if `text` is divided there."""
        left = text[index - CUT_CHECK_LENGTH : index]
        right = text[index : index + CUT_CHECK_LENGTH]
        whole_ids, *part_ids = self._encode_texts([left + right, left, Continuation(right)])
        return np.array_equal(whole_ids, np.concatenate(part_ids))

    def _find_cut(self, text: str, start: int) -> int:
        """Return the first safe cut among a few candidates from `start`, or 0."""
        matches = CUT_CANDIDATE.finditer(text, start, len(text) - CUT_CHECK_LENGTH)
        candidates = (match.start() for match in itertools.islice(matches, MAX_CUT_ATTEMPTS))
        return next((index for index in candidates if self._is_safe_cut(text, index)), 0)

    def find_last_cut(self, lines: Any) -> int:
        return self._find_cut(lines, max(CUT_CHECK_LENGTH, len(lines) - CHUNK_LENGTH))

    def _split_text(self, text: str) -> Iterator[str]:
        chunk_type = type(text)
        start = 0
        for search_start in range(CHUNK_LENGTH, len(text), CHUNK_LENGTH):
            if search_start > start and (cut := self._find_cut(text, search_start)):
                yield chunk_type(text[start:cut])
                chunk_type = Continuation
                start = cut
        yield chunk_type(text[start:])

    def _encode_chunks(self, chunks: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Array]]:
        """Tokenise (document index, text) pairs, about BATCH_LENGTH characters at a time."""
        for indices, texts in batch_records(chunks, max_length=BATCH_LENGTH):
            yield from zip(indices, self._encode_texts(texts), strict=True)

    def encode_documents(self, documents: Sequence[Any]) -> CodedDocuments:
        symbols = self._symbols
        id_chunks: list[list[Array]] = [[] for _ in documents]
        for index, document in enumerate(documents):
            if not isinstance(document, str):
                if document.max(initial=0) >= len(symbols):
                    raise HarnessError(f"this tokenizer's ids are from 0 to {len(symbols) - 1:,}")
                id_chunks[index].append(document)
        text_chunks = (
            (index, chunk)
            for index, document in enumerate(documents)
            if isinstance(document, str)
            for chunk in self._split_text(document)
        )
        for index, ids in self._encode_chunks(text_chunks):
            id_chunks[index].append(ids)
        parts = [np.concatenate(chunks) for chunks in id_chunks]
        is_used = np.zeros(len(symbols), bool)
        for ids in parts:
            is_used[ids] = True
        used_ids = np.flatnonzero(is_used)
        return CodedDocuments(used_ids.tolist(), used_ids, parts)

    def spell_symbol(self, symbol: Any) -> str:
        if self.options.get("spells_in_context"):
            return self._spellings[symbol]
        return self.decode_symbols([symbol])

    def find_symbol(self, spelling: str) -> int:
        if spelling not in self._symbol_by_spelling:
            raise HarnessError(f"token={spelling!r:.40} is not one subword token")
        return self._symbol_by_spelling[spelling]

    def decode_excerpt(self, symbols: list[Any]) -> str:
        return TokenDecoder(self._tokenizer).decode_ids(symbols)

    def count_bytes(self, symbols: list[Any]) -> Sequence[float]:
        """A part of a character has no spelling, so its name tells its length."""
        byte_counts = []
        for symbol in symbols:
            name = self._tokenizer.id_to_token(symbol) or ""
            if BYTE_TOKEN.fullmatch(name):
                byte_counts.append(1)
            elif REPLACEMENT_CHARACTER in self._spellings[symbol]:
                byte_counts.append(len(name))
            else:
                byte_counts.append(len(self._spellings[symbol].encode()))
        return byte_counts

    def count_document_bytes(self, documents: Sequence[Any], text: Text) -> Sequence[float]:
        """A tokenizer may add or drop a space at the start of a text."""
        id_lists = [
            ids[1:].tolist() for ids in np.split(text.tokens[:-1], text.document_starts[1:])
        ]
        decoded_texts = self._tokenizer.decode_batch(id_lists, skip_special_tokens=False)
        return [
            len(document.encode()) if decoded.lstrip(" ") == document.lstrip(" ") else math.nan
            for document, decoded in zip(documents, decoded_texts, strict=True)
        ]

    def name_symbol(self, symbol: Any) -> str:
        return super().name_symbol(self._tokenizer.id_to_token(symbol) or f"<id:{symbol}>")

    def decode_symbols(self, symbols: list[Any]) -> str:
        return self._tokenizer.decode(symbols, skip_special_tokens=False)

    def extend_text(self, text: str, symbols: list[Any]) -> str:
        """A decoder's spacing depends on the context, so `text` is decoded too."""
        [ids] = self._encode_texts([str(self.convert_record(text))])
        return self.decode_symbols([*ids.tolist(), *symbols])

    def convert_ids(self, ids: Array) -> Document:
        return ids.astype(np.int32)

    def is_one_token(self, text: str) -> bool:
        return False  # its ids depend on its neighbours
