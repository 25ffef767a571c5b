"""Exports a backoff chain, or a constant mixture of them, as an ARPA file."""

import itertools
import operator
import re
from collections.abc import Buffer, Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import (
    Array,
    BackoffChain,
    HarnessError,
    IndexedCorpus,
    Setting,
    Vocabulary,
    map_in_threads,
    report_progress,
    split_range,
)

from ._inference.automaton import BackoffAutomaton
from ._inference.links import NgramRows
from ._inference.ngram_lists import (
    NGRAMS_PER_BLOCK,
    NO_VALUES,
    NgramBlock,
    attach_backoffs,
    list_ngrams,
    make_unigram_block,
    quantize_logs,
    split_into_blocks,
)
from ._storage.arpa_lines import WordBytes, format_lines
from ._storage.compression import find_compressor
from .model import LanguageModel
lazy from ._arpa.builder import list_ngram_words
lazy from ._inference.pruning import prune_ngrams
lazy from ._interpolation.merging import merge_members

BLOCKS_PER_WRITE = 12
REQUIRED_WORDS = ("</s>", "<unk>")  # readers reject a file without them
RESERVED_WORD = re.compile(r"\\*<(unk|UNK|/?s)>")

type Order = list[tuple[NgramBlock, Array]]  # each block, with the text that has its contexts


def list_arpa_words(vocabulary: Vocabulary) -> list[str]:
    """Return the spelling of every id, up to the sentence start. docs/formats.md has the rules."""
    unit = vocabulary.get_unit()
    words = [
        "\\" + name if name[-1] == ">" and RESERVED_WORD.fullmatch(name) else name
        for name in map(unit.name_symbol, vocabulary.symbols)
    ]
    if unit.has_sentences:
        words[vocabulary.symbols.index(unit.newline_symbol)] = "</s>"
    return words + [vocabulary.spell(token) for token in range(len(words), vocabulary.size + 1)]


def _list_chain_orders(
    counts: IndexedCorpus, chain: BackoffChain, word_count: int, max_ngrams: int | None
) -> tuple[list[int], Iterable[Order]]:
    """Return the number of n-grams of each order, and the orders."""
    if max_ngrams is None:
        root, longer_orders = list_ngrams(counts, chain)
    else:
        table = prune_ngrams(counts, chain, max_ngrams - word_count)
        root = table.root
        longer_orders = split_into_blocks(table)
    orders = [[make_unigram_block(root, word_count)], *longer_orders]
    ngram_counts = [sum(len(block.log_probs) for block in blocks) for blocks in orders]
    symbols = counts.trie.symbols
    return ngram_counts, (
        [(block, symbols) for block in blocks] for blocks in attach_backoffs(counts, orders)
    )


def _list_automaton_orders(automaton: BackoffAutomaton, word_count: int) -> Iterator[Order]:
    """`automaton` is from `AutomatonBuilder`."""
    log_backoffs = quantize_logs(automaton.backoff[1:])  # by entry, below the highest order
    unigrams = make_unigram_block(automaton.root, word_count)
    values = log_backoffs[: len(automaton.root) + 1]
    values = np.pad(values, (0, word_count - len(values))) if len(values) else values
    yield [(unigrams._replace(rows=unigrams.rows._replace(values=values)), NO_VALUES)]
    for entries, words in list_ngram_words(automaton):
        blocks = []
        for part in split_range(len(words), NGRAMS_PER_BLOCK):
            offsets = np.arange(part.stop - part.start + 1, dtype=np.int32)
            positions = offsets[1:] * words.shape[1] - 1
            rows = NgramRows(
                positions, offsets, words[part, -1].copy(), log_backoffs[entries][part]
            )
            log_probs = quantize_logs(automaton.probabilities[entries][part], max_value=1)
            blocks.append((NgramBlock(rows, log_probs, NO_VALUES), words[part].ravel()))
        yield blocks


def _list_orders(
    language_model: LanguageModel, model: str | None, word_count: int, max_ngrams: int | None
) -> tuple[list[int], Iterable[Order]]:
    selected: Any = language_model.get_model(model)
    if not (hasattr(selected, "automaton") or hasattr(selected, "members")):
        chain = language_model.require_chain(model, "ARPA")
        return _list_chain_orders(language_model.counts, chain, word_count, max_ngrams)
    if max_ngrams is not None:
        raise HarnessError("--max-ngrams needs one model's counts, not an ARPA file or a mixture")
    automaton = merge_members(selected) if hasattr(selected, "members") else selected.automaton
    ngram_counts = np.diff(automaton.offsets[automaton.depth_offsets[1:]]).tolist()
    return [word_count, *ngram_counts], _list_automaton_orders(automaton, word_count)


def _plan_chunks(
    ngram_counts: list[int], orders: Iterable[Order], words: WordBytes
) -> Iterator[Callable[[], Buffer]]:
    """Yield a function that returns each consecutive chunk of the file."""
    has_only_unigrams = len(ngram_counts) == 1  # KenLM rejects a file without a second order
    if has_only_unigrams:
        ngram_counts.append(0)
    lines = [f"ngram {order}={count}\n" for order, count in enumerate(ngram_counts, 1)]
    header = "\\data\\\n" + "".join(lines)
    yield header.encode
    written_count = 0
    for depth, blocks in enumerate(orders):
        yield f"\n\\{depth + 1}-grams:\n".encode
        for block, symbols in blocks:
            report_progress("writing n-grams", written_count, sum(ngram_counts))
            yield partial(format_lines, block, symbols, depth, words)
            written_count += len(block.log_probs)
    if has_only_unigrams:
        yield "\n\\2-grams:\n".encode
    yield "\n\\end\\\n".encode


def export_arpa(
    language_model: LanguageModel,
    out: str | Path,
    model: str | None = None,
    force: bool = False,
    max_ngrams: int | None = None,
) -> None:
    """Write an ARPA file, compressed if `out` ends in .gz, .bz2, .xz or .zst.

    `max_ngrams` prunes the model to that many n-grams, of which every word is one.
    """
    path = Path(out)
    guard = language_model.make_output_guard("ARPA export", force)
    guard.require_replaceable(path)
    word_list = list_arpa_words(language_model.vocabulary)
    word_list += [word for word in REQUIRED_WORDS if word not in word_list]
    if max_ngrams is not None and Setting(int).check("max_ngrams", max_ngrams) < len(word_list):
        raise HarnessError(
            f"--max-ngrams {max_ngrams:,} is less than the {len(word_list):,} unigrams, which are "
            "all kept: raise it, or fit with corpus.min_count"
        )
    words = WordBytes.encode_words(word_list)
    ngram_counts, orders = _list_orders(language_model, model, len(word_list), max_ngrams)
    planned_chunks = _plan_chunks(ngram_counts, orders, words)
    compress = find_compressor(path)

    def encode_chunk(make_chunk: Callable[[], Buffer]) -> Buffer:
        return compress(make_chunk()) if compress else make_chunk()

    pending_chunks: list[Buffer] = []
    with guard.open(path) as file:
        for group in itertools.batched(planned_chunks, BLOCKS_PER_WRITE, strict=False):
            # One thread writes the previous group while the others format this one.
            tasks: list[Callable[[], Any]] = [partial(file.writelines, pending_chunks)]
            tasks += [partial(encode_chunk, make_chunk) for make_chunk in group]
            _, *pending_chunks = map_in_threads(operator.call, tasks)
        file.writelines(pending_chunks)
