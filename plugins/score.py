"""Scores files of any size with a fitted model: by file, record, line or token."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness import (
    Array,
    Document,
    HarnessError,
    Registry,
    Setting,
    Text,
    Vocabulary,
    format_names,
    is_stream,
    list_values,
)

from ._inference.backends import CONTEXTS_PER_CALL, Backend
from ._inference.inputs import encode_complete_texts, encode_independent_texts, encode_word_lines
from ._inference.steps import score_chunks
from ._reading.documents import TEXT_FORMAT, log_empty_records
from ._reading.files import find_files
from ._reading.streaming import StreamingReader
from ._runs.scheduler import connect_scheduler
from ._scoring.totals import TokenScores, Totals
from ._storage.annotator import ANNOTATOR, NewFields
from ._storage.compression import find_compressor
from ._storage.guard import OutputGuard, validate_output_directory
from .model import LanguageModel

GROUPINGS = ("file", "record", "line", "token")
SCORED_RECORDS_KIND = "file of scored records"
RECORD_FIELD_TYPES = {
    "log_prob": float,
    "ppl": float,
    "token_count": int,
    "unknown": int,
    "bits_per_byte": float,
    "byte_count": int,
}
OVERLAP_FIELD_TYPES = {"longest_match": int, "overlap": float}

type Row = dict[str, Any]


class TokenRows(NamedTuple):
    """The rows of consecutive tokens, as arrays. `common_fields` are the same in each row."""

    common_fields: Row
    first_index: int
    scores: TokenScores

    def spell_tokens(
        self, vocabulary: Vocabulary, quote: Callable[[str], str] = str
    ) -> dict[int, str]:
        used_tokens = np.flatnonzero(np.bincount(self.scores.tokens)).tolist()
        return {token: quote(vocabulary.spell(token)) for token in used_tokens}

    def list_rows(self, vocabulary: Vocabulary) -> list[Row]:
        spellings = self.spell_tokens(vocabulary)
        pairs = zip(self.scores.tokens.tolist(), self.scores.log_probs.tolist(), strict=True)
        return [
            self.common_fields | {"index": index, "token": spellings[token], "log_prob": log_prob}
            for index, (token, log_prob) in enumerate(pairs, self.first_index)
        ]


type RowBlock = list[Row] | TokenRows


@dataclass(frozen=True)
class ScoringOptions:
    """The options of `harness score`. docs/models.md describes them."""

    by: str = "file"
    model: str | None = None
    encoding: str = "utf-8"
    skip: int = 0
    format: str | None = None
    field: str | None = None
    prefix: str = ""
    force: bool = False
    overlap: bool = False


class FileTask(NamedTuple):
    path: Path
    output_path: Path | None  # for the records with their scores


def _split_lines(document: Document, vocabulary: Vocabulary) -> list[Document]:
    """Return each line with a final newline, or without one if the vocabulary has none."""
    content: Any = document if isinstance(document, str) else document.tobytes()
    newline: Any = "\n" if isinstance(document, str) else b"\n"
    lines = content.removesuffix(newline).split(newline) if content else []
    newline_symbol = vocabulary.get_unit().newline_symbol
    if newline_symbol is None or newline_symbol in vocabulary.ids:
        lines = [line + newline for line in lines]
    return lines if isinstance(document, str) else [np.frombuffer(line, np.uint8) for line in lines]


def _encode_lines(documents: list[Any], vocabulary: Vocabulary) -> tuple[Text, list[Any]]:
    """Return a text with a segment for each line, and documents that have the same tokens."""
    if vocabulary.get_unit().has_sentences:
        terminated = (text.removesuffix("\n") + "\n" for text in documents if text)
        return encode_word_lines("".join(terminated), vocabulary), documents
    lines = [line for document in documents for line in _split_lines(document, vocabulary)]
    return encode_independent_texts(lines, vocabulary), lines


@contextmanager
def _name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        if str(error).startswith((f"{path} ", f"{path}:")):
            raise
        raise HarnessError(f"{path}: {error}") from error


class _FileScorer:
    def __init__(
        self, language_model: LanguageModel, options: ScoringOptions, job_size: float
    ) -> None:
        self._language_model = language_model
        self._options = options
        self._job_size = job_size
        self._vocabulary = language_model.vocabulary
        self.reader = language_model.make_reader(
            StreamingReader, encoding=options.encoding, format=options.format, field=options.field
        )

    @cached_property
    def _backend(self) -> Backend:
        return self._language_model.get_backend(self._options.model, self._job_size)

    def _make_scores(self, text: Text, log_probs: Array) -> TokenScores:
        losses = self._language_model.components.recipe.compute_losses(log_probs)
        return TokenScores(text.tokens[text.is_target(text.tokens)], -losses)

    def _sum_segments(
        self, text: Text, documents: list[Document], log_probs: Array, skip: int
    ) -> Totals:
        is_target = text.is_target(text.tokens)
        costs = self._language_model.byte_meter.measure_text(text, documents)
        lengths = np.add.reduceat(is_target, text.segment_starts, dtype=np.int32)
        scores = self._make_scores(text, log_probs)
        totals = Totals.sum_segments(
            scores, costs.select_tokens(is_target), lengths, self._vocabulary, skip
        )
        if self._options.overlap:
            return totals._replace(overlaps=self._language_model.search.measure_overlap(text))
        return totals

    def _score_as_one_text(self, path: Path) -> Iterator[tuple[Text, list[Document], Array, int]]:
        """Yield the arguments of `_sum_segments` for each chunk."""
        skip_count = self._options.skip
        for chunk, text, log_probs in score_chunks(self._backend, self.reader.read_chunks(path)):
            yield text, chunk.documents, log_probs, skip_count
            skip_count = max(0, skip_count - len(log_probs))

    def _score_segments(self, text: Text, documents: list[Document]) -> Totals:
        log_probs = self._backend.compute_log_probs(text)
        return self._sum_segments(text, documents, log_probs, self._options.skip)

    def _score_records(self, documents: list[Document]) -> Totals:
        return self._score_segments(encode_complete_texts(documents, self._vocabulary), documents)

    def _annotate_records(self, path: Path, output_path: Path, common_fields: Row) -> list[Row]:
        """Write the records of `path` with their scores, and return the row for the file."""
        prefix = self._options.prefix
        file_totals = Totals.make_zero(self._options.overlap)
        record_types = RECORD_FIELD_TYPES | (OVERLAP_FIELD_TYPES if self._options.overlap else {})
        empty_count = 0

        def compute_fields(texts: list[str]) -> dict[str, list[Any]]:
            nonlocal file_totals, empty_count
            empty_count += texts.count("")
            totals = self._score_records(list(map(self.reader.unit.convert_record, texts)))
            file_totals = file_totals.add_segments(totals)
            columns = totals.compute_columns()
            columns["token_count"] = columns["tokens"]
            return {prefix + name: columns[name] for name in record_types}

        field_types = {prefix + name: item for name, item in record_types.items()}
        annotator = self.reader.registry.load(ANNOTATOR, self.reader.select_format(path))
        compress = find_compressor(output_path) or bytes
        guard = OutputGuard(SCORED_RECORDS_KIND, self._options.force)
        with guard.open(output_path) as output, self.reader.open_content(path) as file:
            for data in annotator.value(file, NewFields(field_types, compute_fields)):
                output.write(compress(data))
        log_empty_records(path, empty_count)
        rows = file_totals.list_rows([common_fields])
        return [row | {"empty_records": empty_count} for row in rows]

    def _iterate_blocks(self, task: FileTask, common_fields: Row) -> Iterator[RowBlock]:
        path, output_path = task
        by = self._options.by
        if output_path:
            yield self._annotate_records(path, output_path, common_fields)
        elif by == "file":
            totals = Totals.make_zero(self._options.overlap)
            for arguments in self._score_as_one_text(path):
                totals = totals.add_segments(self._sum_segments(*arguments))
            yield totals.list_rows([common_fields])
        elif by == "token":
            first_index = self._options.skip
            for text, _, log_probs, skip_count in self._score_as_one_text(path):
                tokens, log_probs = self._make_scores(text, log_probs)
                scores = TokenScores(tokens[skip_count:], log_probs[skip_count:])
                yield TokenRows(common_fields, first_index, scores)
                first_index += len(scores.tokens)
        elif by == "record":
            for chunk in self.reader.read_chunks(path):
                totals = self._score_records(chunk.documents)
                yield totals.list_rows(common_fields | {"record": item} for item in chunk.numbers)
        else:
            line_fields = (common_fields | {"line": number} for number in itertools.count(1))
            for chunk in self.reader.read_chunks(path):
                if any(map(len, chunk.documents)):
                    text, documents = _encode_lines(chunk.documents, self._vocabulary)
                    yield self._score_segments(text, documents).list_rows(line_fields)

    def score_file(self, task: FileTask) -> Iterator[RowBlock]:
        label = self._language_model.get_model(self._options.model).label
        common_fields = {"file": str(task.path)} | ({"label": label} if label else {})
        with _name_file_in_errors(task.path):
            yield from self._iterate_blocks(task, common_fields)


class _RemoteScorer(NamedTuple):
    """What a worker needs to score files with a saved model, which it reads from the same path."""

    model_path: Path
    checksum: int
    plugin_directories: tuple[str, ...]
    backend: str
    options: ScoringOptions
    job_size: float

    def score_file(self, task: FileTask) -> list[RowBlock]:
        return list(_load_worker_scorer(self).score_file(task))


@lru_cache(maxsize=1)
def _load_worker_scorer(remote: _RemoteScorer) -> _FileScorer:
    language_model = LanguageModel.load(
        remote.model_path, remote.plugin_directories, remote.backend
    )
    if not language_model.file or language_model.file.checksum != remote.checksum:
        raise HarnessError(f"{remote.model_path} is a different model on a worker")
    return _FileScorer(language_model, remote.options, remote.job_size)


def _score_on_cluster(
    language_model: LanguageModel,
    options: ScoringOptions,
    job_size: float,
    tasks: list[FileTask],
    address: str,
) -> Iterator[RowBlock]:
    file = language_model.file
    if not file:
        raise HarnessError("--scheduler needs a saved model, not a config")
    if any(is_stream(path) for task in tasks for path in task if path):
        raise HarnessError("--scheduler cannot read or write a stream: name files")
    remote = _RemoteScorer(
        file.path.absolute(),
        file.checksum,
        file.plugin_directories,
        language_model.backend,
        options,
        job_size,
    )
    absolute_tasks = [
        FileTask(path.absolute(), output_path and output_path.absolute())
        for path, output_path in tasks
    ]
    results = connect_scheduler(address, Registry()).map(remote.score_file, absolute_tasks)
    for task, blocks in zip(tasks, results, strict=True):
        for block in blocks:
            for fields in [block.common_fields] if isinstance(block, TokenRows) else block:
                fields["file"] = str(task.path)
            yield block


def _list_output_paths(
    paths: list[Path], files: Sequence[str | Path], out: str | Path
) -> list[Path]:
    """Return `out` for one named file. Otherwise, mirror `paths` in the directory `out`."""
    is_one_file = len(paths) == 1 and list(map(Path, list_values(files))) == paths
    is_directory = Path(out).is_dir() or str(out).endswith("/")
    if is_one_file and not is_directory:
        return [Path(out)]
    directory = validate_output_directory(out)
    if any(map(is_stream, paths)):
        raise HarnessError(f"--out {out} is a directory, and a stream input has no file name")
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]
    common_directory = os.path.commonpath([path.parent for path in absolute_paths])
    return [directory / path.relative_to(common_directory) for path in absolute_paths]


def _require_annotator(path: Path, output_path: Path, reader: StreamingReader) -> None:
    annotated_formats = reader.registry.find_plugins(ANNOTATOR)
    format_name = reader.select_format(path)
    if format_name not in annotated_formats:
        raise HarnessError(
            f"{path} is read as {format_name}, and --out adds scores only to "
            f"{format_names(sorted(annotated_formats))}: set --format, or use --by"
        )
    output_format = reader.find_named_format(output_path)
    if output_format not in (format_name, TEXT_FORMAT) and output_path.name != path.name:
        raise HarnessError(
            f"--out {output_path} names a {output_format} file, but the records of {path} are "
            f"written back as {format_name}: change the suffix"
        )


def stream_score_blocks(
    language_model: LanguageModel,
    files: Sequence[str | Path],
    out: str | Path | None = None,
    scheduler: str | None = None,
    **keywords: Any,
) -> Iterator[RowBlock]:
    """Yield the rows of `score_files` in blocks of bounded size."""
    options = ScoringOptions(**keywords)
    Setting(str, choices=GROUPINGS).check("by", options.by)
    if options.by == "line" and not language_model.vocabulary.get_unit().reads_text_files:
        raise HarnessError("token ids have no lines: use --by file, record or token")
    if out and options.by not in ("file", "record"):
        raise HarnessError(f"--out scores each record, so --by {options.by} does not apply")
    if options.overlap and options.by == "token":
        raise HarnessError("--overlap describes whole texts: use --by file, record or line")
    if options.overlap:
        language_model.require_train("--overlap")
    language_model.get_model(options.model)  # verifies the file and the name before any output
    paths = find_files(files, "FILES")
    job_size = sum(
        np.inf if is_stream(path) else CONTEXTS_PER_CALL + path.stat().st_size for path in paths
    )
    scorer = _FileScorer(language_model, options, job_size)
    if options.by == "record" and not out:
        for path in paths:
            if not scorer.reader.has_records(path):
                raise HarnessError(
                    f"{path} is plain text, which has no records: use --by line, or set --format"
                )

    tasks = [FileTask(path, None) for path in paths]
    if out:
        output_paths = _list_output_paths(paths, files, out)
        guard = language_model.make_output_guard(SCORED_RECORDS_KIND, options.force, *paths)
        for path, output_path in zip(paths, output_paths, strict=True):
            _require_annotator(path, output_path, scorer.reader)
            guard.require_replaceable(output_path)
        tasks = list(map(FileTask, paths, output_paths, strict=True))
    if scheduler:
        yield from _score_on_cluster(language_model, options, job_size, tasks, scheduler)
        return
    for task in tasks:
        yield from scorer.score_file(task)


def stream_scores(
    language_model: LanguageModel, files: Sequence[str | Path], **options: Any
) -> Iterator[Row]:
    """Yield the rows of `score_files`, without holding them all."""
    for block in stream_score_blocks(language_model, files, **options):
        if isinstance(block, TokenRows):
            yield from block.list_rows(language_model.vocabulary)
        else:
            yield from block


def score_files(
    language_model: LanguageModel, files: Sequence[str | Path], by: str = "file", **options: Any
) -> list[Row]:
    """Return what `harness score --json` prints. `options` are those of that command."""
    return list(stream_scores(language_model, files, by=by, **options))
