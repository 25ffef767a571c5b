"""Reads a file as documents: decompression, record formats, size limits and binary detection."""

import codecs
import hashlib
import io
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, cast

from harness import (
    MAX_TOKENS,
    NOTICE,
    STANDARD_STREAM,
    Config,
    DecodingError,
    Document,
    DocumentId,
    Documents,
    HarnessError,
    PluginKind,
    Registry,
    Setting,
    Unit,
    get_memory_limit,
    is_stream,
    log,
    name_documents,
    read_plugin_defaults,
)

PEAK_BYTES_PER_TOKEN = 12  # measured over a whole run on a large corpus
TEXT_FORMAT = "text"  # the built-in format: a whole file is one document
DEFAULT_FIELD = "text"
_READ_BUFFER_BYTES = 2**20
_INSPECTED_BYTES = 8_192
_MAX_CONTROL_BYTE_SHARE = 0.005

_PARQUET_SIGNATURE = b"PAR1"
_PARQUET_CODEC_SUFFIXES = re.compile(r"\.parquet\.(gzip|snappy|zstd|br|brotli|lz4)$", re.IGNORECASE)
_JSON_LINE = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{ ?"[^"\n]*" ?:.*')
_CONTAINER_SUFFIXES = re.compile(r"\.(zip|tar|tgz|7z|rar|pdf|docx?|xlsx?|epub|arrow|npz|lz4)")
_CONTAINER_SIGNATURES = re.compile(
    rb"PK\x03\x04|%PDF-\d|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\x00 ]|PAR1\x15|ARROW1\x00"
    rb"|\x1f\x8b\x08|BZh\d1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd",
    re.DOTALL,
)
_CONTROL_BYTES = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]|\x00{8}")  # not in UTF-16 or -32 ASCII


class Decompressor(Protocol):
    """Opens a compressed stream. The plugin's name is the file suffix, without the dot."""

    def __call__(self, compressed: IO[bytes], /) -> io.IOBase: ...


class RecordFile(NamedTuple):
    """An open file of records. `name` is for error messages, and `needs_utf8` is the unit's."""

    stream: IO[bytes]
    name: str
    text_field: str
    encoding: str
    needs_utf8: bool


class RecordFormat(Protocol):
    """Yields each record's line or row number and text. The plugin's name is the file suffix."""

    def __call__(self, file: RecordFile, /) -> Iterator[tuple[int, str]]: ...


DECOMPRESSOR = PluginKind[Decompressor](
    "decompressor", "plugins/corpora/decompressors", Decompressor
)
FORMAT = PluginKind[RecordFormat]("format", "plugins/corpora/formats", RecordFormat)


@contextmanager
def detect_binary_file(name: str, first_bytes: bytes) -> Iterator[None]:
    """Replace the advice of a DecodingError if no encoding would help."""
    try:
        yield
    except DecodingError:
        sample = first_bytes[:_INSPECTED_BYTES]
        is_utf16 = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        control_byte_count = len(_CONTROL_BYTES.findall(sample))
        if not is_utf16 and control_byte_count > _MAX_CONTROL_BYTE_SHARE * len(sample):
            raise HarnessError(f"{name} is a binary file, not text") from None
        raise


def _is_parquet(file: IO[bytes]) -> bool:
    if not file.seekable():
        return False
    signature = file.read(len(_PARQUET_SIGNATURE))
    file.seek(0)
    return signature == _PARQUET_SIGNATURE


def log_empty_records(path: Path, empty_count: int) -> None:
    if empty_count:
        log.log(NOTICE, "%s: %s record(s) have no text", path, f"{empty_count:,}")


def _require_corpus_size(byte_count: int, name: object, memory_limit: float) -> None:
    limit = min(MAX_TOKENS, memory_limit // PEAK_BYTES_PER_TOKEN)
    if byte_count > limit:
        raise HarnessError(
            f"{name} brings the corpus to {byte_count:,} bytes or more, and the limit is "
            f"{limit:,.0f}, at {PEAK_BYTES_PER_TOKEN} bytes of memory each: use a part of it"
        )


class _BoundedStream(io.RawIOBase):
    """Reads a stream of unknown length, and passes the bytes read so far to `check_size`."""

    def __init__(self, stream: Any, name: str, check_size: Callable[[int], None]) -> None:
        self._stream = stream
        self._name = name
        self._check_size = check_size
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            byte_count: int = self._stream.readinto(buffer)
        except Exception as error:  # each compression library has its own exception types
            raise HarnessError(f"{self._name} is truncated or corrupt: {error}") from error
        self._byte_count += byte_count
        self._check_size(self._byte_count)
        return byte_count


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedReader[Any]]:
    """Open a file of any size that is not a corpus, and decompress it if its suffix says so."""
    registry = Registry()
    name = path.suffix.lower()[1:]
    with path.open("rb") as file:
        if name in registry.find_plugins(DECOMPRESSOR):
            stream = registry.load(DECOMPRESSOR, name).value(file)
            yield io.BufferedReader(_BoundedStream(stream, str(path), lambda _: None))
        else:
            yield file


class DocumentReader:
    """Reads files as documents of `unit`, by the `format`, `field` and `encoding` in `options`.

    Attributes:
        checksums: the SHA-256 of each file that has been read, by path.
    """

    def __init__(self, unit: Unit, options: Config, registry: Registry | None = None) -> None:
        self.unit = unit
        self.registry = registry or Registry()
        self.checksums: dict[str, str] = {}
        self.text_field = options.get("field") or DEFAULT_FIELD
        self.encoding = options.get("encoding") or "utf-8"
        self._format_name = options.get("format")
        self._memory_limit = get_memory_limit()
        self._retained_size = 0  # of the documents returned so far
        if self._format_name:
            format_names = (TEXT_FORMAT, *self.registry.find_plugins(FORMAT))
            Setting(str, choices=format_names).check("format", self._format_name)

    def check_size(self, path: Path, byte_count: int) -> None:
        _require_corpus_size(self._retained_size + byte_count, path, self._memory_limit)

    def _split_suffixes(self, path: Path) -> tuple[str | None, str]:
        """Return the name of the decompressor for `path`, if any, and the suffix before it."""
        last_suffix = path.suffix.lower()
        inner_suffix = Path(path.stem).suffix.lower()
        if last_suffix[1:] in self.registry.find_plugins(DECOMPRESSOR):
            return last_suffix[1:], inner_suffix
        return None, inner_suffix if _PARQUET_CODEC_SUFFIXES.search(path.name) else last_suffix

    def find_named_format(self, path: Path) -> str:
        _, suffix = self._split_suffixes(path)
        name = read_plugin_defaults("format_by_suffix").get(suffix[1:], suffix[1:])
        return name if name in self.registry.find_plugins(FORMAT) else TEXT_FORMAT

    def select_format(self, path: Path) -> str:
        return self._format_name or self.find_named_format(path)

    def require_total_size(self, paths: Iterable[Path]) -> None:
        """Refuse too large a corpus before it is read. Records are checked as they are read."""
        byte_count = 0
        for path in paths:
            if not is_stream(path) and self.select_format(path) == TEXT_FORMAT:
                byte_count += path.stat().st_size
                self.check_size(path, byte_count)

    def bound_stream(self, stream: Any, path: Path) -> IO[bytes]:
        """Wrap `stream`, so that a read fails if it is corrupt or exceeds the size limit."""
        bounded = _BoundedStream(stream, str(path), partial(self.check_size, path))
        return io.BufferedReader(bounded, _READ_BUFFER_BYTES)

    def open_file(self, path: Path) -> IO[bytes]:
        """Return a seekable stream of the stored bytes, and record their checksum."""
        stream: IO[bytes]
        if is_stream(path):
            with (
                nullcontext(sys.stdin.buffer)
                if path == STANDARD_STREAM
                else path.open("rb") as pipe
            ):
                stream = io.BytesIO(self.bound_stream(pipe, path).read())
        else:
            stream = path.open("rb")
        self.checksums[str(path)] = hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
        stream.seek(0)
        return stream

    @contextmanager
    def open_content(self, path: Path) -> Iterator[RecordFile]:
        """Open `path`, and decompress it if its suffix says so."""
        decompressor_name, _ = self._split_suffixes(path)
        with self.open_file(path) as file:
            stream = file
            if decompressor_name and not _is_parquet(file):  # its name may tell its inner codec
                decompressor = self.registry.load(DECOMPRESSOR, decompressor_name).value
                stream = self.bound_stream(decompressor(file), path)
            yield RecordFile(
                stream, str(path), self.text_field, self.encoding, self.unit.needs_utf8
            )

    def read_records(self, file: RecordFile, path: Path) -> Generator[tuple[int, Document]]:
        """Yield each record's number and document."""
        loaded = self.registry.load(FORMAT, self.select_format(path))
        empty_count = 0
        with loaded.wrap_plugin_errors():
            for number, text in loaded.value(file):
                empty_count += not text
                yield number, self.unit.convert_record(text)
        log_empty_records(path, empty_count)

    def require_plain_file(self, path: Path, first_bytes: bytes = b"") -> None:
        """Raise HarnessError if the suffix or `first_bytes` show that `path` is not plain text."""
        if self._format_name or not self.unit.reads_text_files:
            return
        _, suffix = self._split_suffixes(path)
        if _CONTAINER_SUFFIXES.fullmatch(suffix) or _CONTAINER_SIGNATURES.match(first_bytes):
            raise HarnessError(
                f"{path} is an archive, a PDF or another binary file, not a corpus: "
                "extract its text, or give a compressed file its usual suffix"
            )
        first_line = _JSON_LINE.match(first_bytes)
        field_key = f'"{self.text_field.partition(".")[0]}"'.encode()
        if first_line and (not suffix or field_key in first_line[0]):
            raise HarnessError(
                f"{path} looks like JSON Lines, but its name does not say so: "
                'set the `format` key or --format to "jsonl", or to "text" for its raw content'
            )

    def _collect_records(self, file: RecordFile, path: Path) -> Documents:
        documents = {}
        text_length = 0
        with closing(self.read_records(file, path)) as records:
            for number, document in records:
                text_length += len(document)
                self.check_size(path, text_length)
                documents[DocumentId(file.name, number)] = document
        return documents

    def _read_whole_file(self, file: RecordFile, path: Path) -> Documents:
        self.require_plain_file(path)
        data = file.stream.read()
        self.require_plain_file(path, data)
        with detect_binary_file(file.name, data):
            return name_documents(file.name, self.unit.parse_file(data, file.name, self.encoding))

    def read_documents(self, path: Path, is_retained: bool = True) -> Documents:
        """Read one file. If `is_retained`, it counts towards the size limit of later files."""
        with self.open_content(path) as file:
            if self.select_format(path) == TEXT_FORMAT:
                documents = self._read_whole_file(file, path)
            else:
                documents = self._collect_records(file, path)
        if is_retained:
            self._retained_size += sum(map(len, documents.values()))
        return documents
