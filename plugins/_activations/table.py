"""Recorded activations, validated and split into train and test, as learners receive them."""

import copy
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness import (
    Array,
    Config,
    HarnessError,
    OnceCache,
    Registry,
    SparseCounts,
    make_registry,
    once_property,
    report_progress,
)

from .._reading.files import find_files
from .._runs.scheduler import connect_scheduler
from .._tokenizers.files import load_tokenizer
from .._tokenizers.text import TokenDecoder
from .firings import add_counts, get_row, group_by_feature, group_chunks
from .recording import EXTRACT_OUTPUT_KIND, READER, Recording
from .shard_tasks import ShardTask, count_shard, find_maxima, list_shard_firings, update_maxima

# How common tokenizers spell BOS and padding.
SPECIAL_TOKENS = frozenset(
    {
        "<|endoftext|>",
        "<|begin_of_text|>",
        "<|padding|>",
        "<|pad|>",
        "<bos>",
        "<s>",
        "<pad>",
        "[CLS]",
        "[PAD]",
    }
)
EMPTY = np.empty(0, np.int32)


def _open_recording(paths: list[Path], registry: Registry) -> Recording:
    for name in registry.find_plugins(READER):
        loaded = registry.load(READER, name)
        with loaded.wrap_plugin_errors():
            reader = loaded.value()
            if accepted_paths := [path for path in paths if reader.accepts_file(path)]:
                return reader.open_files(accepted_paths)
    raise HarnessError(f"{paths[0]} is neither an .npz shard nor part of a delphi cache")


def _read_vocabulary(path: Path) -> list[str]:
    try:
        strings = json.loads(path.read_bytes())
    except ValueError as error:
        raise HarnessError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(strings, list) or not all(isinstance(string, str) for string in strings):
        raise HarnessError(f"{path} must be a JSON list of strings: each token id's decoded text")
    return strings


def _validate_blocks(recording: Recording, vocab_size: int) -> None:
    for path, tokens in recording.blocks:
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu":
            raise HarnessError(f"{path}: tokens must be integers of shape [rows, context]")
        if tokens.size and (tokens.min() < 0 or int(tokens.max()) >= vocab_size):
            raise HarnessError(
                f"{path}: token ids are out of the vocabulary's range, 0 to {vocab_size - 1:,}"
            )


@dataclass
class SplitCounts:
    """The counts of train or of test.

    Attributes:
        fires: one row per feature, of firing counts by token.
        occurrences: [vocab_size].
    """

    fires: SparseCounts
    occurrences: Array

    def get_row(self, feature: int) -> tuple[Array, Array]:
        """Return the tokens on which `feature` fires, and how often."""
        return get_row(self.fires, feature)

    @cached_property
    def totals(self) -> Array:
        """[feature_count] The number of firings."""
        features = range(len(self.fires.start))
        return np.array([self.get_row(feature)[1].sum() for feature in features], np.int64)


class SkippedSpellings(NamedTuple):
    """The tokens that programs skip: BOS and padding, which start a new text, and the others."""

    separators: list[str]
    others: list[str]


def _count_train_rows(row_count: int, test_share: float | None) -> int:
    if test_share is None:
        return 0
    train_row_count = row_count - round(row_count * test_share)
    if not 0 < train_row_count < row_count:
        raise HarnessError(
            f"split.tail leaves {train_row_count} of {row_count} rows for train: "
            "train and test each need at least one"
        )
    return train_row_count


class ActivationTable:
    """All rows concatenated, without the skipped tokens. A position is an index into `tokens`.

    Without a `[split]` in `config`, all rows are test. A text starts at each row, and if
    `splits_texts`, after each separator. `train_maxima` replaces that property.

    Attributes:
        strings: the decoded text of each token id.
        tokens: [position_count].
        text_offsets: [position_count] how many tokens of its text precede each position.
        train_length: the positions below this are train, and the others are test.
        stated_feature_count: the width of the SAE, or 0 if it is not known.
        labels: a description of each feature, if the reader has them.
        input_paths: the files that were read.
    """

    def __init__(
        self,
        config: Config,
        scheduler: str | None = None,
        splits_texts: bool = True,
        train_maxima: Array | None = None,
    ) -> None:
        registry = make_registry(config)
        self._map_tasks: Callable[..., Iterable[Any]] = map
        if scheduler:
            self._map_tasks = connect_scheduler(scheduler, registry).map
        settings = config["activations"]
        if "path" not in settings:
            raise HarnessError(
                "activations.path is missing: name .npz shards or a delphi directory"
            )
        paths = find_files(settings["path"], "activations.path", EXTRACT_OUTPUT_KIND)
        recording = _open_recording(paths, registry)
        self.registry = registry
        self.cache = OnceCache()
        self._tokenizer_name = settings.get("tokenizer", recording.tokenizer)
        self.strings = self._read_strings(settings, recording)
        _validate_blocks(recording, len(self.strings))
        self.labels = recording.labels
        self.input_paths = [shard.path for shard in recording.shards]
        self.input_paths += [
            Path(settings[key]) for key in ("vocabulary", "scan") if key in settings
        ]
        self._scan_path = settings.get("scan")

        blocks = [block.tokens for block in recording.blocks]
        all_tokens = np.concatenate([block.ravel().astype(np.int32) for block in blocks])
        row_lengths = np.concatenate([np.full(len(block), block.shape[1]) for block in blocks])
        row_starts = np.append(0, row_lengths.cumsum())
        row_count = min(len(row_lengths), settings.get("rows", len(row_lengths)))
        self.train_row_count = _count_train_rows(row_count, config.get("split", {}).get("tail"))

        is_separator_id = self._mark_ids({*SPECIAL_TOKENS, *recording.excluded_ids})
        is_skipped_id = is_separator_id | self._mark_configured_ids(settings["exclude"])
        self.skipped_spellings = SkippedSpellings(
            list(itertools.compress(self.spellings, is_separator_id)),
            list(itertools.compress(self.spellings, is_skipped_id & ~is_separator_id)),
        )
        self._is_skipped_id = is_skipped_id
        is_kept = ~is_skipped_id[all_tokens]
        is_kept[row_starts[row_count] :] = False
        self.tokens = all_tokens[is_kept]
        kept_counts = np.append(np.int32(0), is_kept.cumsum(dtype=np.int32))  # before each token
        self.train_length = int(kept_counts[row_starts[self.train_row_count]])
        self.test_length = len(self.tokens) - self.train_length
        text_starts = np.zeros(len(self.tokens) + 1, np.int32)
        separator_indices = np.flatnonzero(is_separator_id[all_tokens] & splits_texts)
        start_positions = kept_counts[np.concatenate([row_starts, separator_indices])]
        text_starts[start_positions] = start_positions
        positions = np.arange(len(self.tokens), dtype=np.int32)
        self.text_offsets = positions - np.maximum.accumulate(text_starts[:-1])

        token_indices = np.where(is_kept, kept_counts[:-1], -1)
        indices_by_block = np.split(token_indices, np.cumsum([block.size for block in blocks]))
        self.stated_feature_count: int = settings.get("features", recording.feature_count)
        self._tasks = [
            ShardTask(
                shard,
                indices_by_block[shard.block_index],
                settings["threshold"],
                settings.get("signed", recording.is_signed),
                self.stated_feature_count,
            )
            for shard in recording.shards
        ]
        if train_maxima is not None:
            self.train_maxima = train_maxima
        if share := settings.get("relative_threshold"):
            min_strengths = np.append(share * self.train_maxima, 0)
            self._tasks = [task._replace(min_strengths=min_strengths) for task in self._tasks]

    @cached_property
    def decoder(self) -> TokenDecoder | None:
        if not self._tokenizer_name:
            return None
        _, tokenizer = load_tokenizer(self._tokenizer_name, "activations.tokenizer")
        return TokenDecoder(tokenizer)

    def _read_strings(self, settings: Config, recording: Recording) -> list[str]:
        if "vocabulary" in settings:
            return _read_vocabulary(Path(settings["vocabulary"]))
        if recording.vocabulary:
            return recording.vocabulary
        if self.decoder:
            return self.decoder.list_strings()
        raise HarnessError(
            "activations.vocabulary is missing: name a JSON list of tokens, "
            "or set activations.tokenizer"
        )

    def _mark_ids(self, tokens: set[Any]) -> Array:
        """Return bool [vocab_size]. `tokens` has strings, spellings or ids."""
        aliases_by_id = zip(itertools.count(), self.strings, self.spellings, strict=False)
        return np.array([not tokens.isdisjoint(aliases) for aliases in aliases_by_id], bool)

    def _mark_configured_ids(self, tokens: list[Any]) -> Array:
        if not tokens:
            return np.zeros(len(self.strings), bool)
        valid_tokens = {*self.strings, *self.spellings, *range(len(self.strings))}
        for token in tokens:
            if type(token) not in (str, int) or token not in valid_tokens:
                raise HarnessError(f"activations.exclude: {token!r} is not in the vocabulary")
        return self._mark_ids(set(tokens))

    @cached_property
    def spellings(self) -> list[str]:
        """How programs write each token: its string, with `#id` if several ids share that."""
        id_counts = Counter(self.strings)
        return [
            string if id_counts[string] == 1 else f"{string}#{token}"
            for token, string in enumerate(self.strings)
        ]

    def _run_tasks[T](
        self, function: Callable[[ShardTask], T], tasks: list[ShardTask]
    ) -> Iterator[T]:
        for number, result in enumerate(self._map_tasks(function, tasks), 1):
            report_progress("reading shards", number, len(tasks))
            yield result

    @cached_property
    def train_maxima(self) -> Array:
        """Each feature's largest absolute value in train, up to the last that fires there."""
        tasks = [task for task in self._tasks if task.has_tokens(0, self.train_length)]
        maxima = np.zeros(0, np.float32)
        for part in self._run_tasks(partial(find_maxima, self.train_length), tasks):
            maxima = update_maxima(maxima, np.arange(len(part)), part)
        return maxima

    @cached_property
    def _split_counts(self) -> list[SplitCounts]:
        vocab_size = len(self.strings)
        totals = [group_by_feature(EMPTY, EMPTY, self.stated_feature_count)] * 2
        count_task = partial(count_shard, self.tokens, self.train_length, vocab_size)
        for shard_counts in self._run_tasks(count_task, self._tasks):
            for split, counts in enumerate(shard_counts):
                if counts:
                    totals[split] = add_counts(counts, totals[split], vocab_size)
        tokens_by_split = np.split(self.tokens, [self.train_length])
        return [
            SplitCounts(fires, np.bincount(tokens, minlength=vocab_size))
            for fires, tokens in zip(totals, tokens_by_split, strict=True)
        ]

    @property
    def train_counts(self) -> SplitCounts:
        return self._split_counts[0]

    @property
    def test_counts(self) -> SplitCounts:
        return self._split_counts[1]

    def _group_firings(self, tasks: list[ShardTask]) -> SparseCounts:
        chunks = [item for items in self._run_tasks(list_shard_firings, tasks) for item in items]
        max_feature = max((int(chunk.features.max(initial=-1)) for chunk in chunks), default=-1)
        return group_chunks(chunks, self.stated_feature_count or max_feature + 1)

    @once_property
    def firings(self) -> SparseCounts:
        """One row per feature, with ascending positions as `tokens`, and values as `counts`."""
        return self._group_firings(self._tasks)

    @once_property
    def scan(self) -> tuple[SparseCounts, int]:
        """The scan's firings, with token ids in place of positions; and its number of prefixes."""
        if not self._scan_path:
            return self._group_firings([]), 0
        [path] = find_files(self._scan_path, "activations.scan")
        recording = self.registry.load(READER, "npz").value().open_files([path])
        _validate_blocks(recording, len(self.strings))
        if not recording.prefix_row_count:
            raise HarnessError(f"activations.scan: {path} is not from `extract --scan-vocabulary`")
        if recording.prefix_row_count > self.train_row_count:
            raise HarnessError(
                f"activations.scan: {path} has prefixes from the first "
                f"{recording.prefix_row_count:,} rows, and only {self.train_row_count:,} are train"
            )
        if self.stated_feature_count not in (0, recording.feature_count):
            raise HarnessError(
                f"activations.scan: {path} has {recording.feature_count:,} features, "
                f"and the activations have {self.stated_feature_count:,}"
            )
        tokens = recording.blocks[0].tokens
        token_ids = np.where(self._is_skipped_id[tokens], -1, tokens).ravel().astype(np.int32)
        task = self._tasks[0]._replace(shard=recording.shards[0], token_indices=token_ids)
        return self._group_firings([task]), len(tokens)

    def select_test_rows(self) -> ActivationTable:
        """Return a table of the test rows alone, which reads only the shards that have them."""
        test = copy.copy(self)
        test.cache = OnceCache()
        vars(test).pop("firings", None)
        test.tokens = self.tokens[self.train_length :]
        test.text_offsets = self.text_offsets[self.train_length :]
        test.train_length = 0
        test._tasks = [
            task._replace(token_indices=task.token_indices - self.train_length)
            for task in self._tasks
            if task.has_tokens(self.train_length, len(self.tokens))
        ]
        return test

    def get_firings(self, feature: int) -> tuple[Array, Array]:
        """Return the ascending positions at which `feature` fires, and its values there."""
        return get_row(self.firings, feature)
