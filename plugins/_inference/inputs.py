"""Converts what callers pass to a model, such as strings, lists or tensors, into documents."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any
from unicodedata import is_normalized

import numpy as np

from harness import (
    BOUNDARY,
    MAX_TOKEN_ID,
    Array,
    Document,
    HarnessError,
    Text,
    Vocabulary,
    get_code_points,
)

from .._reading.words import UNKNOWN_WORD, encode_lines, get_word_table


def _remove_padding(ids: Any, mask: Any) -> Any:
    """`ids` and `mask` are lists of one text or of several. `mask` may be None."""
    if mask is None or not len(ids):
        return ids
    if isinstance(ids[0], Number):
        return list(itertools.compress(ids, mask))
    return list(map(_remove_padding, map(_unwrap, ids), map(_unwrap, mask), strict=True))


def _unwrap(value: Any) -> Any:
    """Return the unpadded ids in a tokenizer's result, and a tensor or strings as a list."""
    if isinstance(value, Mapping) and "input_ids" in value:  # transformers.BatchEncoding
        return _remove_padding(_unwrap(value["input_ids"]), _unwrap(value.get("attention_mask")))
    if hasattr(value, "ids"):  # tokenizers.Encoding
        return _remove_padding(value.ids, getattr(value, "attention_mask", None))
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        return value
    return value.tolist() if hasattr(value, "tolist") else value


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _validate_ids(values: Any) -> Array:
    try:
        ids = np.asarray(values)
    except ValueError as error:
        raise HarnessError(f"token ids must be a flat sequence of integers: {error}") from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise HarnessError(f"token ids must be 1-D integers, not {ids.dtype} of shape {ids.shape}")
    if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) <= MAX_TOKEN_ID:
        raise HarnessError(f"token ids must be from 0 to {MAX_TOKEN_ID:,}")
    return ids


def convert_document(value: Any, vocabulary: Vocabulary) -> Document:
    """Convert one text: a string, bytes, a sequence of tokens or ids, or a batch of one."""
    unit = vocabulary.get_unit()
    value = _unwrap(value)
    if isinstance(value, str):
        return unit.convert_string(value)
    if isinstance(value, bytes | bytearray) and unit.line_type is bytes:
        return np.frombuffer(value, np.uint8)
    if not _is_sequence(value):
        type_name = type(value).__name__
        raise HarnessError(f"a {vocabulary.unit} model cannot read a value of type {type_name}")
    if len(value) == 1 and _is_sequence(_unwrap(value[0])):
        return convert_document(value[0], vocabulary)
    if not all(isinstance(item, str) for item in value):
        return unit.convert_ids(_validate_ids(value))
    for token in value:
        if not unit.is_one_token(token):
            raise HarnessError(
                f"a list of strings is read as the tokens of one text, and {token[:40]!r} is not "
                f"one {vocabulary.unit} token: pass a string or ids, or `encode` several texts"
            )
    return unit.convert_string(unit.separator.join(value))


def convert_documents(value: Any, vocabulary: Vocabulary) -> list[Document]:
    """Convert one text, or a sequence of texts. Here, a list of strings is several texts."""
    value = _unwrap(value)
    if not _is_sequence(value) or (len(value) and isinstance(_unwrap(value[0]), Number)):
        return [convert_document(value, vocabulary)]
    return [convert_document(item, vocabulary) for item in value]


def encode_independent_texts(documents: list[Document], vocabulary: Vocabulary) -> Text:
    """Encode `documents` as one text, in which each is an independent segment."""
    text = vocabulary.encode(documents)
    return replace(text, segment_starts=text.document_starts)


def encode_word_lines(lines: str, vocabulary: Vocabulary) -> Text:
    """Encode each line as an independent sentence, which for a blank line has no words.

    lines: converted text that is empty, or ends with a newline.
    """
    tokens = encode_lines(get_word_table(vocabulary), get_code_points(lines))
    starts = np.flatnonzero(tokens[:-1] == BOUNDARY)
    # Without an unknown token, `unknown_id` is also the id of each line's sentence start.
    if not vocabulary.is_open and np.count_nonzero(tokens == vocabulary.unknown_id) > len(starts):
        vocabulary.encode([lines])  # raises the error that names an unknown word
    return Text(tokens, vocabulary, starts, starts)


def _encode_single_lines(texts: Any, vocabulary: Vocabulary) -> Text | None:
    """Encode `texts` in one piece, if it is a list of strings that have one line each.

    The lines are counted by encoding them, which saves a pass if they do.
    """
    if not isinstance(texts, list | tuple) or set(map(type, texts)) != {str}:
        return None
    if texts[0].endswith("\n"):
        texts = [text.removesuffix("\n") for text in texts]
    lines = str(vocabulary.get_unit().convert_record("\n".join([*texts, ""])))
    text = encode_word_lines(lines, vocabulary)
    return text if len(text.segment_starts) == len(texts) else None


def _delete_tokens(text: Text, indices: Array) -> Text:
    """Remove one token from each segment of `text`, whose documents are its segments."""
    starts = text.segment_starts - np.arange(len(indices))
    return Text(np.delete(text.tokens, indices), text.vocabulary, starts, starts)


def _encode_sentence_groups(texts: Any, vocabulary: Vocabulary) -> Text:
    """Encode words, with one segment for each text, and at least one sentence in each."""
    if text := _encode_single_lines(texts, vocabulary):
        return text
    keeps_blank_lines = vocabulary.unit_options.get("keep_blank_lines")
    groups = []
    for document in convert_documents(texts, vocabulary):
        *group, last_line = str(document).split("\n")
        group = [line for line in group if keeps_blank_lines or line.strip()]
        groups.append([*group, last_line] if last_line.strip() or not group else group)
    text = encode_word_lines("".join(f"{line}\n" for item in groups for line in item), vocabulary)
    starts = text.segment_starts[np.cumsum([0, *map(len, groups)])[:-1]]
    return Text(text.tokens, vocabulary, starts, starts)


def encode_complete_texts(
    texts: Any, vocabulary: Vocabulary, bos: bool = True, eos: bool = True
) -> Text:
    """Return one segment for each of `texts`. By words, a blank text is an empty sentence.

    bos, eos: whether each text keeps its first sentence start and its last sentence end.
    """
    if isinstance(texts, str | bytes):
        raise HarnessError("texts must be a list of texts: for one text, call score_text")
    if isinstance(texts, Iterator):
        texts = list(texts)
    if not vocabulary.get_unit().has_sentences:
        documents = convert_documents(texts, vocabulary)
        text = encode_independent_texts(documents, vocabulary)
        return replace(text, segment_starts=text.segment_starts[: len(documents)])
    text = _encode_sentence_groups(texts, vocabulary)
    if not eos:
        segment_stops = np.append(text.segment_starts, len(text.tokens) - 1)[1:]
        text = _delete_tokens(text, segment_stops - 1)
    return text if bos else _delete_tokens(text, text.segment_starts + 1)


class TokenConverter:
    """Converts between ids and the tokens of the state methods, with little overhead per call.

    A token is a symbol of the vocabulary (a character, a word, or an integer for the other units),
    UNKNOWN_WORD, or a string that is exactly one token.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._unknown_id = vocabulary.unknown_id
        unit = vocabulary.get_unit()
        self._has_sentences = unit.has_sentences
        self.sentence_end_id = -1
        if unit.has_sentences:
            self.sentence_end_id = vocabulary.symbols.index(unit.newline_symbol)

    def get_token(self, token_id: int) -> Any:
        symbols = self._vocabulary.symbols
        return symbols[token_id] if token_id < len(symbols) else UNKNOWN_WORD

    def find_id(self, token: Any) -> int:
        vocabulary = self._vocabulary
        if type(token) in (str, int) and token in vocabulary.ids:
            return vocabulary.ids[token]
        if type(token) is str:
            if self._has_sentences and token == "</s>":
                return self.sentence_end_id
            is_plain_word = (
                self._has_sentences and token.split() == [token] and is_normalized("NFC", token)
            )
            if vocabulary.is_open and (is_plain_word or token == UNKNOWN_WORD):
                return self._unknown_id
            if (symbol := vocabulary.get_unit().find_symbol(token)) is not None:
                return vocabulary.ids[symbol]
        token = _unwrap(token)
        is_integer = np.ndim(token) == 0 and np.asarray(token).dtype.kind in "iu"
        document = convert_document([int(token)] if is_integer else token, vocabulary)
        text = vocabulary.encode([document])
        token_ids = text.tokens[text.is_target(text.tokens)].tolist()
        if len(token_ids) != 1 + self._has_sentences:  # a word is followed by a sentence end
            raise HarnessError(f"token={token!r:.40} is not one {vocabulary.unit} token")
        return token_ids[0]
