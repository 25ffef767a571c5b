"""Scores a long text in steps, and keeps only the history that the model needs."""

from collections.abc import Iterable, Iterator

import numpy as np

from harness import Array, Text, Unit

from .._reading.streaming import Chunk, Continuation
from .backends import Backend

VIEW_HISTORY_LENGTH = 1_000_000  # views receive at least this many earlier tokens of a file


def _join_texts(history: Text, text: Text, continues_document: bool) -> Text:
    """Return `history` and then `text`, as one segment. By words, both have whole sentences."""
    prefix = history.tokens
    if continues_document and not history.vocabulary.get_unit().has_sentences:
        prefix = prefix[:-1]
    tokens = np.concatenate([prefix, text.tokens[1:]])
    new_starts = text.document_starts[int(continues_document) :] + len(prefix) - 1
    return history.replace_tokens(tokens, np.union1d(history.document_starts, new_starts))


def _mark_continuation(chunk: Chunk, text: str) -> str:
    return Continuation(text) if chunk.continues_document else text


def _move_cuts(chunks: Iterable[Chunk], unit: Unit) -> Iterator[Chunk]:
    """Move the cuts inside a document to where the unit's tokens do not change."""
    pending: Chunk | None = None
    for chunk in chunks:
        if pending and chunk.continues_document and isinstance(chunk.documents[0], str):
            [lines] = pending.documents
            cut = unit.find_last_cut(lines)
            if cut:
                yield pending._replace(documents=[_mark_continuation(pending, str(lines[:cut]))])
            rest = str(lines[cut:]) + chunk.documents[0]
            chunk = chunk._replace(continues_document=bool(cut) or pending.continues_document)
            chunk = chunk._replace(documents=[_mark_continuation(chunk, rest)])
        elif pending:
            yield pending
        pending = chunk
    if pending:
        yield pending


def score_chunks(backend: Backend, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Text, Array]]:
    """Yield each chunk, its text, and the targets' log-probabilities given the chunks before it."""
    vocabulary = backend.vocabulary
    history = backend.counts.text.take_prefix(0)
    for chunk in _move_cuts(chunks, vocabulary.get_unit()):
        new_text = vocabulary.encode(chunk.documents)
        text = _join_texts(history, new_text, chunk.continues_document)
        first_index = len(text.tokens) - len(new_text.tokens) + 1
        yield chunk, new_text, backend.compute_log_probs(text, first_index)
        token_count = len(text.tokens) - 2  # less two BOUNDARYs
        obsolete_count = backend.count_obsolete_tokens(token_count, VIEW_HISTORY_LENGTH)
        history = text.take_suffix(1 + obsolete_count) if obsolete_count else text
