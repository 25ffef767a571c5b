"""Decides which documents and passages are copies, or nearly so. docs/corpora.md has the rules."""

import zlib

import numpy as np

from harness import MIN_WHOLE_DOCUMENTS, Array, Text

from .matches import SOURCE, START, STOP, MatchIndex, list_document_edges

MIN_COPIED_SHARE = 0.85  # of a document
MAX_PIECE_LENGTH = 32  # so that a piece has one source, in at most two folds
MAX_NATURAL_REPEAT = 16_000  # tokens
MAX_NATURAL_SHARE = 0.025  # of train: half of a fold
MIN_CYCLE_REPEATS = 8
REPETITION_SAMPLE_LENGTH = 10_000
MIN_COMPRESSED_SHARE = 0.1

# In multiples of `MatchSizes.min_length`.
MAX_EDIT_LENGTH = 3
MIN_PASSAGE_LENGTH = 10
MAX_SHORT_DOCUMENT = 4  # sampling can miss a copy of so little text


def _find_documents(text: Text, positions: Array) -> Array:
    return np.searchsorted(text.document_starts, positions, "right") - 1


def _bridge_edits(text: Text, matches: Array, min_length: int) -> Array:
    """Extend each match up to the next one, if that continues the same source after an edit."""
    starts, stops, sources = matches.T
    is_continued = (
        (starts[1:] - stops[:-1] <= MAX_EDIT_LENGTH * min_length)
        & (np.abs(np.diff(starts - sources)) <= min_length // 2)
        & (np.diff(_find_documents(text, starts)) == 0)
    )
    bridged = matches.copy()
    bridged[:-1, STOP] = np.where(is_continued, starts[1:], stops[:-1])
    return bridged


def find_copied_documents(text: Text, matches: Array, min_length: int) -> Array:
    """Return bool [document_count]: which documents of `text` are almost wholly in `matches`."""
    starts, stops, _ = _bridge_edits(text, matches, min_length).T
    lengths = np.diff(list_document_edges(text))
    copied_lengths = np.bincount(_find_documents(text, starts), stops - starts, len(lengths))
    return copied_lengths >= MIN_COPIED_SHARE * np.maximum(lengths, 1)


def is_repetitive(text: Text) -> bool:
    """Return whether `text` is a pattern, such as "abab...", which need not be copied to match."""
    _, codes = np.unique_inverse(text.tokens[:REPETITION_SAMPLE_LENGTH])
    return len(zlib.compress(codes.astype(np.uint8))) < MIN_COMPRESSED_SHARE * len(codes)


def _match_short_documents(text: Text, max_length: int) -> Array:
    """Return [n, 3]: a match for each document of up to `max_length` that equals an earlier one."""
    edges = list_document_edges(text)
    ranges = np.column_stack([edges[:-1], edges[1:]])
    first_starts: dict[bytes, int] = {}
    matches = []
    for start, stop in ranges[np.diff(edges) <= max_length].tolist():
        source = first_starts.setdefault(text.tokens[start:stop].tobytes(), start)
        if source < start < stop:
            matches.append((start, stop, source))
    return np.array(matches, np.int64).reshape(-1, 3)


def _select_copies(text: Text, matches: Array, min_length: int, min_passage_length: int) -> Array:
    """Return [n, 4]: the matches that are part of a copy, each with the range that it stands for.

    The columns are the range's start and stop, the match's start, and its source.
    """
    documents = _find_documents(text, matches[:, START])
    edges = list_document_edges(text)
    is_from_other = matches[:, SOURCE] < edges[documents]
    in_copied_document = find_copied_documents(text, matches[is_from_other], min_length)[documents]

    starts, stops, sources = _bridge_edits(text, matches, min_length).T
    is_continuation = np.append(False, stops[:-1] > matches[:-1, STOP])
    passages = np.cumsum(~is_continuation)
    is_long = np.bincount(passages, stops - starts)[passages] >= min_passage_length
    is_local = ~is_from_other & (starts - sources < MIN_PASSAGE_LENGTH * min_length)

    is_first = np.diff(documents, prepend=-1) > 0  # a copied document's matches cover all of it
    next_starts = np.minimum(np.append(starts[1:], edges[-1]), edges[documents + 1])
    range_starts = np.where(in_copied_document & is_first, edges[documents], starts)
    range_stops = np.where(in_copied_document, next_starts, stops)
    copies = np.column_stack([range_starts, range_stops, starts, sources])
    return copies[in_copied_document | (is_long & ~is_local)]


def _cut_into_pieces(copies: Array) -> Array:
    """Return `Corpus.copies`, from the result of `_select_copies`."""
    starts, stops, match_starts, sources = copies.T
    piece_counts = -((starts - stops) // MAX_PIECE_LENGTH)
    indices = np.repeat(np.arange(len(copies)), piece_counts)
    ranks = np.arange(len(indices)) - (np.cumsum(piece_counts) - piece_counts)[indices]
    piece_starts = starts[indices] + MAX_PIECE_LENGTH * ranks
    piece_stops = np.minimum(piece_starts + MAX_PIECE_LENGTH, stops[indices])

    origins = (piece_starts + piece_stops) // 2
    pending = np.arange(len(origins))
    while len(pending):  # the source of a copy can be a copy too
        offsets = np.maximum(origins[pending] - match_starts[indices], 0)
        source_positions = sources[indices] + offsets % (match_starts - sources)[indices]
        origins[pending] = np.minimum(source_positions, starts[indices] - 1)
        indices = np.searchsorted(stops, origins[pending], "right")
        is_in_copy = starts[indices] <= origins[pending]
        pending = pending[is_in_copy]
        indices = indices[is_in_copy]
    source_starts = np.maximum(origins - (piece_stops - piece_starts) // 2, 0)
    return np.column_stack([piece_starts, piece_stops, source_starts])


def find_train_copies(index: MatchIndex, heldout_range_count: int) -> Array:
    """Return `Corpus.copies` for `index.text`, given that other field of its corpus."""
    text = index.text
    min_length = index.sizes.min_length
    min_passage_length = MIN_PASSAGE_LENGTH * min_length
    matches = index.find_matches(text)
    if heldout_range_count and len(text.document_starts) < MIN_WHOLE_DOCUMENTS:
        # The held-out text is cut from the same documents, and has their cycles and short repeats.
        natural_length = min(MAX_NATURAL_REPEAT, int(MAX_NATURAL_SHARE * len(text.tokens)))
        min_passage_length = max(min_passage_length, natural_length)
        starts, stops, sources = matches.T
        matches = matches[stops - starts < MIN_CYCLE_REPEATS * (starts - sources)]

    short_matches = _match_short_documents(text, MAX_SHORT_DOCUMENT * min_length)
    is_replaced = np.isin(
        _find_documents(text, matches[:, START]), _find_documents(text, short_matches[:, START])
    )
    matches = np.vstack([matches[~is_replaced], short_matches])
    if not len(matches):
        return matches
    matches = matches[np.argsort(matches[:, START])]
    return _cut_into_pieces(_select_copies(text, matches, min_length, min_passage_length))
