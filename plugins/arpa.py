"""Exports a backoff chain as an ARPA file, which KenLM and most decoders read."""

import itertools
import operator
import re
from collections.abc import Buffer, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    BackoffChain,
    HarnessError,
    IndexedCorpus,
    Setting,
    Vocabulary,
    map_in_threads,
    report_progress,
)

from ._inference.ngram_lists import (
    NgramBlock,
    attach_backoffs,
    list_ngrams,
    make_unigram_block,
    split_into_blocks,
)
from ._storage.arpa_lines import WordBytes, format_lines
from ._storage.compression import find_compressor
from .model import LanguageModel
lazy from ._inference.pruning import prune_ngrams

BLOCKS_PER_WRITE = 12
REQUIRED_WORDS = ("</s>", "<unk>")  # readers reject a file without them
RESERVED_WORD = re.compile(r"\\*<(unk|UNK|/?s)>")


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


def _list_orders(
    counts: IndexedCorpus, chain: BackoffChain, word_count: int, max_ngrams: int | None
) -> list[list[NgramBlock]]:
    if max_ngrams is None:
        root, longer_orders = list_ngrams(counts, chain)
    else:
        table = prune_ngrams(counts, chain, max_ngrams - word_count)
        root = table.root
        longer_orders = split_into_blocks(table)
    return [[make_unigram_block(root, word_count)], *longer_orders]


def _plan_chunks(
    counts: IndexedCorpus, orders: list[list[NgramBlock]], words: WordBytes
) -> Iterator[Callable[[], Buffer]]:
    """Yield a function that returns each consecutive chunk of the file. `orders` is consumed."""
    ngram_counts = [sum(len(block.log_probs) for block in blocks) for blocks in orders]
    has_only_unigrams = len(orders) == 1  # KenLM rejects a file without a second order
    if has_only_unigrams:
        ngram_counts.append(0)
    lines = [f"ngram {order}={count}\n" for order, count in enumerate(ngram_counts, 1)]
    header = "\\data\\\n" + "".join(lines)
    yield header.encode
    written_count = 0
    for depth, blocks in enumerate(attach_backoffs(counts, orders)):
        yield f"\n\\{depth + 1}-grams:\n".encode
        for block in blocks:
            report_progress("writing n-grams", written_count, sum(ngram_counts))
            yield partial(format_lines, block, counts.trie.symbols, depth, words)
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
    chain = language_model.require_chain(model, "ARPA")
    word_list = list_arpa_words(language_model.vocabulary)
    word_list += [word for word in REQUIRED_WORDS if word not in word_list]
    if max_ngrams is not None and Setting(int).check("max_ngrams", max_ngrams) < len(word_list):
        raise HarnessError(
            f"--max-ngrams {max_ngrams:,} is less than the {len(word_list):,} unigrams, which are "
            "all kept: raise it, or fit with corpus.min_count"
        )
    words = WordBytes.encode_words(word_list)
    orders = _list_orders(language_model.counts, chain, len(word_list), max_ngrams)
    planned_chunks = _plan_chunks(language_model.counts, orders, words)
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
