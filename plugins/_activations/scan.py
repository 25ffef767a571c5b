"""Runs every token of the vocabulary through a model and an SAE, after a few train prefixes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from harness import Array, Config, HarnessError, log, report_progress, split_range

from .._extras import import_extra
from .clauses import shape
from .recorder import SaeRecorder
from .recording import FiringChunk
from .table import ActivationTable

PREFIXES_PER_TOKEN = 4
MIN_PREFIX_LENGTH = 8
MAX_PREFIX_LENGTH = 32
MAX_PREFIX_ROWS = 400
TOKENS_PER_BATCH_ROW = 16  # of --batch
MAX_RELATIVE_ERROR = 0.02  # allows for the rounding of bfloat16


class VocabularyScan(NamedTuple):
    """The content of a shard, whose `tokens` have a row for each of a token's prefixes.

    Attributes:
        prefix_row_count: the prefixes are from this many first rows of the activations.
    """

    tokens: Array
    chunks: list[FiringChunk]
    prefix_row_count: int


def _read_whole_rows(recorder: SaeRecorder, prefix: Array, tokens: Array) -> Any:
    """Return [len(tokens), 1, d_in]: the SAE's input at each of `tokens` after `prefix`."""
    rows = np.column_stack([np.tile(prefix, (len(tokens), 1)), tokens])
    return recorder.read_hook(rows)[:, -1:]


def _read_with_cache(recorder: SaeRecorder, prefix: Array, tokens: Array) -> Any:
    """Like `_read_whole_rows`, but the prefix's keys and values are computed once."""
    cache = import_extra("transformers", "extract").DynamicCache()

    def pass_cache(_module: Any, arguments: Any, options: Any) -> tuple[Any, Any]:
        return arguments, options | {"past_key_values": cache, "use_cache": True}

    with recorder.network.register_forward_pre_hook(pass_cache, with_kwargs=True):
        recorder.read_hook(prefix[None])
        cache.batch_repeat_interleave(len(tokens))
        return recorder.read_hook(tokens[:, None])


def _supports_cache(recorder: SaeRecorder, table: ActivationTable) -> bool:
    """Return whether the two ways agree, which they do not for a model that ignores the cache."""
    prefix = np.append(recorder.prefix_ids, table.tokens[:2]).astype(int)
    tokens = table.tokens[-2:]
    expected = _read_whole_rows(recorder, prefix, tokens)
    with suppress(HarnessError, TypeError, AttributeError):
        error = _read_with_cache(recorder, prefix, tokens) - expected
        return bool(error.norm() <= MAX_RELATIVE_ERROR * expected.norm())
    return False


def _list_batches(table: ActivationTable, batch_size: int) -> Iterator[tuple[Array, list[Array]]]:
    """Yield tokens of one shape, and prefixes that a rare token of that shape follows."""
    generator = np.random.default_rng(0)
    shapes = np.array([shape(string) for string in table.strings])
    counts = np.bincount(table.tokens)[table.tokens]
    base_weights = (table.text_offsets.clip(max=MIN_PREFIX_LENGTH) + 1e-3) / counts**2.0
    for token_shape in np.unique(shapes):
        ids = np.flatnonzero(shapes == token_shape)
        has_shape = np.isin(table.tokens, ids)
        weights = base_weights * (has_shape | ~has_shape.any())
        for part in split_range(len(ids), batch_size):
            stops = generator.choice(len(weights), PREFIXES_PER_TOKEN, p=weights / weights.sum())
            lengths = generator.integers(MIN_PREFIX_LENGTH, MAX_PREFIX_LENGTH, len(stops))
            starts = stops - np.minimum(lengths, table.text_offsets[stops])
            bounds = zip(starts, np.maximum(stops, starts + 1), strict=True)
            yield ids[part], [table.tokens[start:stop] for start, stop in bounds]


def scan_tokens(recorder: SaeRecorder, config: Config, batch_rows: int) -> VocabularyScan:
    """`config` is that of `harness programs`. The prefixes are from the first half of its train."""
    row_count = min(MAX_PREFIX_ROWS, (ActivationTable(config).train_row_count + 1) // 2)
    table = ActivationTable(
        config | {"activations": config["activations"] | {"rows": row_count}, "split": {}}
    )
    read_inputs = _read_with_cache
    if not _supports_cache(recorder, table):
        log.warning("%s reads each prefix again for each token, which is slow", recorder.model_name)
        read_inputs = _read_whole_rows
    batches = list(_list_batches(table, TOKENS_PER_BATCH_ROW * batch_rows))
    chunks = []
    position = 0
    for index in range(PREFIXES_PER_TOKEN):
        for tokens, prefixes in batches:
            report_progress("scanning tokens", position, PREFIXES_PER_TOKEN * len(table.strings))
            prefix = np.append(recorder.prefix_ids, prefixes[index]).astype(int)
            inputs = read_inputs(recorder, prefix, tokens)
            for chunk in recorder.encode_inputs(inputs, tokens[:, None]):
                chunks.append(chunk._replace(positions=chunk.positions + position))
            position += len(tokens)
    all_tokens = np.concatenate([tokens for tokens, _ in batches]).astype(np.int32)
    return VocabularyScan(np.tile(all_tokens, (PREFIXES_PER_TOKEN, 1)), chunks, row_count)
