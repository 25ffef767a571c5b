"""Count-based models that people can read.

This file is the engine. After a short prelude, its sections are the method, and follow the data:

    tokens -> trie -> contexts -> feature columns -> gate -> scores
    firing counts -> fire sets

The train text of a `Corpus` is sorted into a `Trie`. Positions are processed one `Batch` at a time:
the batch's contexts are counted (`ContextTable`), passed to the features (`Contexts`) and weighted
by a `Model`. An `Experiment` chooses the batches.

Below a divider come the plugin registry, the config, the plain-text corpus, `run` and the command
line. Gate features are in `features/`, and everything optional is in `plugins/`.
docs/architecture.md describes the layout.
"""

import ast
import bisect
import copy
import gc
import hashlib
import inspect
import io
import itertools
import json
import logging
import math
import os
import pkgutil
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import tomllib
import unicodedata
from abc import ABC, abstractmethod
from annotationlib import Format, ForwardRef
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractContextManager,
    ContextDecorator,
    contextmanager,
    nullcontext,
    suppress,
)
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, wraps
from importlib import import_module
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import (
    IO,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    Union,
    cast,
    get_args,
    get_origin,
    get_protocol_members,
    is_protocol,
)
lazy import difflib
lazy import random
lazy from pydoc_data.topics import topics as python_docs

import click
import numba
import numpy as np
from llvmlite import ir
from numba.core import event as numba_event
from numba.core.runtime import rtsys
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numba.extending import intrinsic, is_jitted
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

__version__ = "0.1.0"

# The public names: docs/plugins.md describes each. Shipped plugins also use the other names that
# have no leading underscore, which may change in any release.
__all__ = [
    "BOUNDARY",
    "ROOT",
    "Array",
    "BackoffChain",
    "BackoffWeights",
    "Batch",
    "Candidates",
    "Column",
    "Config",
    "ContextTable",
    "Contexts",
    "DirectionalCounts",
    "Experiment",
    "HarnessError",
    "IndexedCorpus",
    "Model",
    "Pool",
    "RunComponents",
    "Setting",
    "SparseCounts",
    "Text",
    "TrainingData",
    "Unit",
    "Vectors",
    "Vocabulary",
    "choose_fire_set",
    "feature",
    "format_table",
    "kernel",
    "log",
    "map_in_threads",
    "open_atomic",
    "plugin",
    "run",
]

ROOT = Path(__file__).resolve().parent
__path__ = [str(ROOT)]  # `harness.plugins.NAME` imports from a checkout as it does from the wheel

ENGINE_SHA256 = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

type Array = NDArray[Any]
type Column = NDArray[Any]
type Config = dict[str, Any]


# ---- Errors, progress and memory -----------------------------------------------------------------

log = logging.getLogger("harness")
NOTICE = logging.INFO + 5  # the command line always prints this level; the Python API does not
_MAX_LISTED_NAMES = 5


class HarnessError(Exception):
    """Invalid input. The message names the file, key or plugin that caused it."""


class InvalidCombinationError(HarnessError):
    """Settings that are valid separately, but not together. A grid skips such a cell."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> HarnessError:
    """Return an error that suggests the valid name closest to `name`, and lists all of them."""
    names = sorted(valid_names)
    matches = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    suggestion = f" Did you mean '{matches[0]}'?" if matches else ""
    listing = ", ".join(names) or "none"
    return HarnessError(f"unknown {category} '{name}'.{suggestion} Valid: {listing}")


def format_names(names: Sequence[object]) -> str:
    """Join the first few of `names`, and count the rest."""
    listing = ", ".join(map(str, names[:_MAX_LISTED_NAMES]))
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listing} and {omitted_count:,} more" if omitted_count > 0 else listing


def report_progress(task: str, completed: int, total: int) -> None:
    """Log that `completed` of the `total` steps of `task` are done."""
    progress = (task, completed, total)
    log.info("%s: %d of %d", *progress, extra={"progress": progress})


def get_physical_memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def get_memory_limit() -> float:
    """Return how many bytes this process may use."""
    return load_extension(get_physical_memory)()


def require_memory(byte_count: float, task: str, remedy: str) -> None:
    """Raise HarnessError if `byte_count` exceeds the memory limit."""
    limit = get_memory_limit()
    if byte_count > limit:
        raise InvalidCombinationError(
            f"{task} needs about {byte_count / 1e9:,.1f} GB of memory, "
            f"and the limit is {limit / 1e9:,.1f} GB: {remedy}"
        )


# ---- Threads and caches --------------------------------------------------------------------------

THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS
_thread_pool = ThreadPoolExecutor(max(1, THREAD_COUNT - 1))


class _BlasLimit(ContextDecorator):
    """Holds BLAS to one thread, so that its sums do not depend on the thread count.

    The setting is global, so it is restored when the last use on any thread ends.
    """

    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()
        self._use_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._use_count:
                self._limiter = self._controller.limit(limits=1)
            self._use_count += 1

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._use_count -= 1
            if not self._use_count:
                self._limiter.restore_original_limits()


limit_blas_threads = _BlasLimit()


@limit_blas_threads
def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function(item)` for each item, computed on NUMBA_NUM_THREADS threads.

    The calling thread is one of the workers, so calls can be nested. Results are independent of
    the thread count as long as `items` is.
    """
    tasks = [partial(function, item) for item in items]
    pending_indices = iter(range(len(tasks)))
    results = {}

    def run_tasks() -> None:
        try:
            for index in pending_indices:
                results[index] = tasks[index]()
        finally:
            list(pending_indices)  # after an exception, no other thread starts a task

    worker_count = min(THREAD_COUNT, len(tasks))
    futures = [_thread_pool.submit(run_tasks) for _ in range(worker_count - 1)]
    run_tasks()
    for future in futures:
        if not future.cancel():
            future.result()
    ordered_results = [results.pop(index) for index in range(len(tasks))]
    tasks.clear()  # a cancelled future stays in the pool's queue, and would keep the data alive
    return ordered_results


def split_range(stop: int, slice_length: int, start: int = 0) -> list[slice]:
    """Return consecutive slices of at most `slice_length` that cover `range(start, stop)`."""
    offsets = range(start, stop, slice_length)
    return [slice(offset, min(offset + slice_length, stop)) for offset in offsets]


class OnceCache:
    """A thread-safe cache that computes each value once.

    A key starts with the function that owns the entry, so entries from different modules cannot
    collide. Use it through `cache_per_owner` or `once_property` unless the entry has a version.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, Any]] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # a pickled cache is empty

    def get[T](self, key: Hashable, compute: Callable[[], T], version: object = None) -> T:
        """Return the value for `key`. A different `version` replaces the stored value."""
        with self._locks.setdefault(key, threading.Lock()):
            if key in self._entries and self._entries[key][0] != version:
                del self._entries[key]  # free the old value before computing the new one
            if key not in self._entries:
                self._entries[key] = (version, compute())
            return self._entries[key][1]


class CacheOwner(Protocol):
    @property
    def cache(self) -> OnceCache: ...


def cache_per_owner[Owner: CacheOwner, *Arguments, T](
    function: Callable[[Owner, *Arguments], T],
) -> Callable[[Owner, *Arguments], T]:
    """Store `function(owner, *arguments)` in `owner.cache`, for the lifetime of `owner`."""

    @wraps(function)
    def get_cached(owner: Owner, /, *arguments: *Arguments) -> T:
        return owner.cache.get((function, *arguments), lambda: function(owner, *arguments))

    return get_cached


def list_values(values: Any) -> list[Any]:
    """Return `values` as a list, in which a single string, path or function is one element."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_collection else [values]


def once_property[Owner: CacheOwner, T](method: Callable[[Owner], T]) -> cached_property[T]:
    """A `cached_property` that is computed once even when threads read it concurrently."""
    return cached_property(cache_per_owner(method))


# ---- Kernels -------------------------------------------------------------------------------------

PREFETCH_DISTANCE = 16  # how many loop iterations ahead a kernel requests memory


def kernel[F: Callable[..., Any]](function: F, **options: bool) -> F:
    """Compile `function` with Numba, cached on disk and without the GIL. `options` go to `njit`.

    Kernels do not check bounds. Hot loops index with an unsigned value, or start at
    `max(0, start)`, which removes Numba's check for a negative index.
    """
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if function.__module__ != __name__:  # "Compile cache", below, does this for the engine's own
        _cache_kernel(dispatcher)
    return cast(F, dispatcher)


def vector_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, for finite floats only: sums may be reordered to use SIMD instructions."""
    return kernel(function, fastmath=True)


def borrowing_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, for one that neither allocates nor returns arrays.

    It skips the atomic reference counting of each array argument, which dominates a short call.
    """
    return kernel(function, _nrt=False)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `borrowing_kernel`, for a step of an inner loop, which is compiled into its callers."""
    return kernel(function, _nrt=False, forceinline=True)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing_context: object, array: Any, index: Any) -> Any:
    """In a kernel, start loading `array[index]` into the CPU cache. Any `index` is safe."""

    def generate_code(context: Any, builder: Any, _signature: object, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(data, arguments[1:])
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), int32, int32, int32])
        llvm_prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        read_access = int32(0)
        highest_locality = int32(3)
        data_cache = int32(1)
        builder.call(llvm_prefetch, [address, read_access, highest_locality, data_cache])

    return numba.void(array, numba.intp), generate_code


@borrowing_kernel
def get_clamped(values: Array, index: int) -> Any:
    """Return `values[index]`, or the last element if `index` is past the end. values: [n]."""
    return values[min(index, len(values) - 1)]


# ---- Tokens --------------------------------------------------------------------------------------

BOUNDARY = -1  # separates documents in a token stream; no context crosses it
SENTENCE_START_CODE = -2  # in `CodedDocuments`; the vocabulary replaces it with a token id
MAX_TOKEN_ID = 2**24 - 1
MAX_TOKENS = 2_000_000_000  # positions are int32
MAX_DEPTH = 64
_CASELESS_LETTERS_START = 0xAC00  # Hangul syllables, which stand in for non-ASCII bytes

type Document = str | Array  # text, or an array of bytes or ids


class CodedDocuments(NamedTuple):
    """Tokenised documents that have no vocabulary yet.

    Attributes:
        symbols: the distinct symbols, in the order in which a vocabulary should number them.
        codes: [len(symbols)] the non-negative code that represents each symbol in `parts`.
        parts: arrays of codes, which may also contain BOUNDARY and SENTENCE_START_CODE. They are
            joined with a BOUNDARY before each, and one at the end.
        document_starts: in that result, the index of the BOUNDARY before each document, which an
            empty document can share with the next. With None, each part is a document.
    """

    symbols: list[Any]
    codes: Array
    parts: list[Array]
    document_starts: Array | None = None

    def list_document_starts(self) -> Array:
        if self.document_starts is not None:
            return self.document_starts
        return np.cumsum([0, *(len(codes) + 1 for codes in self.parts[:-1])])

    def list_occurrences(self, is_selected_code: Array) -> list[Any]:
        """Return the symbol of each token whose code is selected, in the order of the text."""
        indices = np.flatnonzero(is_selected_code[self.codes])
        if not len(indices):
            return []
        index_by_code = np.full(len(is_selected_code), -1, np.int32)
        index_by_code[self.codes[indices]] = indices
        occurrences = np.concatenate([index_by_code[codes] for codes in self.parts])
        return list(map(self.symbols.__getitem__, occurrences[occurrences >= 0].tolist()))


def get_wide_code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def get_code_points(text: str) -> Array:
    """Return the code points of `text`, as uint8 if all are below 256 and otherwise as uint32."""
    with suppress(UnicodeEncodeError):
        return np.frombuffer(text.encode("latin-1"), np.uint8)
    return get_wide_code_points(text)


class Unit:
    """Defines what a token is. The plugin's name is its value of `corpus.unit`.

    This base class takes each element of an integer array as a token.

    Attributes:
        options: everything, as JSON, that is needed to tokenise in the same way later. A saved
            model stores it.
        optional_keys: which of _UNIT_SPECIFIC_KEYS the unit supports.
        reads_text_files: whether to refuse archives and similar files.
        line_type: `str` or `bytes` if a file can be read as that, some lines at a time.
        newline_symbol: the symbol that ends a line, if there is one.
        has_sentences: whether each line is a sentence, between a start and `newline_symbol`.
        is_character_level: whether a word consists of several tokens, each at most a character.
        separator: what stands between the tokens of a text.
        needs_utf8: whether to refuse a record that has a lone surrogate.
        unknown_symbol: a symbol of the vocabulary that stands for all unknown text, if any.
    """

    optional_keys: ClassVar[frozenset[str]] = frozenset({"min_count"})
    reads_text_files: ClassVar[bool] = True
    line_type: ClassVar[type | None] = None
    newline_symbol: ClassVar[Any] = None
    has_sentences: ClassVar[bool] = False
    is_character_level: ClassVar[bool] = False
    separator: ClassVar[str] = ""
    needs_utf8: ClassVar[bool] = False
    unknown_symbol: Any = None

    def __init__(self, options: Config | None = None) -> None:
        self.options = options or {}

    @classmethod
    def from_config(cls, corpus_config: Config) -> Self:
        return cls()

    def parse_file(self, data: bytes, name: str, encoding: str) -> list[Document]:
        """Convert the content of the file `name` to its documents."""
        return [np.frombuffer(data, np.uint8)]

    def convert_record(self, text: str) -> Document:
        """Convert the text of one record to a document."""
        return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)

    def convert_string(self, text: str) -> Document:
        """Convert a string from the Python API or the command line to a document."""
        return self.convert_record(text)

    def convert_ids(self, ids: Array) -> Document:
        """Convert 1-D integers, from 0 to MAX_TOKEN_ID, to a document."""
        return ids.astype(np.int32)

    def is_one_token(self, text: str) -> bool:
        """Return whether `text` can stand for one token in a list of tokens."""
        return len(self.convert_string(text)) == 1

    def select_symbols(
        self, coded_parts: Sequence[CodedDocuments], corpus_config: Config
    ) -> tuple[list[Any], bool]:
        """Return the vocabulary's symbols, and whether it is open. `coded_parts[0]` is train."""
        train = coded_parts[0]
        if corpus_config["vocabulary"] == "closed":
            return sorted({symbol for coded in coded_parts for symbol in coded.symbols}), False
        if "min_count" not in corpus_config:
            return train.symbols, True
        codes = np.concatenate(
            [np.zeros(0, np.int32), *train.parts], dtype=np.int32, casting="unsafe"
        )
        counts = np.bincount(codes[codes >= 0])[train.codes]
        return list(itertools.compress(train.symbols, counts >= corpus_config["min_count"])), True

    def find_token_offsets(self, document: Any) -> Sequence[int] | Array:
        """Return the index in `document` at which each token starts, and then its length."""
        return range(len(document) + 1)

    def find_last_cut(self, lines: Any) -> int:
        """Return an index near the end of `lines` at which a cut changes no token, or 0."""
        return len(lines)

    def hash_document(self, document: Any) -> str:
        """Return a hash that is equal for documents that count as copies of each other."""
        narrowest_type = np.min_scalar_type(document.max(initial=0))
        return compute_sha256(narrowest_type.char.encode() + document.astype(narrowest_type).data)

    def encode_documents(self, documents: Sequence[Any]) -> CodedDocuments:
        max_code = max((int(document.max(initial=0)) for document in documents), default=0)
        is_used = np.zeros(max_code + 1, bool)
        for document in documents:
            is_used[document] = True
        codes = np.flatnonzero(is_used)
        return CodedDocuments(codes.tolist(), codes, list(documents))

    def spell_symbol(self, symbol: Any) -> str:
        """Return the display text of `symbol`."""
        return str(symbol)

    def find_symbol(self, spelling: str) -> Any:
        """Return the symbol that has `spelling`, or None if tokenising it gives that symbol."""
        return None

    def count_bytes(self, symbols: list[Any]) -> Sequence[float]:
        """Return the UTF-8 length of each symbol with its separator, or NaN if it is not text."""
        return [math.nan] * len(symbols)

    def count_document_bytes(self, documents: Sequence[Any], text: Text) -> Sequence[float] | None:
        """Return each document's length, if `count_bytes` is inexact; NaN if `text` lost a part."""
        return None

    def describe_symbol(self, symbol: Any) -> str:
        """Return the non-empty text from which views tell the character classes of `symbol`."""
        return self.spell_symbol(symbol) or " "

    def name_symbol(self, symbol: Any) -> str:
        """Return a name without whitespace that no other symbol has, as ARPA files need."""
        return "".join(
            char if char.isprintable() and not char.isspace() else f"<U+{ord(char):04X}>"
            for char in str(symbol)
        )

    def decode_symbols(self, symbols: list[Any]) -> str:
        """Return the text of `symbols`, in which None is the unknown token."""
        spellings = ("<unk>" if item is None else self.spell_symbol(item) for item in symbols)
        return self.separator.join(spellings)

    def decode_excerpt(self, symbols: list[Any]) -> str:
        """Like `decode_symbols`, for symbols from inside a text."""
        return self.decode_symbols(symbols)

    def extend_text(self, text: str, symbols: list[Any]) -> str:
        """Return `text`, continued by `symbols`."""
        separator = self.separator if text[-1:].strip() else ""
        return text + separator + self.decode_symbols(symbols)


class ByteUnit(Unit):
    """Each byte of a file is a token. In a string, a surrogate escape is a byte."""

    line_type = bytes
    newline_symbol = ord("\n")
    is_character_level = True
    needs_utf8 = True

    def convert_string(self, text: str) -> Document:
        try:
            return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
        except UnicodeEncodeError as error:
            raise HarnessError(f"the text has a lone surrogate: {error}") from error

    def convert_ids(self, ids: Array) -> Document:
        if ids.max(initial=0) > np.iinfo(np.uint8).max:
            raise HarnessError(f"a byte must be from 0 to 255, not {ids.max():,}")
        return ids.astype(np.uint8)

    def spell_symbol(self, symbol: Any) -> str:
        return bytes([symbol]).decode("ascii", "backslashreplace")

    def count_bytes(self, symbols: list[Any]) -> Sequence[float]:
        return [1] * len(symbols)

    def describe_symbol(self, symbol: Any) -> str:
        return chr(symbol if chr(symbol).isascii() else _CASELESS_LETTERS_START + symbol)

    def name_symbol(self, symbol: Any) -> str:
        return chr(symbol) if ord("!") <= symbol <= ord("~") else f"<0x{symbol:02X}>"

    def decode_symbols(self, symbols: list[Any]) -> str:
        data = bytes(ord("?") if symbol is None else symbol for symbol in symbols)
        return data.decode(errors="surrogateescape")


class CharacterUnit(Unit):
    """Each code point is a token, after newline translation and NFC normalisation."""

    line_type = str
    newline_symbol: ClassVar[Any] = "\n"
    is_character_level = True

    def parse_file(self, data: bytes, name: str, encoding: str) -> list[Document]:
        return [self.convert_record(decode_text(data, name, encoding))]

    def convert_record(self, text: str) -> Document:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return unicodedata.normalize("NFC", text)

    def convert_ids(self, ids: Array) -> Document:
        raise HarnessError("this model reads strings, not token ids: `decode` converts its own ids")

    def hash_document(self, document: Any) -> str:
        return compute_sha256(document.strip().encode(errors="surrogatepass"))

    def count_bytes(self, symbols: list[Any]) -> Sequence[float]:
        spellings = (self.spell_symbol(symbol) + self.separator for symbol in symbols)
        return [len(spelling.encode(errors="surrogatepass")) for spelling in spellings]

    def encode_documents(self, documents: Sequence[Any]) -> CodedDocuments:
        coded = super().encode_documents([get_code_points(text) for text in documents])
        return coded._replace(symbols=[chr(code) for code in coded.symbols])


@dataclass(frozen=True)
class Vocabulary:
    """Maps symbols to token ids.

    The ids are the indices of `symbols`, then the unknown token if `is_open`, then the sentence
    start, which is never predicted.

    Attributes:
        unit: the value of `corpus.unit`.
        symbols: characters, words ("\\n" ends a sentence), byte values or external token ids.
        is_open: whether a symbol outside `symbols` maps to the unknown token, or is an error.
        unit_options: `Unit.options`.
    """

    unit: str
    symbols: list[Any]
    is_open: bool
    unit_options: Config = field(default_factory=dict, repr=False)
    cache: OnceCache = field(default_factory=OnceCache, init=False, compare=False, repr=False)

    @property
    def size(self) -> int:
        """The number of tokens that can be predicted."""
        return len(self.symbols) + self.is_open

    @property
    def unknown_id(self) -> int:
        return len(self.symbols)

    @property
    def sentence_start_id(self) -> int:
        return self.size

    @cached_property
    def ids(self) -> dict[Any, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols)}

    @cache_per_owner
    def get_unit(self) -> Unit:
        return _load_unit_type(self.unit, Registry())(self.unit_options)

    def encode(self, documents: Sequence[Document]) -> Text:
        return self.convert_codes(self.get_unit().encode_documents(documents))

    def convert_codes(self, coded: CodedDocuments, ids: Mapping[Any, int] | None = None) -> Text:
        """Join the documents of `coded`, as token ids. `ids` is the part of `self.ids` it needs."""
        narrowest_type = np.min_scalar_type(-self.size - 1)  # less memory, fewer cache misses
        negative_codes = [SENTENCE_START_CODE, BOUNDARY]  # these index from the end
        id_by_code = np.zeros(coded.codes.max(initial=0) + 1 + len(negative_codes), narrowest_type)
        id_by_code[negative_codes] = [self.sentence_start_id, BOUNDARY]
        if coded.symbols is self.symbols:
            id_by_code[coded.codes] = np.arange(len(self.symbols))
        else:
            ids = ids or self.ids
            if not self.is_open and (missing_symbols := set(coded.symbols).difference(ids)):
                symbol = min(missing_symbols)
                raise HarnessError(f"{symbol!r} is not in the model's closed vocabulary")
            unknown_id = self.unknown_id
            id_by_code[coded.codes] = [ids.get(symbol, unknown_id) for symbol in coded.symbols]

        boundary = np.array([BOUNDARY], narrowest_type)
        parts = [boundary]
        for codes in coded.parts:
            parts += [id_by_code[codes], boundary]
        document_starts = np.unique(coded.list_document_starts())
        unknown_symbols = coded.list_occurrences(id_by_code == self.unknown_id)
        return Text(np.concatenate(parts), self, document_starts, unknown_symbols=unknown_symbols)

    def spell(self, token: int) -> str:
        """Return the display text of the token id `token`."""
        if token < len(self.symbols):
            return self.get_unit().spell_symbol(self.symbols[token])
        return "<s>" if token == self.sentence_start_id else "<unk>"

    def mark_unknown(self, targets: Array) -> Array:
        """Return which of `targets` are the unknown token, or the unit's own one."""
        symbol = self.get_unit().unknown_symbol
        return targets == (self.unknown_id if symbol is None else self.ids[symbol])

    def list_symbols(self, tokens: Any) -> list[Any]:
        """Return the symbol of each of the ids `tokens`, or None for the unknown token."""
        symbols = self.symbols
        return [symbols[i] if i < len(symbols) else None for i in np.asarray(tokens).tolist()]

    def list_spellings(self) -> list[str]:
        """Return the display text of every token that can be predicted, by id."""
        spellings = list(map(self.get_unit().spell_symbol, self.symbols))
        return spellings + ["<unk>"] * self.is_open

    def tabulate(self, get_property: Callable[[str], Any]) -> Array:
        """Return `get_property(text)` by token id. Index -1, the BOUNDARY, has the text "\\n".

        The table is computed once for each function, and for each closure of a local one.
        """

        key: Hashable = get_property
        free_values = []
        if isinstance(get_property, FunctionType):
            key = get_property.__code__
            free_values += [cell.cell_contents for cell in get_property.__closure__ or ()]
            free_values += [
                get_property.__globals__,
                get_property.__defaults__,
                get_property.__kwdefaults__,
            ]

        def compute_table() -> tuple[Array, object]:
            spellings = [*self.list_spellings(), self.spell(self.sentence_start_id), "\n"]
            table = _make_read_only(np.array(list(map(get_property, spellings))))
            return table, free_values  # kept alive, so that their ids stay unique

        version = list(map(id, free_values))
        table, _ = self.cache.get((Vocabulary.tabulate, key), compute_table, version)
        return table


@dataclass(frozen=True, eq=False)
class Text:
    """A stream of token ids.

    Attributes:
        tokens: [n] ids, with BOUNDARY first, last, and between documents or sentences.
        document_starts: the index of the BOUNDARY before each document, ascending from 0. Views
            can look across sentences, but not across documents.
        segment_starts: the same for independent segments, which consist of whole documents. No
            model may use one segment to predict another. A corpus is a single segment.
        lexicon: what a gate has learned about the vocabulary, for its views.
        unknown_symbols: the symbol behind each unknown token, in order, if they were recorded.
    """

    tokens: Array
    vocabulary: Vocabulary
    document_starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    segment_starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    lexicon: Any = None
    unknown_symbols: Sequence[Any] = field(default=(), repr=False)
    cache: OnceCache = field(default_factory=OnceCache, init=False, repr=False)

    def is_target(self, tokens: Array) -> Array:
        """Return, for each of `tokens`, whether models predict it."""
        return (tokens >= 0) & (tokens < self.vocabulary.size)

    def find_target_positions(self) -> Array:
        return np.flatnonzero(self.is_target(self.tokens))

    def replace_tokens(self, tokens: Array, document_starts: Array) -> Self:
        """Return a text of one segment, with the vocabulary and any other fields of this one."""
        segment_starts = np.zeros(1, np.int64)
        return replace(
            self, tokens=tokens, document_starts=document_starts, segment_starts=segment_starts
        )

    def take_prefix(self, length: int) -> Text:
        """Return the first `length` elements of `tokens` as a text."""
        tokens = np.append(self.tokens[:length], self.tokens[0])
        return self.replace_tokens(tokens, self.document_starts[self.document_starts < length])

    def take_suffix(self, start: int) -> Text:
        """Return `tokens[start:]` as a text. It begins a document at `start`."""
        tokens = np.insert(self.tokens[start:], 0, BOUNDARY)
        later_starts = self.document_starts[self.document_starts >= start] - start + 1
        suffix = self.replace_tokens(tokens, np.append(0, later_starts))
        skipped_count = int(np.count_nonzero(self.tokens[:start] == self.vocabulary.unknown_id))
        return replace(suffix, unknown_symbols=self.unknown_symbols[skipped_count:])

    def take_excerpt(self, indices: Array) -> Text:
        """Return `tokens[indices]` as a text. Index 0, first and last, starts a document."""
        document_starts = np.flatnonzero(np.isin(indices[:-1], self.document_starts))
        return Text(self.tokens[indices], self.vocabulary, document_starts)

    @cached_property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.is_target(self.tokens)))


class Corpus(NamedTuple):
    """The text of a run.

    Attributes:
        valid: the user's validation text, if any.
        checksums: the SHA-256 of each file, by path.
        heldout_files: the files that contribute to `heldout`.
        duplicate_files: the documents that were not scored because they are copies.
        unseen_symbols: the validation and held-out symbols that are not in the vocabulary.
        reader_hashes: identify the plugins and the unit options that read the files.
        scored_documents: the source of `valid` and `heldout`, by those names.
        min_count: how often train must have a symbol for it to be known; for all ids, or for each.
        heldout_range_count: from how many ranges of the text `heldout` is; 0 for its own files.
        train_ids: the source of each of `train.document_starts`.
        copies: [n, 3] short, ascending ranges of train that repeat earlier text: the start, the
            stop, and the start of that text.
        heldout_overlap: the share of held-out tokens in long matches with train, if measured.
    """

    train: Text
    valid: Text | None
    heldout: Text
    checksums: dict[str, str]
    heldout_files: list[str]
    duplicate_files: list[str]
    unseen_symbols: list[Any]
    reader_hashes: list[str]
    scored_documents: dict[str, list[Document]]
    min_count: int | Array
    heldout_range_count: int
    train_ids: list[DocumentId]
    copies: Array = np.empty((0, 3), np.int64)
    heldout_overlap: float | None = None


# ---- Trie ----------------------------------------------------------------------------------------

_SORT_KEY_BITS = 63
_SLOTS_PER_SORT_TASK = 30_000
_MIN_BUCKETED_SLOTS = 500_000  # a larger trie is sorted on all threads, a few keys at a time
_SLOTS_PER_GATHER_TASK = 100_000
_SCAN_BLOCK_SLOTS = 32  # one SIMD register of `lcp_lengths`


class Fold(NamedTuple):
    """A part of train. Each array is int64 [n, 2]: starts and stops in `Text.tokens`.

    Attributes:
        ranges: the text to predict, ascending.
        excluded_ranges: the text to leave out of the counts: `ranges`, and their copies.
    """

    ranges: Array
    excluded_ranges: Array

    def list_indices(self) -> Array:
        """Return the indices in `ranges`, with a 0 around each range, for `Text.take_excerpt`."""
        starts, stops = self.ranges.T
        offsets = np.append(0, np.cumsum(stops - starts))
        indices = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)
        return np.insert(indices, offsets, 0)

    def mark_excluded(self, length: int) -> Array:
        return mark_ranges(self.excluded_ranges, length)


@kernel
def mark_ranges(ranges: Array, length: int) -> Array:
    """Return bool [length], which is true inside `ranges` [n, 2]."""
    mask = np.zeros(length, np.bool_)
    for index in range(len(ranges)):
        mask[ranges[index, 0] : ranges[index, 1]] = True
    return mask


class Trie(NamedTuple):
    """All positions of a text, sorted by the symbols that precede them, newest symbol first.

    This represents a whole trie in 7 to 13 bytes per token. A context is a range of slots. Its
    children, which are one symbol older, are the runs in that range, and its counts are a
    histogram of `next_tokens` over the range. For the text "abab":

        slot            0     1    2      3     4
        context         ""    a    aba    ab    abab
        lcp_lengths     0     0    1      0     2
        next_tokens     a     b    b      a     -1

    Attributes:
        symbols: [slot_count + 1] the elements of contexts: token ids, or a view's keys.
        sorted_positions: int32 [slot_count] the text position in each slot.
        lcp_lengths: uint8 [slot_count] how many symbols a slot shares with the previous slot.
        next_tokens: [slot_count] the token to predict at each slot, or -1.
        excluded_mask: bool [slot_count] the slots of the fold that is excluded from the counts.
        alphabet_size: an exclusive upper bound of `symbols`.
        depth: how many symbols are sorted. Contexts of this length have no reverse counts.
    """

    symbols: Array
    sorted_positions: Array
    lcp_lengths: Array
    next_tokens: Array
    excluded_mask: Array
    alphabet_size: int
    vocab_size: int
    depth: int

    @classmethod
    def build(cls, symbols: Array, text: Text, depth: int) -> Self:
        """Sort the positions of `text` by the last `depth` elements of `symbols`."""
        slot_count = len(symbols) - 1
        trie = cls(
            symbols,
            sorted_positions=np.arange(1, slot_count + 1, dtype=np.int32),
            lcp_lengths=np.zeros(slot_count, np.uint8),
            next_tokens=np.empty(slot_count, text.tokens.dtype),
            excluded_mask=np.zeros(slot_count, bool),
            alphabet_size=int(symbols.max()) + 1,
            vocab_size=text.vocabulary.size,
            depth=depth,
        )
        if slot_count >= max(_MIN_BUCKETED_SLOTS, trie.alphabet_size):
            _sort_in_threads(trie, _bucket_by_newest_symbol(trie), sorted_depth=1)
        else:
            _sort_tied_ranges(trie, np.array([[0, slot_count]], np.int32), sorted_depth=0)

        def gather_next_tokens(slots: slice) -> None:
            tokens = text.tokens.take(trie.sorted_positions[slots])
            trie.next_tokens[slots] = np.where(tokens < trie.vocab_size, tokens, -1)

        map_in_threads(gather_next_tokens, split_range(slot_count, _SLOTS_PER_GATHER_TASK))
        return trie

    def exclude_fold(self, fold: Fold) -> Self:
        bitmap = np.packbits(fold.mark_excluded(len(self.symbols)), bitorder="little")
        return self._replace(excluded_mask=_gather_bits(bitmap, self.sorted_positions))


@kernel
def _gather_bits(bitmap: Array, indices: Array) -> Array:
    """Return bool [n]: the bits of uint8 `bitmap` at `indices` [n]. It fits in the CPU cache."""
    bits = np.empty(len(indices), np.bool_)
    for i, index in enumerate(indices):
        bits[i] = bitmap[np.uint32(index >> 3)] >> (index & 7) & 1
    return bits


class _SortKeyLayout(NamedTuple):
    """From its high bits down, a sort key holds the range index, the digits and the position.

    A digit is a symbol plus one, newest symbol first, and 0 from a BOUNDARY on.
    """

    sorted_depth: int  # how many symbols the slots of each tied range already share
    digit_count: int
    digit_bits: int
    position_bits: int


def _sort_tied_ranges(trie: Trie, tied_ranges: Array, sorted_depth: int) -> None:
    """Sort each slot range by as many more symbols as fit in a key, then recurse on the ties."""
    digit_bits = max(1, trie.alphabet_size.bit_length())
    position_bits = len(trie.sorted_positions).bit_length()
    range_bits = (len(tied_ranges) - 1).bit_length()
    available_bits = _SORT_KEY_BITS - position_bits - range_bits
    digit_count = min(trie.depth - sorted_depth, available_bits // digit_bits)
    layout = _SortKeyLayout(sorted_depth, digit_count, digit_bits, position_bits)

    slot_count = int(np.diff(tied_ranges).sum())
    keys = np.empty(slot_count, np.int64)
    _pack_sort_keys(trie, tied_ranges, layout, keys)
    keys.sort()
    new_ranges = _unpack_sort_keys(trie, tied_ranges, layout, keys)
    del keys

    _sort_in_threads(trie, new_ranges, sorted_depth + digit_count)


def _sort_in_threads(trie: Trie, tied_ranges: Array, sorted_depth: int) -> None:
    """Divide `tied_ranges` [range_count, 2] into tasks for `_sort_tied_ranges`."""
    if sorted_depth == trie.depth or not len(tied_ranges):
        return
    used_bits = len(trie.sorted_positions).bit_length() + trie.alphabet_size.bit_length()
    max_ranges = 2 ** (_SORT_KEY_BITS - used_bits)  # leaves bits for a position and a digit
    slot_count = int(tied_ranges[-1, 1] - tied_ranges[0, 0])
    ranges_per_task = min(1 + len(tied_ranges) * _SLOTS_PER_SORT_TASK // slot_count, max_ranges)
    tasks = [tied_ranges[part] for part in split_range(len(tied_ranges), ranges_per_task)]
    map_in_threads(lambda ranges: _sort_tied_ranges(trie, ranges, sorted_depth), tasks)


@kernel
def _bucket_by_newest_symbol(trie: Trie) -> Array:
    """Counting-sort the slots by one symbol, and return [range_count, 2]: those that are tied."""
    newest_symbols = trie.symbols[:-1]
    next_slots = np.zeros(trie.alphabet_size + 1, np.int64)  # by symbol + 1, so BOUNDARY is first
    for symbol in newest_symbols:
        next_slots[symbol + 1] += 1
    tied_ranges = np.empty((len(next_slots), 2), np.int32)
    range_count = 0
    start = 0
    for digit in range(len(next_slots)):
        stop = start + next_slots[digit]
        if digit and stop - start > 1:
            trie.lcp_lengths[start + 1 : stop] = 1
            tied_ranges[range_count, 0] = start
            tied_ranges[range_count, 1] = stop
            range_count += 1
        next_slots[digit] = start
        start = stop
    for index, symbol in enumerate(newest_symbols):
        trie.sorted_positions[next_slots[symbol + 1]] = index + 1
        next_slots[symbol + 1] += 1
    return tied_ranges[:range_count]


@kernel
def _pack_sort_keys(trie: Trie, tied_ranges: Array, layout: _SortKeyLayout, keys: Array) -> None:
    """Write the sort key of each slot in `tied_ranges`.

    tied_ranges: [range_count, 2] slot starts and stops. keys: int64 [slot_count] output.
    """
    symbols = trie.symbols
    key_count = 0
    for range_index in range(len(tied_ranges)):
        for slot in range(tied_ranges[range_index, 0], tied_ranges[range_index, 1]):
            keys[key_count] = (range_index << 32) | trie.sorted_positions[slot]
            key_count += 1

    first_offset = layout.sorted_depth + 1
    for i in range(key_count):
        later_position = np.int32(get_clamped(keys, i + 2 * PREFETCH_DISTANCE))
        prefetch(symbols, later_position - first_offset)
        key = keys[i] >> 32
        position = np.int32(keys[i])
        digit = 1
        for offset in range(first_offset, first_offset + layout.digit_count):
            digit = symbols[position - offset] + 1 if digit else 0
            key = (key << layout.digit_bits) | digit
        keys[i] = (key << layout.position_bits) | position


@kernel
def _unpack_sort_keys(trie: Trie, tied_ranges: Array, layout: _SortKeyLayout, keys: Array) -> Array:
    """Fill `trie.sorted_positions` and `trie.lcp_lengths` over `tied_ranges`.

    tied_ranges: [range_count, 2] slot starts and stops. keys: [slot_count] sorted keys.
    Returns [new_range_count, 2]: the slot ranges in which all digits are equal.
    """
    digit_count = layout.digit_count
    position_bits = layout.position_bits
    position_mask = (1 << position_bits) - 1
    digits_by_bits = np.empty(65, np.int64)  # a lookup is faster than a division
    for bit_count in range(len(digits_by_bits)):
        digits_by_bits[bit_count] = min(bit_count // layout.digit_bits, digit_count)
    new_ranges = np.empty((len(keys) // 2 + 1, 2), np.int32)
    new_range_count = 0
    key_index = 0
    for range_index in range(len(tied_ranges)):
        run_start = tied_ranges[range_index, 0]
        for slot in range(run_start, tied_ranges[range_index, 1]):
            trie.sorted_positions[slot] = keys[key_index] & position_mask
            if slot > run_start:
                key = keys[key_index] >> position_bits
                previous_key = keys[key_index - 1] >> position_bits
                if key == previous_key:  # trailing zero digits are past a boundary
                    shared_digits = digit_count - digits_by_bits[trailing_zeros(key)]
                else:
                    highest_differing_bit = 63 - leading_zeros(key ^ previous_key)
                    shared_digits = digit_count - 1 - digits_by_bits[highest_differing_bit]
                trie.lcp_lengths[slot] = layout.sorted_depth + shared_digits
                if shared_digits < digit_count:
                    run_start = slot
                else:
                    new_range_count += slot == run_start + 1
                    new_ranges[new_range_count - 1, 0] = run_start
                    new_ranges[new_range_count - 1, 1] = slot + 1
            key_index += 1
    return new_ranges[:new_range_count]


class CsrCounts(NamedTuple):
    """Token counts in compressed sparse rows: row i has the entries `offsets[i]:offsets[i + 1]`.

    Attributes:
        offsets: int64 [row_count + 1].
        tokens: int32 [entry_count], ascending within a row.
        counts: int32 [entry_count].
        continuation_counts: int32 [entry_count] the number of distinct tokens on the opposite
            side of the context.
    """

    offsets: Array
    tokens: Array
    counts: Array
    continuation_counts: Array

    @classmethod
    def allocate(cls, spans: Array, alphabet_size: int) -> Self:
        """Reserve one row for each slot range in `spans`. Unused pages are never committed."""
        capacity = np.minimum(spans[:, 1] - spans[:, 0], alphabet_size).sum()
        offsets = np.zeros(len(spans) + 1, np.int64)
        return cls(offsets, *np.empty((3, capacity + 1), np.int32))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        offset_parts, *field_parts = zip(*parts, strict=True)
        starts = itertools.accumulate((part[-1] for part in offset_parts), initial=0)
        stops = [part[1:] + start for part, start in zip(offset_parts, starts, strict=False)]
        return cls(np.concatenate([[0], *stops]), *map(np.concatenate, field_parts))

    def copy_used_entries(self) -> CsrCounts:
        """Return a copy without the unused capacity."""
        entry_count = self.offsets[-1]
        return CsrCounts(self.offsets, *[array[:entry_count].copy() for array in self[1:]])


NO_CHILDREN = np.empty(0, np.int64)
NO_COUNTS = CsrCounts.allocate(np.empty((0, 2), np.int32), 0).copy_used_entries()  # has no rows


class TrieLevel(NamedTuple):
    """The selected contexts of length `depth`, and their children, which are one symbol older.

    Attributes:
        spans: int32 [row_count, 2] the slot range of each context.
        child_counts: one entry for each child: the symbol that it adds, its frequency, and as its
            continuation count, how many documents it ends.
        child_spans: int32 [child_count, 2] each child's slot range; empty if no token follows it.
    """

    depth: int
    spans: Array
    child_counts: CsrCounts
    child_spans: Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            parts[0].depth,
            np.concatenate([part.spans for part in parts]),
            CsrCounts.concatenate([part.child_counts for part in parts]),
            np.concatenate([part.child_spans for part in parts]),
        )


@kernel
def _count_children(trie: Trie, level: TrieLevel) -> None:
    """Split each context of `level` into its children.

    A child is a run of slots with `lcp_lengths > depth`. For "abab", the context "a" has the slots
    [1, 3). Slot 1 starts the document, so the only child is "ba": symbol b, count 1, slots [2, 3).
    At the root, each document's last token is not counted.

    Reads `level.spans`. Fills `level.child_counts` and `level.child_spans`, which are preallocated.
    """
    symbols = trie.symbols
    positions = trie.sorted_positions
    lcp_lengths = trie.lcp_lengths
    next_tokens = trie.next_tokens
    excluded_mask = trie.excluded_mask
    depth, spans, children, child_spans = level
    span_starts = spans[:, 0]
    child_count = 0
    for row in range(len(spans)):
        near_slot = get_clamped(span_starts, row + PREFETCH_DISTANCE)
        far_slot = get_clamped(span_starts, row + 2 * PREFETCH_DISTANCE)
        prefetch(positions, far_slot)
        prefetch(lcp_lengths, far_slot)
        prefetch(next_tokens, far_slot)
        prefetch(excluded_mask, far_slot)
        prefetch(symbols, positions[near_slot] - depth - 1)

        start = int(spans[row, 0])
        stop = int(spans[row, 1])
        while start < stop and symbols[positions[start] - depth - 1] == BOUNDARY:
            start += 1  # occurrences at the start of a document sort first
        occurrence_count = 0
        target_count = 0
        for block_start in range(max(0, start), stop, _SCAN_BLOCK_SLOTS):
            block_stop = min(block_start + _SCAN_BLOCK_SLOTS, stop)
            if block_stop < stop:  # vectorised scan, which suffices if no child ends in this block
                min_lcp_length = np.uint8(255)
                block_occurrences = np.uint8(0)
                block_targets = np.uint8(0)
                for i in range(_SCAN_BLOCK_SLOTS):
                    slot = np.uint64(block_start + i)
                    is_included = not excluded_mask[slot]
                    min_lcp_length = min(min_lcp_length, lcp_lengths[slot + np.uint64(1)])
                    block_occurrences = np.uint8(block_occurrences + is_included)
                    is_target = is_included & (next_tokens[slot] >= 0)
                    block_targets = np.uint8(block_targets + is_target)
                if min_lcp_length > depth:
                    occurrence_count += int(block_occurrences)
                    target_count += int(block_targets)
                    continue
            for end in range(block_start + 1, block_stop + 1):
                slot = np.uint64(end - 1)
                is_included = not excluded_mask[slot]
                occurrence_count += is_included
                target_count += is_included & (next_tokens[slot] >= 0)
                if end == stop or lcp_lengths[np.uint64(end)] <= depth:
                    count = occurrence_count if depth else target_count
                    children.counts[child_count] = count
                    children.continuation_counts[child_count] = occurrence_count - target_count
                    child_spans[child_count, 0] = start
                    child_spans[child_count, 1] = end if target_count else start
                    child_count += count > 0 and child_count + 1 < len(child_spans)
                    start = end
                    occurrence_count = 0
                    target_count = 0
        children.offsets[row + 1] = child_count

    child_starts = child_spans[:child_count, 0]
    for child in range(child_count):
        prefetch(positions, get_clamped(child_starts, child + 3 * PREFETCH_DISTANCE))
        near_position = positions[get_clamped(child_starts, child + PREFETCH_DISTANCE)]
        prefetch(symbols, near_position - depth - 1)
        symbol = symbols[positions[child_starts[child]] - depth - 1]
        children.tokens[child] = max(0, symbol)  # negative only in a corrupt model file


# The columns of the per-token accumulator of `_count_next_tokens`.
_COUNT = 0
_CONTINUATION_COUNT = 1
_LAST_CHILD = 2  # one more than the last child in which the token occurred


@borrowing_kernel
def _accumulate_token(
    accumulator: Array, tokens: Array, entry_count: int, token: int, count: int, is_new: bool
) -> int:
    """Add `count` to `token`, append it to `tokens` if it had none, and return the new length.

    accumulator: [vocab_size, 3]. is_new: whether this is a new continuation of `token`.
    The append is branch-free, because the branch would be mispredicted.
    """
    index = np.uint32(token)
    tokens[np.uint64(entry_count)] = token
    entry_count += accumulator[index, _COUNT] == 0
    accumulator[index, _COUNT] += count
    accumulator[index, _CONTINUATION_COUNT] += is_new
    return entry_count


@borrowing_kernel
def sort_distinct_tokens(tokens: Array, bitmap: Array) -> None:
    """Sort `tokens` [n] in place. bitmap: int64 [vocab_size // 64 + 1] scratch, zero on entry."""
    insertion_sort_cost = len(tokens) ** 2
    bitmap_sort_cost = 16 + 4 * len(bitmap)
    if insertion_sort_cost < bitmap_sort_cost:
        for i in range(1, len(tokens)):
            token = tokens[i]
            while i and tokens[i - 1] > token:
                tokens[i] = tokens[i - 1]
                i -= 1
            tokens[i] = token
        return
    for token in tokens:
        bitmap[token >> 6] |= 1 << (token & 63)
    token_count = 0
    for word in range(len(bitmap)):
        while bitmap[word]:
            tokens[token_count] = 64 * word + trailing_zeros(bitmap[word])
            bitmap[word] &= bitmap[word] - 1
            token_count += 1


@kernel
def _count_next_tokens(
    trie: Trie,
    level: TrieLevel,
    counted_children: Array,
    deeper: CsrCounts,
    accumulator: Array,
    output: CsrCounts,
    child_continuations: Array,
) -> None:
    """Count the tokens that follow each context of `level`, by summing over its children.

        count(c, y) = sum over children x of count(x c, y)
        continuation_count(c, y) = the number of children x with count(x c, y) > 0

    An occurrence at the start of a document is a continuation of its own, as in KenLM. For "abab",
    the context "a" gets count(a, b) = 2 and continuation_count(a, b) = 2: the start, and "ba".

    counted_children: ascending indices of the children that have a row in `deeper`. The other
    children are counted from their slots. accumulator: int32 [vocab_size, 3] scratch, zero on entry
    and on return. output: preallocated, with one row for each context.
    child_continuations: [child_count] output: each child's next tokens and document ends.
    """
    next_tokens = trie.next_tokens
    excluded_mask = trie.excluded_mask
    _, spans, children, child_spans = level
    bitmap = np.zeros(trie.vocab_size // 64 + 1, np.int64)
    span_starts = spans[:, 0]
    tokens = output.tokens
    size = 0
    deeper_row = 0
    for row in range(len(spans)):
        later_slot = get_clamped(span_starts, row + PREFETCH_DISTANCE)
        prefetch(next_tokens, later_slot)
        prefetch(excluded_mask, later_slot)

        child_start = children.offsets[row]
        child_stop = children.offsets[row + 1]
        childless_stop = child_spans[child_start, 0] if child_start < child_stop else spans[row, 1]
        for slot in range(spans[row, 0], childless_stop):
            if next_tokens[slot] >= 0 and not excluded_mask[slot]:
                size = _accumulate_token(accumulator, tokens, size, next_tokens[slot], 1, True)

        for child in range(child_start, child_stop):
            type_count = 0
            if deeper_row < len(counted_children) and counted_children[deeper_row] == child:
                entry_start = deeper.offsets[deeper_row]
                entry_stop = deeper.offsets[deeper_row + 1]
                for entry in range(max(0, entry_start), entry_stop):
                    size = _accumulate_token(
                        accumulator, tokens, size, deeper.tokens[entry], deeper.counts[entry], True
                    )
                type_count = entry_stop - entry_start
                deeper_row += 1
            else:
                for slot in range(max(0, child_spans[child, 0]), child_spans[child, 1]):
                    token = next_tokens[slot]
                    if token >= 0 and not excluded_mask[slot]:
                        is_new = accumulator[token, _LAST_CHILD] != child + 1
                        size = _accumulate_token(accumulator, tokens, size, token, 1, is_new)
                        accumulator[token, _LAST_CHILD] = child + 1
                        type_count += is_new
            child_continuations[child] = children.continuation_counts[child] + type_count

        row_start = output.offsets[row]
        if size - row_start > 1:
            sort_distinct_tokens(tokens[row_start:size], bitmap)
        for entry in range(max(0, row_start), size):
            index = np.uint32(tokens[entry])
            output.counts[entry] = accumulator[index, _COUNT]
            output.continuation_counts[entry] = accumulator[index, _CONTINUATION_COUNT]
            accumulator[index, _COUNT] = 0
            accumulator[index, _CONTINUATION_COUNT] = 0
            accumulator[index, _LAST_CHILD] = 0
        output.offsets[row + 1] = size


class LevelCounts(NamedTuple):
    """The counts of the token after, and of the token before, each of some contexts."""

    forward: CsrCounts
    reverse: CsrCounts

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(CsrCounts.concatenate, zip(*parts, strict=True)))


class LevelCounter:
    """Runs the two counting kernels on a trie, and keeps the counts of its root."""

    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.cache = OnceCache()

    def exclude_fold(self, fold: Fold) -> LevelCounter:
        return LevelCounter(self.trie.exclude_fold(fold))

    @cache_per_owner
    def _get_accumulator(self, _thread_id: int) -> Array:
        return np.zeros((self.trie.vocab_size, 3), np.int32)

    def split_spans(self, spans: Array, depth: int) -> TrieLevel:
        """Return the level whose contexts of length `depth` have the slot ranges `spans`."""
        has_children = depth < self.trie.depth
        child_counts = CsrCounts.allocate(spans, self.trie.alphabet_size if has_children else 0)
        child_spans = np.empty((len(child_counts.tokens), 2), np.int32)
        if has_children:
            _count_children(self.trie, TrieLevel(depth, spans, child_counts, child_spans))
        child_count = child_counts.offsets[-1]
        return TrieLevel(
            depth, spans, child_counts.copy_used_entries(), child_spans[:child_count].copy()
        )

    def count_level(
        self, level: TrieLevel, counted_children: Array, deeper: CsrCounts
    ) -> LevelCounts:
        """Count both sides of each context. `deeper` has a row for each of `counted_children`."""
        forward = CsrCounts.allocate(level.spans, self.trie.vocab_size)
        continuations = np.empty(len(level.child_spans), np.int32)
        accumulator = self._get_accumulator(threading.get_ident())
        _count_next_tokens(
            self.trie, level, counted_children, deeper, accumulator, forward, continuations
        )
        reverse = level.child_counts._replace(continuation_counts=continuations)
        return LevelCounts(forward.copy_used_entries(), reverse)

    @once_property
    def root_level(self) -> TrieLevel:
        return self.split_spans(np.array([[0, len(self.trie.sorted_positions)]], np.int32), 0)

    def count_root(self, counted_children: Array, deeper: CsrCounts) -> LevelCounts:
        """Like `count_level` for `root_level`. The arguments only affect the speed."""
        count = partial(self.count_level, self.root_level, counted_children, deeper)
        return self.cache.get(LevelCounter.count_root, count)

    @cache_per_owner
    def get_roots(self, estimate_root: RootEstimator) -> tuple[RootCounts, RootCounts]:
        """Return the forward and the reverse counts of the empty context."""
        forward, reverse = self.count_root(NO_CHILDREN, NO_COUNTS)
        alphabet_size = max(self.trie.vocab_size, self.trie.alphabet_size)
        forward_root = RootCounts(forward, self.trie.vocab_size, estimate_root)
        return forward_root, RootCounts(reverse, alphabet_size, estimate_root)


@borrowing_kernel
def search_sorted_range(tokens: Array, start: int, stop: int, token: int) -> int:
    """Return the index of `token` in the ascending `tokens[start:stop]`, or -1."""
    size = stop - start
    while size > 1:
        half = size >> 1
        start += half * (tokens[np.uint64(start + half)] <= token)
        size -= half
    return start if size and tokens[np.uint64(start)] == token else -1


@kernel
def find_entries(offsets: Array, tokens: Array, rows: Array, query_tokens: Array) -> Array:
    """Return int32 [n]: the entry of `query_tokens[i]` in row `rows[i]`, or -1.

    offsets, tokens: the fields of a `CsrCounts`. rows: [n], where -1 is an absent row.
    """
    entries = np.empty(len(rows), np.int32)
    for i, row in enumerate(rows):
        prefetch(offsets, get_clamped(rows, i + 2 * PREFETCH_DISTANCE))
        prefetch(tokens, offsets[get_clamped(rows, i + PREFETCH_DISTANCE)])
        if row >= 0:
            entries[i] = search_sorted_range(
                tokens, offsets[row], offsets[row + 1], query_tokens[i]
            )
        else:
            entries[i] = -1
    return entries


# ---- Contexts ------------------------------------------------------------------------------------

_BATCH_CONTEXTS = 2_000_000  # positions times depth in one batch, for a small trie
_MAX_BATCH_CONTEXTS = 8_000_000
_MIN_PARALLEL_POSITIONS = 10_000
_ROWS_PER_TASK = 25_000
_SAMPLE_BATCH_LENGTH = 64


class SparseCounts(NamedTuple):
    """Row i has `counts[start[i]:stop[i]]` for the token ids `tokens[start[i]:stop[i]]`."""

    start: Array
    stop: Array
    tokens: Array
    counts: Array


_SMALL_COUNT_LOGS = np.log(np.arange(256).clip(1))


@inline_kernel
def compute_log_count(count: int) -> float:
    """Return ln(max(1, count)). Most counts are small, and are looked up."""
    if count < len(_SMALL_COUNT_LOGS):
        return _SMALL_COUNT_LOGS[np.uint64(count)]
    return math.log(count)


@kernel
def _compute_mass_and_entropy(csr: CsrCounts, first_row: int) -> tuple[Array, Array]:
    """Return m = sum(count) and H = ln m - sum(count ln count) / m, for rows from `first_row`."""
    mass = np.zeros(len(csr.offsets) - 1, np.int64)
    entropy = np.zeros(len(mass))
    for row in range(max(0, first_row), len(mass)):
        start = csr.offsets[row]
        stop = csr.offsets[row + 1]
        total = 0
        weighted_log_sum = 0.0
        for entry in range(max(0, start), stop):
            count = csr.counts[entry]
            total += count
            weighted_log_sum += count * compute_log_count(count)
        mass[row] = total
        if stop - start > 1:
            entropy[row] = compute_log_count(total) - weighted_log_sum / total
    return mass, entropy


@borrowing_kernel
def _fill_cross_entropies(
    csr: CsrCounts,
    mass: Array,
    backoff_rows: Array,
    root: Array,
    witten_bell: Array,
    cross_entropies: Array,
) -> None:
    """Compare each context's distribution with the Witten-Bell distribution of its backoff.

        cross_entropies[c] = -sum over y of p(y|c) ln wb(y|back(c))
        witten_bell[c, y] = (count(c, y) + T wb(y|back(c))) / (m + T)

    mass, backoff_rows: [row_count]. root: [alphabet_size]. cross_entropies: [row_count] output,
    zero on entry. witten_bell: scratch, for the entries of all but the longest contexts.
    """
    offsets, tokens, counts, _ = csr
    for row in range(1, len(mass)):
        near_entry = offsets[get_clamped(backoff_rows, row + PREFETCH_DISTANCE)]
        prefetch(offsets, get_clamped(backoff_rows, row + 2 * PREFETCH_DISTANCE))
        prefetch(tokens, near_entry)
        prefetch(witten_bell, near_entry)
        type_count = offsets[row + 1] - offsets[row]
        weighted_log_sum = 0.0
        for entry in range(max(0, offsets[row]), offsets[row + 1]):
            prefetch(root, get_clamped(tokens, entry + 2 * PREFETCH_DISTANCE))
            lower_probability = 1.0
            lower_row = backoff_rows[row]
            while lower_row:  # one step, unless the token is in the excluded fold
                start = offsets[lower_row]
                stop = offsets[lower_row + 1]
                lower_entry = search_sorted_range(tokens, start, stop, tokens[entry])
                if lower_entry >= 0:
                    lower_probability *= witten_bell[lower_entry]
                    break
                if mass[lower_row]:
                    lower_probability *= 1 - mass[lower_row] / (mass[lower_row] + stop - start)
                lower_row = backoff_rows[lower_row]
            if not lower_row:
                lower_probability *= root[np.uint32(tokens[entry])]
            weighted_log_sum += counts[entry] * math.log(lower_probability)
            if entry < len(witten_bell):
                smoothed_count = counts[entry] + type_count * lower_probability
                witten_bell[entry] = smoothed_count / (mass[row] + type_count)
        if mass[row]:
            cross_entropies[row] = -weighted_log_sum / mass[row]


type RootEstimator = Callable[[Array], Array]
"""From [alphabet_size] unigram counts, not all zero, to the distribution at the empty context."""


def estimate_smoothed_root(counts: Array) -> Array:
    """Interpolate the unigram frequencies with the uniform distribution, by Witten-Bell."""
    smoothed_counts = counts + np.count_nonzero(counts) / len(counts)
    return smoothed_counts / smoothed_counts.sum()


@dataclass(frozen=True, eq=False)
class RootCounts:
    """The counts of the token on one side of the empty context, which all tables share."""

    csr: CsrCounts
    alphabet_size: int
    estimate_root: RootEstimator

    @cached_property
    def mass_and_entropy(self) -> tuple[Array, Array]:
        return _compute_mass_and_entropy(self.csr, 0)

    @cached_property
    def distribution(self) -> Array:
        counts = np.bincount(self.csr.tokens, self.csr.counts, self.alphabet_size)
        return self.estimate_root(counts if counts.any() else counts + 1)


@dataclass(frozen=True, eq=False)
class DirectionalCounts:
    """The counts of the token on one side of each context in a `ContextTable`.

    Attributes:
        csr: the counts, with one row for each context.
        backoff_rows: [row_count] the row of each context without its token furthest from this side.
        depth_offsets: the first row of each context length, and then the row count.
    """

    csr: CsrCounts
    backoff_rows: Array
    depth_offsets: list[int]
    root_counts: RootCounts
    cache: OnceCache = field(default_factory=OnceCache, repr=False)

    @once_property
    def types(self) -> Array:
        """[row_count] The number of distinct tokens."""
        return np.diff(self.csr.offsets)

    @once_property
    def _mass_and_entropy(self) -> tuple[Array, Array]:
        mass, entropy = _compute_mass_and_entropy(self.csr, 1)
        mass[:1], entropy[:1] = self.root_counts.mass_and_entropy
        return mass, entropy

    @property
    def mass(self) -> Array:
        """[row_count] The sum of the counts."""
        return self._mass_and_entropy[0]

    @property
    def entropy_nats(self) -> Array:
        return self._mass_and_entropy[1]

    @property
    def root(self) -> Array:
        """[alphabet_size] The distribution at the empty context."""
        return self.root_counts.distribution

    @once_property
    def kl_gain(self) -> Array:
        """[row_count] KL(p(.|c) || wb(.|back(c))), in nats."""
        witten_bell = np.empty(self.csr.offsets[self.depth_offsets[-2]])
        gains = np.zeros(len(self.mass))
        _fill_cross_entropies(self.csr, self.mass, self.backoff_rows, self.root, witten_bell, gains)
        gains[1:] -= self.entropy_nats[1:]
        return gains


@dataclass(frozen=True, eq=False)
class ContextTable:
    """Counts for a selection of distinct contexts.

    Row 0 is the empty context, and rows are ordered by context length.

    Attributes:
        rows: int32 [max_depth + 1, position_count]. `rows[d, i]` is the row of the length-d
            context before position i, or -1 if no token follows that context in the trie.
        depth: [row_count] the length of each context.
        oldest_tokens: [row_count] the first token id of each context, or BOUNDARY for the root.
        forward: counts of the token after each context.
        reverse: counts of the token before each context.
    """

    rows: Array
    depth: Array
    oldest_tokens: Array
    forward: DirectionalCounts
    reverse: DirectionalCounts
    vocab_size: int
    cache: OnceCache = field(default_factory=OnceCache, repr=False)

    @property
    def row_count(self) -> int:
        return len(self.depth)

    @property
    def max_depth(self) -> int:
        return len(self.rows) - 1

    @once_property
    def depth_slices(self) -> list[slice]:
        """The rows of each context length, from 1."""
        return list(itertools.starmap(slice, itertools.pairwise(self.forward.depth_offsets[1:])))

    @once_property
    def newest_tokens(self) -> Array:
        """[row_count] The last token id of each context."""
        tokens = self.oldest_tokens.copy()
        for rows in self.depth_slices[1:]:
            tokens[rows] = tokens[self.forward.backoff_rows[rows]]
        return tokens

    def find_token_entries(self, tokens: Array) -> Array:
        """Return [max_depth + 1, n]: the entry in `forward.csr` of `tokens[i]` at position i."""
        csr = self.forward.csr
        return np.stack([find_entries(csr.offsets, csr.tokens, rows, tokens) for rows in self.rows])


class ContextSelector(Protocol):
    """Chooses the contexts of a `ContextTable`, one level at a time from the root."""

    rows: Array  # becomes `ContextTable.rows`; its length determines the maximum depth

    def select_children(self, level: TrieLevel, first_row: int) -> tuple[Array, Array]:
        """Return the ascending indices of the children to include, and their prefixes' rows.

        `first_row` is the table row of the level's first context. The prefix of a context is the
        context without its newest token.
        """


def build_context_table(
    counter: LevelCounter,
    selector: ContextSelector,
    estimate_root: RootEstimator = estimate_smoothed_root,
) -> ContextTable:
    """Descend through the children that `selector` chooses, then sum their counts bottom-up."""
    root_row = np.zeros(1, np.int32)
    backoff_rows = [root_row]
    prefix_rows = [root_row]
    oldest_tokens = [np.full(1, BOUNDARY, np.int32)]
    levels = [counter.root_level]
    selected_children = []
    first_row = 0
    while len(levels) < len(selector.rows):
        level = levels[-1]
        children, child_prefix_rows = selector.select_children(level, first_row)
        if not len(children):
            break
        level_rows = np.arange(first_row, first_row + len(level.spans), dtype=np.int32)
        child_offsets = level.child_counts.offsets
        parent_rows = level_rows.repeat(child_offsets[1:] - child_offsets[:-1])
        backoff_rows.append(parent_rows[children])
        prefix_rows.append(child_prefix_rows)
        oldest_tokens.append(level.child_counts.tokens[children])
        selected_children.append(children)
        levels.append(counter.split_spans(level.child_spans.take(children, 0), level.depth + 1))
        first_row += len(level_rows)
    selected_children.append(NO_CHILDREN)

    level_counts: list[LevelCounts] = []
    deeper = NO_COUNTS
    while len(levels) > 1:
        level_counts.insert(0, counter.count_level(levels.pop(), selected_children.pop(), deeper))
        deeper = level_counts[0].forward
    level_counts.insert(0, counter.count_root(selected_children.pop(), deeper))
    forward_counts, reverse_counts = LevelCounts.concatenate(level_counts)

    row_counts = [len(rows) for rows in backoff_rows]
    depth_offsets = list(itertools.accumulate(row_counts, initial=0))
    forward_root, reverse_root = counter.get_roots(estimate_root)
    return ContextTable(
        rows=selector.rows,
        depth=np.repeat(np.arange(len(row_counts)), row_counts),
        oldest_tokens=np.concatenate(oldest_tokens),
        forward=DirectionalCounts(
            forward_counts, np.concatenate(backoff_rows), depth_offsets, forward_root
        ),
        reverse=DirectionalCounts(
            reverse_counts, np.concatenate(prefix_rows), depth_offsets, reverse_root
        ),
        vocab_size=counter.trie.vocab_size,
    )


@kernel
def _descend_level(
    level: TrieLevel, first_row: int, older_symbols: Array, rows: Array, longest_rows: Array
) -> tuple[Array, Array]:
    """Extend the context of each of n consecutive positions by one older symbol.

    first_row: the table row of the level's first context.
    older_symbols: [n] the symbol to add, or BOUNDARY.
    rows: [n] each position's row in `level`, or -1; updated to its row in the next level.
    longest_rows: [n] the row of each position's longest counted context; updated. That context is
    the prefix of the next position's extended context.
    Returns the indices of the children that were reached, and the row of each one's prefix.
    """
    offsets = level.child_counts.offsets
    child_symbols = level.child_counts.tokens
    child_spans = level.child_spans
    last_position_by_child = np.zeros(len(child_spans), np.int32)  # its index, plus one
    for i, row in enumerate(rows):
        rows[i] = -1
        if row >= 0 and older_symbols[i] != BOUNDARY:
            start = offsets[row - first_row]
            stop = offsets[row - first_row + 1]
            child = search_sorted_range(child_symbols, start, stop, older_symbols[i])
            if child >= 0 and child_spans[child, 0] < child_spans[child, 1]:
                rows[i] = child
                last_position_by_child[child] = i + 1

    children = np.empty(min(len(rows), len(child_spans)) + 1, np.int64)
    child_count = 0
    for child in range(len(child_spans)):
        children[child_count] = child
        child_count += last_position_by_child[child] > 0
    prefix_rows = np.empty(child_count, np.int32)
    row_by_child = last_position_by_child  # reuses the memory
    for index in range(child_count):
        position_index = last_position_by_child[children[index]] - 1
        prefix_rows[index] = longest_rows[position_index - 1]
        row_by_child[children[index]] = first_row + len(level.spans) + index

    for i in range(len(rows) - 1, -1, -1):
        if rows[i] >= 0:
            rows[i] = row_by_child[rows[i]]
            longest_rows[i] = rows[i]
        else:
            longest_rows[i] = longest_rows[i - 1] if i else 0
    return children[:child_count], prefix_rows


class PositionSelector:
    """Selects the contexts, of up to `depth` symbols, before the ascending `positions`.

    The prefix of a context is a context of the previous position, so up to `depth` lead-in
    positions are added before each run of consecutive positions.
    """

    def __init__(self, symbols: Array, positions: Array, depth: int) -> None:
        run_lengths = np.minimum(np.diff(positions, prepend=0), depth + 1)
        self._requested_indices = np.cumsum(run_lengths) - 1
        all_indices = np.arange(run_lengths.sum())
        self._lead_distances = np.repeat(self._requested_indices, run_lengths) - all_indices
        self._positions = np.repeat(positions, run_lengths) - self._lead_distances
        self._current_rows = np.zeros(len(all_indices), np.int32)
        self._longest_rows = np.zeros(len(all_indices), np.int32)
        self._symbols = symbols
        self._depth = depth
        self.rows = np.full((depth + 1, len(positions)), -1, np.int32)
        self.rows[0] = 0

    def select_children(self, level: TrieLevel, first_row: int) -> tuple[Array, Array]:
        older_indices = self._positions - level.depth - 1
        older_symbols = self._symbols.take(older_indices, mode="clip").astype(np.int32)
        older_symbols[self._lead_distances >= self._depth - level.depth] = BOUNDARY
        selection = _descend_level(
            level, first_row, older_symbols, self._current_rows, self._longest_rows
        )
        self.rows[level.depth + 1] = self._current_rows[self._requested_indices]
        return selection


@kernel
def _count_blocks(trie: Trie, spans: Array, block_length: int, max_count: int) -> Array:
    """Return [row_count]: in how many blocks a token follows each context, up to `max_count`.

    spans: [row_count, 2] slot ranges. The block of a position is position // block_length.
    """
    last_row_by_block = np.full(len(trie.symbols) // block_length + 1, -1, np.int32)
    block_counts = np.empty(len(spans), np.int64)
    for row in range(len(spans)):
        block_count = 0
        for slot in range(max(0, spans[row, 0]), spans[row, 1]):
            if trie.next_tokens[slot] >= 0 and not trie.excluded_mask[slot]:
                block = np.uint32(trie.sorted_positions[slot]) // np.uint32(block_length)
                block_count += last_row_by_block[block] != row
                last_row_by_block[block] = row
                if block_count == max_count:
                    break
        block_counts[row] = block_count
    return block_counts


@cache_per_owner
def _compute_block_frequencies(batch: Batch, block_length: int) -> Array:
    """Return [row_count]. A table does not keep its slot ranges, so they are found again."""
    table = batch.table
    counter = batch.counts.counter
    trie = counter.trie.exclude_fold(batch.fold) if batch.fold else counter.trie
    level = counter.root_level
    frequencies = np.empty(table.row_count, np.int64)
    frequencies[:1] = _count_blocks(trie, level.spans, block_length, MAX_TOKENS)
    first_parent_row = 0
    for depth, rows in enumerate(table.depth_slices, 1):
        parent_indices = table.forward.backoff_rows[rows] - first_parent_row
        offsets, symbols, _, _ = level.child_counts
        children = find_entries(offsets, symbols, parent_indices, table.oldest_tokens[rows])
        level = counter.split_spans(level.child_spans[children], depth)
        frequencies[rows] = _count_blocks(trie, level.spans, block_length, frequencies[0])
        first_parent_row = rows.start
    return frequencies


def _make_read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Contexts:
    """A read-only batch of contexts. Each array has one row per context, and is computed lazily.

    Every context has `mass >= 1`, except on the `reverse` side.

    Attributes:
        vocabulary: maps token ids to their text.
        block_length: the number of tokens in a block, for `block_frequency`.
        vocab_size: V, at least 2 so that ln V is a valid divisor.
        max_depth: the maximum context length.
        total: the number of tokens counted.
    """

    def __init__(
        self,
        batch: Batch,
        rows: slice | Array,
        block_length: int,
        side: DirectionalCounts | None = None,
    ) -> None:
        table = batch.table
        self.vocabulary = batch.text.vocabulary
        self.block_length = block_length
        self._batch = batch
        self._table = table
        self._rows = rows
        self._side = side or table.forward
        self.vocab_size = max(2, table.vocab_size)
        self.max_depth = table.max_depth
        self.total = int(table.forward.mass[0])

    def __len__(self) -> int:
        return len(self.depth)

    @cached_property
    def depth(self) -> Column:
        """The length of the context."""
        return _make_read_only(self._table.depth[self._rows])

    @cached_property
    def mass(self) -> Column:
        """How often the context is followed by a token."""
        return _make_read_only(self._side.mass[self._rows])

    @cached_property
    def types(self) -> Column:
        """The number of distinct tokens that follow the context."""
        return _make_read_only(self._side.types[self._rows])

    @cached_property
    def entropy(self) -> Column:
        """The entropy of the next token, divided by ln V."""
        return _make_read_only(self._side.entropy_nats[self._rows] / math.log(self.vocab_size))

    @cached_property
    def kl_gain(self) -> Column:
        """The KL divergence of the next token from the backoff's Witten-Bell estimate, in nats."""
        return _make_read_only(self._side.kl_gain[self._rows])

    @cached_property
    def block_frequency(self) -> Column:
        """In how many blocks of the counted text a token follows the context."""
        frequencies = _compute_block_frequencies(self._batch, self.block_length)
        return _make_read_only(frequencies[self._rows])

    @cached_property
    def oldest_token(self) -> Column:
        """The id of the first token, or BOUNDARY for the empty context."""
        return _make_read_only(self._table.oldest_tokens[self._rows])

    @cached_property
    def newest_token(self) -> Column:
        """The id of the last token, or BOUNDARY for the empty context."""
        return _make_read_only(self._table.newest_tokens[self._rows])

    @cached_property
    def tokens(self) -> Array:
        """[n, max_depth] Token ids, newest last, padded on the left with -1."""
        table = self._table
        tokens = np.full((len(self), self.max_depth), -1, np.int32)
        rows = self._rows
        if isinstance(rows, slice):
            rows = np.arange(rows.start, rows.stop)
        while rows.any():
            unfinished = np.flatnonzero(rows)
            unfinished_rows = rows[unfinished]
            tokens[unfinished, -table.depth[unfinished_rows]] = table.oldest_tokens[unfinished_rows]
            rows = table.forward.backoff_rows[rows]
        return _make_read_only(tokens)

    @cached_property
    def next_counts(self) -> SparseCounts:
        """How often each token follows the context, by ascending token id."""
        csr = self._side.csr
        return SparseCounts(
            start=_make_read_only(csr.offsets[:-1][self._rows]),
            stop=_make_read_only(csr.offsets[1:][self._rows]),
            tokens=_make_read_only(csr.tokens),
            counts=_make_read_only(csr.counts),
        )

    @cached_property
    def continuation_counts(self) -> SparseCounts:
        """Kneser-Ney counts: the number of distinct tokens that precede each n-gram."""
        counts = _make_read_only(self._side.csr.continuation_counts)
        return self.next_counts._replace(counts=counts)

    @cached_property
    def backoff(self) -> Contexts:
        """Each context without its oldest token; on `reverse`, without its newest token."""
        rows = self._side.backoff_rows[self._rows]
        return Contexts(self._batch, rows, self.block_length, self._side)

    @cached_property
    def reverse(self) -> Contexts:
        """The same contexts, with counts of the token before each occurrence."""
        table = self._table
        opposite_side = table.reverse if self._side is table.forward else table.forward
        return Contexts(self._batch, self._rows, self.block_length, opposite_side)


class IndexedCorpus:
    """The counted text, and its trie."""

    def __init__(self, text: Text, trie: Trie) -> None:
        self.text = text
        self.trie = trie
        self.counter = LevelCounter(trie)
        self.cache = OnceCache()

    @classmethod
    def build(cls, text: Text, depth: int) -> Self:
        log.info("counting %s tokens", f"{text.target_count:,}")
        trie = Trie.build(text.tokens, text, depth + 1)  # one more level for the reverse counts
        return cls(text, trie)

    def count_contexts(
        self, selector: ContextSelector, counter: LevelCounter | None = None
    ) -> ContextTable:
        """Build a table from all of the text. `counter` replaces the default for `trie`."""
        return build_context_table(counter or self.counter, selector)

    def make_batches(self, text: Text, positions: Array, depth: int) -> list[Batch]:
        """Split `positions` into batches, which grow with the trie as each reads much of it."""
        context_count = max(_BATCH_CONTEXTS, len(self.trie.sorted_positions) // 16)
        batch_size = min(context_count, _MAX_BATCH_CONTEXTS) // max(8, depth)
        batch_count = 1
        if len(positions) > _MIN_PARALLEL_POSITIONS:
            batch_count = 2 * math.ceil(len(positions) / batch_size / 2)  # even, for the threads
        return [Batch(self, text, part, depth) for part in np.array_split(positions, batch_count)]


def _build_batch_table(batch: Batch) -> ContextTable:
    selector = PositionSelector(batch.text.tokens, batch.positions, batch.depth)
    if batch.fold is None:
        return batch.counts.count_contexts(selector)
    return build_context_table(batch.counts.counter.exclude_fold(batch.fold), selector)


@dataclass(frozen=True, eq=False)
class Batch:
    """Positions of a text to predict.

    Attributes:
        counts: the counted text.
        positions: [n] ascending indices into `text.tokens`.
        depth: the maximum context length.
        fold: the part of `counts` to exclude, if any. `text` is then an excerpt of its `ranges`.
        build_table: computes `table` on first use.
        cache: values derived from the batch, shared by models and by the cells of a grid.
    """

    counts: IndexedCorpus
    text: Text
    positions: Array
    depth: int
    fold: Fold | None = None
    build_table: Callable[[Batch], ContextTable] = _build_batch_table
    cache: OnceCache = field(default_factory=OnceCache, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.positions)

    def copy_uncached(self) -> Self:
        """Return an equal batch with its own cache, which is freed together with the copy."""
        return replace(self)

    @property
    def targets(self) -> Array:
        """int32 [n] The token at each position."""
        return self.text.tokens[self.positions].astype(np.int32)

    @once_property
    def table(self) -> ContextTable:
        return self.build_table(self)

    @once_property
    def target_entries(self) -> Array:
        """[depth + 1, n] The entry of each target in `table.forward.csr`, or -1."""
        return self.table.find_token_entries(self.targets)


@cache_per_owner
def _make_sample_batch(counts: IndexedCorpus, depth: int) -> Batch:
    """Return a batch of the first few positions of the counted text."""
    text = counts.text.take_prefix(_SAMPLE_BATCH_LENGTH)
    return Batch(counts, text, text.find_target_positions(), depth)


# ---- Feature columns -----------------------------------------------------------------------------

_CONSISTENCY_SAMPLE_ROWS = 500
_FEATURE_BLOCK_LENGTH = 4_000
_MIN_BLOCKS_PER_FOLD = 5


class Feature(Protocol):
    """Returns one finite number for each context, or a dict of such columns."""

    def __call__(self, contexts: Contexts, /) -> Column | Mapping[str, Column]: ...


@dataclass(frozen=True, eq=False)
class Pool:
    """A view's result for a bag of recent keys, such as the latest content words.

    Attributes:
        keys: [n] integers. Only those where `is_member` [n] is true enter the bag.
        span: each token is counted under this many of the latest members.
        sizes: a prediction pools the counts of the latest members, once for each of these sizes.
    """

    keys: Array
    is_member: Array
    span: int
    sizes: Sequence[int]


@dataclass(frozen=True, eq=False)
class Vectors:
    """A view's result that describes the past by a weighted sum of its tokens' vectors.

    Attributes:
        table: [vocab_size or more, k] the vector of each token id.
        time_constant: a token's weight is exp(-age / time_constant). With 0, it is a single token.
    """

    table: Array
    time_constant: int = 0


@dataclass(frozen=True, eq=False)
class Candidates:
    """A view's result that proposes the next token.

    Attributes:
        tokens: [n] a token id, or -1 for none.
        strengths: [n] the evidence for it, from 0 to about 5, such as ln of a match's length.
    """

    tokens: Array
    strengths: Array


type ViewResult = Array | tuple[Array, ...] | Pool | Vectors | Candidates


class View(Protocol):
    """Describes the past at each token, with one result or a dict of them."""

    def __call__(self, text: Text, /) -> ViewResult | Mapping[str, ViewResult]: ...


_user_feature_lock = threading.Lock()  # users' features need not be thread-safe


def _call_feature(bound: BoundPlugin[Feature], contexts: Contexts) -> dict[str, Column]:
    loaded = bound.loaded
    lock = nullcontext() if loaded.is_shipped else _user_feature_lock
    with lock, loaded.wrap_plugin_errors(), np.errstate(all="ignore"):
        result = bound.call_plugin(contexts)
        named_values = result if isinstance(result, Mapping) else {loaded.name: result}
        columns = {str(name): np.asarray(item, np.float64) for name, item in named_values.items()}
    if not columns:
        raise HarnessError(f"{loaded.path} returned no columns")
    for name, column in columns.items():
        if column.shape != (len(contexts),):
            raise HarnessError(
                f"{loaded.path}: column '{name}' has shape {column.shape}, not "
                f"({len(contexts)},): return one value for each context"
            )
        if not np.isfinite(column).all():
            raise HarnessError(f"{loaded.path}: column '{name}' has a NaN or infinite value")
    return columns


def _require_batch_independence(
    bound: BoundPlugin[Feature],
    select_contexts: Callable[[Array], Contexts],
    rows: slice,
    columns: Mapping[str, Column],
) -> None:
    """Recompute a sample of `columns` in smaller batches, and require the same values."""
    row_count = rows.stop - rows.start
    sample = np.arange(0, row_count, 1 + row_count // _CONSISTENCY_SAMPLE_ROWS)
    for indices in (*np.array_split(sample, 2), sample[-1:]):
        recomputed = _call_feature(bound, select_contexts(rows.start + indices))
        for name, column in columns.items():
            if name not in recomputed or not np.allclose(
                recomputed[name], column[indices], rtol=1e-5, atol=1e-7
            ):
                raise HarnessError(
                    f"{bound.loaded.path}: column '{name}' changes when the batch is split: "
                    "a feature's value must depend only on its own context"
                )


def _compute_block_length(text: Text, fit_config: Config) -> int:
    """Return `Contexts.block_length`."""
    min_block_count = fit_config.get("min_blocks", _MIN_BLOCKS_PER_FOLD) * fit_config["folds"]
    max_length = fit_config.get("block", _FEATURE_BLOCK_LENGTH)
    return max(1, min(max_length, len(text.tokens) // min_block_count))


class FeatureSet:
    """The feature columns that a config enables: `name` for a plugin, or `name.column`."""

    def __init__(self, names: Sequence[str], registry: Registry, config: Config) -> None:
        self.names = names
        self._fit_config = config["fit"]
        self._selections = []
        self._verified_plugins: set[BoundPlugin[Feature]] = set()
        for name in names:
            plugin_name, _, column_name = name.partition(".")
            bound = BoundPlugin.load(registry, FEATURE, plugin_name, config.get("features", {}))
            self._selections.append((bound, column_name))

    def compute_columns(self, batch: Batch, rows: slice | None = None) -> dict[str, Column]:
        """Return each column for the rows of `batch.table`, except the root.

        The columns are cached in the table, unless `rows` restricts them to a part of it.
        """
        table = batch.table
        column_cache = OnceCache() if rows else table.cache
        rows = rows or slice(1, table.row_count)
        columns = {}
        origins = {"bias": "the gate's constant term"}
        block_length = _compute_block_length(batch.counts.text, self._fit_config)
        select_contexts = partial(Contexts, batch, block_length=block_length)
        for bound, selected_name in self._selections:
            loaded = bound.loaded
            compute = partial(self._compute_plugin_columns, bound, select_contexts, rows)
            available = column_cache.get((FeatureSet.compute_columns, bound, block_length), compute)
            if selected_name and selected_name not in available:
                valid_names = [f"{loaded.name}.{name}" for name in available]
                full_name = f"{loaded.name}.{selected_name}"
                raise make_unknown_name_error("column", full_name, valid_names)
            for name in [selected_name] if selected_name else available:
                if name in origins:
                    raise HarnessError(f"{loaded.path}: column '{name}' repeats {origins[name]}")
                columns[name] = available[name]
                origins[name] = f"a column of {loaded.path}"
        return columns

    def list_column_names(self, counts: IndexedCorpus, depth: int) -> list[str]:
        """Return the keys of `compute_columns`, which the plugins reveal only when they run."""
        return list(self.compute_columns(_make_sample_batch(counts, depth)))

    def require_column_count(self, actual_count: int, fitted_count: int) -> None:
        if actual_count != fitted_count:
            raise HarnessError(
                f"model.features={self.names} gives the gate {actual_count} columns, but it was "
                f"fitted with {fitted_count}: restore the feature files or refit the model"
            )

    def _compute_plugin_columns(
        self, bound: BoundPlugin[Feature], select_contexts: Callable[[Any], Contexts], rows: slice
    ) -> dict[str, Column]:
        columns = _call_feature(bound, select_contexts(rows))
        if bound not in self._verified_plugins and rows.stop - rows.start > 1:
            _require_batch_independence(bound, select_contexts, rows, columns)
            self._verified_plugins.add(bound)
        return columns


# ---- Models --------------------------------------------------------------------------------------

UNDERFLOW_THRESHOLD = 1e-200


class TrainingData(NamedTuple):
    """All the data that a model may use. `valid` is for early stopping, not for gradients.

    Attributes:
        initial_theta: by column name, the weights of a similar linear gate, for a quicker fit.
        optimize: a recipe's own optimiser for the linear gate.
    """

    counts: IndexedCorpus
    fit: list[Batch]
    valid: list[Batch]
    initial_theta: Mapping[str, float] = frozendict()
    optimize: Callable[[LinearObjective], Optimum] | None = None


class Model(ABC):
    """A gate or a baseline: a proper distribution over the next token, given only the past.

    Attributes:
        settings: the schema of the config table that has the plugin's name.
        max_positions: the default of `fit.max_positions`.
        optional_keys: which of the `[model]` keys that plugins add this model supports.
        is_stochastic: whether `fit` depends on `fit.seed`, so that ablations must repeat it.
        notes: what the user should know about the latest fit, such as that it did not converge.
        label, label_note: display text that accompanies every figure of this model.
        history_length: how many earlier tokens of the scored text the model counts, if any.
        lexicon: the `Text.lexicon` that the fitted model gives its views, if any.
        state: everything that `fit` learns. Saving and loading transfer only this.
    """

    settings: ClassVar[Mapping[str, Setting]] = {}
    max_positions: ClassVar[int] = 100_000
    optional_keys: ClassVar[frozenset[str]] = frozenset()
    is_stochastic: ClassVar[bool] = False
    notes: Sequence[str] = ()
    label = ""
    label_note = ""
    history_length = 0
    lexicon: Any = None

    def __init__(self, components: RunComponents) -> None:
        self.components = components
        self.state: dict[str, Array] = {}

    def fit(self, training: TrainingData) -> None:
        """Fill `state`. The default is for a model without parameters."""
        self.state = {}

    @abstractmethod
    def compute_log_probs(self, batch: Batch) -> Array:
        """Return [n]: the natural logarithm of each target's probability."""

    @abstractmethod
    def compute_distributions(self, batch: Batch) -> Array:
        """Return [n, vocab_size]: the probability of every token at each position."""

    def compute_trust(self, batch: Batch) -> Array:
        """Return [depth, n]: each depth's weight relative to the shorter contexts, or NaN."""
        return np.full((batch.depth, len(batch)), np.nan)

    def compute_column_trust(self, columns: Array) -> Array | None:
        """Return [n]: the trust for features [column_count, n], if nothing else determines it."""
        return None

    def get_chain(self) -> BackoffChain | None:
        """Return this model as a backoff chain, if it is one."""
        return None

    def coefficients(self) -> dict[str, Any]:
        """Return readable parameters for the results: at least `theta` and `effects`, or none."""
        return {}

    def explain_token(self, batch: Batch, token: int) -> dict[str, Any]:
        """Return further fields for `explain`, about `token` at the only position of `batch`."""
        return {}

    def extend_corpus(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with any further symbols that this model needs."""
        return corpus

    def build_lexicon(self, text: Text) -> Any:
        """Return the `Text.lexicon` that this model would learn from `text`, if any."""
        return None


class BackoffWeights(NamedTuple):
    """The parameters of a backoff chain over a `ContextTable`.

    q = root[y], then for each counted context c, shortest first: q = direct[c, y] + backoff[c] q.

    Attributes:
        root: [vocab_size].
        direct: [entry_count] one value for each entry of `ContextTable.forward.csr`.
        backoff: [row_count].
    """

    root: Array
    direct: Array
    backoff: Array

    def compute_log_probs(self, batch: Batch) -> Array:
        """Return [n]: ln q of each target. The weights must be those of `batch.table`."""
        rows = batch.table.rows
        return _compute_chain_log_probs(self, rows, batch.target_entries, batch.targets)


@kernel
def apply_backoff(
    probability: float, log_scale: float, backoff: float, direct: float
) -> tuple[float, float]:
    """Return q = direct + backoff * q, with q represented as probability * exp(log_scale).

    `log_scale` is 0 unless repeated backoffs would make `probability` underflow.
    """
    probability *= backoff
    if direct > 0:
        return direct + (probability * math.exp(log_scale) if log_scale else probability), 0.0
    if 0 < probability < UNDERFLOW_THRESHOLD:
        return 1.0, log_scale + math.log(probability)
    return probability, log_scale


@kernel
def _compute_chain_log_probs(
    weights: BackoffWeights, rows: Array, entries: Array, targets: Array
) -> Array:
    """Return [n]: ln q of each target, by the recurrence of `BackoffWeights`.

    For example, root[y] = 0.1, then a context with direct = 0.5 and backoff = 0.25, then one that
    has not seen y, with backoff = 0.4: q = 0.4 * (0.5 + 0.25 * 0.1) = 0.21.

    rows, entries: [depth + 1, n], as `ContextTable.rows` and `Batch.target_entries`. targets: [n].
    """
    log_probs = np.empty(len(targets))
    for i, target in enumerate(targets):
        probability = weights.root[target]
        log_scale = 0.0
        for depth in range(1, len(rows)):
            row = rows[depth, i]
            if row < 0:
                break
            entry = entries[depth, i]
            direct = weights.direct[entry] if entry >= 0 else 0.0
            probability, log_scale = apply_backoff(
                probability, log_scale, weights.backoff[row], direct
            )
        log_probs[i] = log_scale + math.log(probability)
    return log_probs


@kernel
def _compute_chain_distributions(
    weights: BackoffWeights, csr: CsrCounts, backoff_rows: Array, rows: Array
) -> Array:
    """Return [n, vocab_size]: the recurrence of `BackoffWeights` for every token.

    backoff_rows: [row_count]. rows: [n] the longest context of each position.
    """
    distributions = np.zeros((len(rows), len(weights.root)))
    for i, row in enumerate(rows):
        remaining_mass = 1.0
        while row:
            for entry in range(max(0, csr.offsets[row]), csr.offsets[row + 1]):
                index = np.uint32(csr.tokens[entry])
                distributions[i, index] += remaining_mass * weights.direct[entry]
            remaining_mass *= weights.backoff[row]
            row = backoff_rows[row]
        for token in range(len(weights.root)):
            distributions[i, token] += remaining_mass * weights.root[token]
    return distributions


class BackoffChain(Model):
    """A model that is a single chain of backoffs, and can therefore be exported as ARPA."""

    @abstractmethod
    def compute_weights(self, batch: Batch) -> BackoffWeights:
        """Return the weights for the rows and entries of `batch.table.forward`."""

    def get_chain(self) -> BackoffChain:
        return self

    @staticmethod
    def interpolate_counts(counts: DirectionalCounts, trust: Array) -> BackoffWeights:
        """Return the weights of q = w p(y|c) + (1 - w) q. trust: [row_count] w."""
        direct = np.repeat(trust / counts.mass, np.diff(counts.csr.offsets))
        direct *= counts.csr.counts
        return BackoffWeights(counts.root, direct, 1 - trust)

    @staticmethod
    def interpolate_with_uniform(
        table: ContextTable, direct: Array, backoff: Array
    ) -> BackoffWeights:
        """Complete weights whose row 0, the root, backs off to the uniform distribution."""
        csr = table.forward.csr
        root = np.bincount(csr.tokens[: csr.offsets[1]], direct[: csr.offsets[1]], table.vocab_size)
        return BackoffWeights(root + backoff[0] / table.vocab_size, direct, backoff)

    def compute_log_probs(self, batch: Batch) -> Array:
        return self.compute_weights(batch).compute_log_probs(batch)

    def compute_distributions(self, batch: Batch) -> Array:
        weights = self.compute_weights(batch)
        counts = batch.table.forward
        longest_rows = batch.table.rows.max(axis=0)
        return _compute_chain_distributions(weights, counts.csr, counts.backoff_rows, longest_rows)

    def compute_trust(self, batch: Batch) -> Array:
        trust_by_row = np.append(1 - self.compute_weights(batch).backoff, np.nan)  # row -1 is NaN
        return trust_by_row[batch.table.rows[1:]]


# ---- Linear gate ---------------------------------------------------------------------------------

MAX_LOGIT = 30.0  # so that no weight rounds to 0 or 1
MAX_CACHED_POSITIONS = 300_000  # contexts and columns of a longer text are freed after use
_TILE_SIZE = 512  # positions per tile, to fit the L1 cache
_STANDARDIZATION_POSITIONS = 5_000
_CONSTANT_COLUMN_TOLERANCE = 1e-12

_BFGS_MAX_ITERATIONS = 500
_BFGS_TOLERANCE = 1e-9  # of the predicted decrease in the loss
_WARM_START_TOLERANCE = 1e-6
_ARMIJO_FRACTION = 1e-4
_LOSS_ROUNDING_ERROR = 1e-13
_INITIAL_CURVATURE = 1 / 8  # of the loss, per unit of squared logit
_INITIAL_DAMPING = 1e-3


class _GradientBatch(NamedTuple):
    """A batch arranged for the gradient, with positions sorted by descending context length.

    Attributes:
        position_counts: [depth] how many positions have a counted context of each length.
        column_indices: uint32 [depth, n] each context's index in the feature columns.
        frequencies: [depth, n] p(target | context).
        root_probabilities: [n] the root probability of each target.
    """

    position_counts: Array
    column_indices: Array
    frequencies: Array
    root_probabilities: Array


@cache_per_owner
def _arrange_gradient_batch(batch: Batch) -> _GradientBatch:
    counts = batch.table.forward
    is_counted = batch.table.rows[1:] >= 0
    order = np.argsort(-is_counted.sum(axis=0, dtype=np.int8), stable=True)
    rows = batch.table.rows[1:].take(order, axis=1)
    entries = batch.target_entries[1:].take(order, axis=1)
    return _GradientBatch(
        position_counts=is_counted.sum(axis=1),
        column_indices=(rows - 1).view(np.uint32),  # the root has no features
        frequencies=counts.csr.counts[entries] * (entries >= 0) / counts.mass[rows],
        root_probabilities=counts.root[batch.targets[order]],
    )


def apply_sigmoid(logits: Array, max_logit: float = MAX_LOGIT) -> Array:
    """Replace `logits` with their sigmoids, and return them."""
    odds = np.exp(logits.clip(-max_logit, max_logit, out=logits), out=logits)
    return np.divide(odds, odds + 1, out=odds)


def _compute_linear_trust(columns: Array, theta: Array) -> Array:
    """Return [n]: sigmoid(theta . [features, 1]). columns: [column_count, n]."""
    return apply_sigmoid(theta[:-1] @ columns + theta[-1])


@kernel
def _backpropagate(
    batch: _GradientBatch, trust: Array, min_probability: float
) -> tuple[Array, Array]:
    """Run the chain forward, and differentiate -sum(ln q) with respect to each context's logit.

        q_d = q_(d-1) + w_d (p_d - q_(d-1))
        gradient_d = -(1 / q) w_d (p_d - q_(d-1)) product over e >= d of (1 - w_e)

    trust: [context_count] w. Returns q [n], at least `min_probability`, and [context_count]
    gradients.
    """
    probabilities = batch.root_probabilities.copy()
    logit_gradients = np.zeros(len(trust))
    weights = np.empty((MAX_DEPTH, _TILE_SIZE))
    increments = np.empty((MAX_DEPTH, _TILE_SIZE))
    upstream = np.empty(_TILE_SIZE)
    for start in range(0, len(probabilities), _TILE_SIZE):
        tile = probabilities[start : start + _TILE_SIZE]
        for depth, position_count in enumerate(batch.position_counts):
            indices = batch.column_indices[depth, start:]
            frequencies = batch.frequencies[depth, start:]
            for i in range(min(_TILE_SIZE, position_count - start)):
                weights[depth, i] = trust[indices[i]]
                increments[depth, i] = weights[depth, i] * (frequencies[i] - tile[i])
                tile[i] += increments[depth, i]
        for i in range(len(tile)):
            tile[i] = max(tile[i], min_probability)
            upstream[i] = -1 / tile[i]
        for depth in range(len(batch.position_counts) - 1, -1, -1):
            indices = batch.column_indices[depth, start:]
            for i in range(min(_TILE_SIZE, batch.position_counts[depth] - start)):
                upstream[i] *= 1 - weights[depth, i]
                logit_gradients[indices[i]] += upstream[i] * increments[depth, i]
    return probabilities, logit_gradients


class Optimum(NamedTuple):
    point: Array
    step_count: int
    has_converged: bool

    def list_notes(self) -> list[str]:
        return [] if self.has_converged else [f"did not converge in {self.step_count} steps"]


def minimize_bfgs(
    objective: Callable[[Array], tuple[float, Array]],
    point: Array,
    inverse_hessian: Array,
    tolerance: float = _BFGS_TOLERANCE,
) -> Optimum:
    """Minimise `objective`, which returns a loss and its gradient, starting from `point`."""
    loss, gradient = objective(point)
    for step_count in range(_BFGS_MAX_ITERATIONS):
        step = -inverse_hessian @ gradient
        if -step @ gradient < tolerance:
            return Optimum(point, step_count, has_converged=True)
        new_loss, new_gradient = objective(point + step)
        while new_loss > loss + _ARMIJO_FRACTION * (step @ gradient) + _LOSS_ROUNDING_ERROR:
            step /= 2
            new_loss, new_gradient = objective(point + step)
        gradient_change = new_gradient - gradient
        curvature = step @ gradient_change
        if curvature > 0:
            implied_step = inverse_hessian @ gradient_change
            step_weight = (1 + implied_step @ gradient_change / curvature) / 2
            half_update = np.outer(step, step_weight * step - implied_step) / curvature
            inverse_hessian = inverse_hessian + half_update + half_update.T
        point = point + step
        loss = new_loss
        gradient = new_gradient
    return Optimum(point, _BFGS_MAX_ITERATIONS, has_converged=False)


def compute_inverse_deviation(mean: Array, deviation: Array) -> Array:
    """Return 1 / `deviation`, or 0 for a column that is constant up to rounding."""
    is_variable = deviation > _CONSTANT_COLUMN_TOLERANCE * np.abs(mean)
    return 1 / np.where(is_variable, deviation, np.inf)


def make_standardizer(sample: Array) -> Array:
    """Return the matrix that turns weights for standardised columns and a bias into raw ones.

    sample: [column_count, n]. The transpose of the result standardises [columns, 1].
    """
    mean = sample.mean(axis=1)
    scale = compute_inverse_deviation(mean, sample.std(axis=1))
    to_raw_weights = np.diag(np.append(scale, 1.0))
    to_raw_weights[-1, :-1] = -mean * scale
    return to_raw_weights


@limit_blas_threads
def map_feature_rows[R](function: Callable[[slice | None], R], table: ContextTable) -> list[R]:
    """Call `function` with each `rows` for which to compute feature columns in bounded memory."""
    if table.row_count <= MAX_CACHED_POSITIONS:
        return [function(None)]
    return map_in_threads(function, split_range(table.row_count, _ROWS_PER_TASK, start=1))


def _stack_columns(features: FeatureSet, batch: Batch, rows: slice | None = None) -> Array:
    """Return `FeatureSet.compute_columns` as [column_count, row_count]."""
    columns = list(features.compute_columns(batch, rows).values())
    row_count = rows.stop - rows.start if rows else batch.table.row_count - 1
    return np.array(columns).reshape(len(columns), row_count)


class LinearObjective:
    """The linear gate's mean negative log-likelihood over `batches`, as a function of theta.

    Attributes:
        sample: [column_count, sample_size] the columns at the contexts of evenly spaced positions.
    """

    def __init__(self, features: FeatureSet, batches: list[Batch]) -> None:
        def prepare_batch(batch: Batch) -> tuple[Array, _GradientBatch]:
            return _stack_columns(features, batch), _arrange_gradient_batch(batch)

        self._parts = map_in_threads(prepare_batch, batches)
        self.position_count = sum(len(batch) for batch in batches)
        stride = 1 + self.position_count // _STANDARDIZATION_POSITIONS
        samples = []
        for batch, (columns, _) in zip(batches, self._parts, strict=True):
            rows = batch.table.rows[1:, ::stride]
            samples.append(columns[:, rows[rows > 0] - 1])
        sample = np.hstack(samples)
        self.sample = sample if sample.shape[1] else np.zeros((len(sample), 1))
        self.parameter_count = len(sample) + 1

    def evaluate(self, theta: Array, min_probability: float = 1e-300) -> tuple[float, Array]:
        """Return the loss at `theta`, and its gradient."""

        def evaluate_part(part: tuple[Array, _GradientBatch]) -> Array:
            columns, batch = part
            trust = _compute_linear_trust(columns, theta)
            probabilities, logit_gradients = _backpropagate(batch, trust, min_probability)
            loss = -np.log(probabilities).sum()
            return np.append(columns @ logit_gradients, [logit_gradients.sum(), loss])

        means = np.sum(map_in_threads(evaluate_part, self._parts), axis=0) / self.position_count
        return means[-1], means[:-1]


def _fit_theta(objective: LinearObjective, initial_theta: Array | None = None) -> Optimum:
    """Run BFGS on standardised columns, and return the weights for the raw columns.

    A unit normal prior keeps the weights finite on text that is fully predictable.
    """
    sample = objective.sample
    to_raw_weights = make_standardizer(sample)

    def evaluate_standardized(weights: Array) -> tuple[float, Array]:
        loss, gradient = objective.evaluate(to_raw_weights @ weights)
        prior_gradient = weights / objective.position_count
        prior_loss = float(prior_gradient @ weights) / 2
        return loss + prior_loss, gradient @ to_raw_weights + prior_gradient

    inputs = to_raw_weights.T @ np.vstack([sample, np.ones(sample.shape[1])])
    second_moments = inputs @ inputs.T / inputs.shape[1]
    hessian = _INITIAL_CURVATURE * second_moments + _INITIAL_DAMPING * np.eye(len(inputs))
    start = np.zeros(len(hessian))
    tolerance = _BFGS_TOLERANCE
    if initial_theta is not None:
        start, *_ = np.linalg.lstsq(to_raw_weights, initial_theta)
        tolerance = _WARM_START_TOLERANCE
    optimum = minimize_bfgs(evaluate_standardized, start, np.linalg.inv(hessian), tolerance)
    return optimum._replace(point=to_raw_weights @ optimum.point)


class LinearGate(BackoffChain):
    """At each depth, w = sigmoid(theta . [features(c), 1]) and q = w p(y|c) + (1 - w) q."""

    def fit(self, training: TrainingData) -> None:
        objective = LinearObjective(self.components.features, training.fit)
        initial_theta = None
        if training.initial_theta:
            names = [*self.components.list_column_names(), "bias"]
            initial_theta = np.array([training.initial_theta.get(name, 0) for name in names])
        optimize = training.optimize or partial(_fit_theta, initial_theta=initial_theta)
        optimum = optimize(objective)
        self.state = {"theta": optimum.point, "spread": objective.sample.std(axis=1)}
        self.notes = optimum.list_notes()

    def compute_weights(self, batch: Batch) -> BackoffWeights:
        version = (self, self.state["theta"].tobytes())
        compute = partial(self._compute_weights_uncached, batch)
        return batch.cache.get(LinearGate.compute_weights, compute, version)

    def _compute_weights_uncached(self, batch: Batch) -> BackoffWeights:
        trust_parts = map_feature_rows(partial(self._compute_row_trust, batch), batch.table)
        root_trust = np.zeros(1)
        trust = np.concatenate([root_trust, *trust_parts])
        return self.interpolate_counts(batch.table.forward, trust)

    def _compute_row_trust(self, batch: Batch, rows: slice | None) -> Array:
        features = self.components.features
        columns = _stack_columns(features, batch, rows)
        features.require_column_count(len(columns), len(self.state["theta"]) - 1)
        return self.compute_column_trust(columns)

    def compute_column_trust(self, columns: Array) -> Array:
        return _compute_linear_trust(columns, self.state["theta"])

    def coefficients(self) -> dict[str, dict[str, float]]:
        """Return `theta`, for the raw columns, and `effects`: logit per standard deviation."""
        names = self.components.list_column_names()
        theta = self.state["theta"]
        effects = theta[:-1] * self.state["spread"]
        return {
            "theta": dict(zip([*names, "bias"], theta.tolist(), strict=True)),
            "effects": dict(zip(names, effects.tolist(), strict=True)),
        }


# ---- Scores --------------------------------------------------------------------------------------

BOOTSTRAP_BLOCKS = 50
BOOTSTRAP_RESAMPLES = 2_000
_INTERVAL_TAIL_RESAMPLES = BOOTSTRAP_RESAMPLES // 40  # 2.5% on each side


@cache
def draw_bootstrap_counts(block_count: int) -> Array:
    """Return [BOOTSTRAP_RESAMPLES, block_count]: how often each resample draws each block."""
    probabilities = [1 / block_count] * block_count
    return np.random.default_rng(0).multinomial(block_count, probabilities, BOOTSTRAP_RESAMPLES)


def resample_perplexity(losses: Array) -> Array:
    """Return the perplexity of each block-bootstrap resample. Fixed draws make results paired."""
    block_count = min(BOOTSTRAP_BLOCKS, len(losses))
    edges = np.arange(block_count + 1) * len(losses) // block_count
    draw_counts = draw_bootstrap_counts(block_count)
    block_sums = np.add.reduceat(losses, edges[:-1], dtype=np.float64)
    loss_sums = np.einsum("db,b", draw_counts, block_sums)
    position_counts = np.einsum("db,b", draw_counts, np.diff(edges))
    return np.exp(loss_sums / position_counts)


def compute_interval(resamples: Array) -> dict[str, float]:
    ordered = np.sort(resamples)
    return {
        "low": float(ordered[_INTERVAL_TAIL_RESAMPLES]),
        "high": float(ordered[-1 - _INTERVAL_TAIL_RESAMPLES]),
    }


def compute_perplexity_change(
    base_losses: Array, new_losses: Array, is_unknown: Array | None = None
) -> dict[str, Any]:
    """Return the change in perplexity on one text, with a paired 95% interval.

    If some tokens are unknown, `known` is the same for the others.
    """
    position_count = min(len(base_losses), len(new_losses))  # a recipe may skip the first few
    base_losses = base_losses[-position_count:]
    new_losses = new_losses[-position_count:]
    delta = math.exp(new_losses.mean(dtype=float)) - math.exp(base_losses.mean(dtype=float))
    resamples = resample_perplexity(new_losses) - resample_perplexity(base_losses)
    change: dict[str, Any] = {"delta": delta, **compute_interval(resamples)}
    change["positions"] = position_count
    if is_unknown is not None and 0 < is_unknown[-position_count:].mean() < 1:
        is_known = ~is_unknown[-position_count:]
        change["known"] = compute_perplexity_change(base_losses[is_known], new_losses[is_known])
    return change


def _summarize_losses(losses: Array, is_unknown: Array, model: Model) -> dict[str, Any]:
    known_losses = losses[~is_unknown]
    summary = {
        "ppl": math.exp(losses.mean()),
        **compute_interval(resample_perplexity(losses)),
        "bits": float(losses.mean()) / math.log(2),
        "positions": len(losses),
        "unknown": len(losses) - len(known_losses),
        "ppl_known": math.exp(known_losses.mean()) if len(known_losses) else None,
        "label": model.label,
    }
    if model.label_note:
        summary["label_note"] = model.label_note
    return summary


def sum_trust(trust: Array) -> Array:
    """Return [2, depth]: the sum and the number of the non-NaN values of `trust` [depth, n]."""
    return np.array([np.nansum(trust, axis=1), (trust >= 0).sum(axis=1)])


def compute_trust_profile(trust_sums: Iterable[Array]) -> list[float | None]:
    """Return the mean trust at each depth, from the `sum_trust` of each batch."""
    totals, counts = np.sum(list(trust_sums), axis=0).tolist()
    return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def _compare_with_baselines(losses: Mapping[str, Array], is_unknown: Array) -> dict[str, Any]:
    return {
        role: compute_perplexity_change(baseline_losses, losses["gate"], is_unknown)
        for role, baseline_losses in losses.items()
        if role != "gate" and "gate" in losses
    }


class Scores(NamedTuple):
    losses: dict[str, Array]  # by role: [n] the negative log-probability of each target
    trust_profile: list[float | None]  # the gate's mean trust at each depth


# ---- Cross-fitting -------------------------------------------------------------------------------

_MAX_BLOCK_LENGTH = 125_000  # also how many positions a fold usually gives
MIN_WHOLE_DOCUMENTS = 8  # with fewer, folds cut through documents, as a split does
_MIN_FOLDS = 3
_MIN_FOLDS_FOR_TWO_VALID = 10
_MAX_VALID_POSITIONS = 120_000
_MAX_EXCERPT_LENGTH = 500_000
_RUNS_PER_PARTIAL_FOLD = 20
_FIT_BYTES_PER_CONTEXT = 90  # measured
_FIT_MEMORY_MAX_DEPTH = 24  # longer contexts are rarely counted
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2


def _snap_to_documents(edges: Array, text: Text, max_length: float) -> Array:
    """Move each of `edges` to the nearer end of its document, if that is within `max_length`."""
    document_edges = np.append(text.document_starts, len(text.tokens))
    documents = np.searchsorted(text.document_starts, edges, "right") - 1
    starts = document_edges[documents]
    stops = document_edges[documents + 1]
    nearest_edges = np.where(edges - starts < stops - edges, starts, stops)
    return np.unique(np.where(stops - starts <= max_length, nearest_edges, edges))


def _compute_block_starts(text: Text, fit_config: Config, range_count: int, copies: Array) -> Array:
    """Return the start of each block. The blocks have equal amounts of text that is not a copy."""
    copied_counts = np.append(0, np.cumsum(copies[:, 1] - copies[:, 0]))
    original_count = len(text.tokens) - copied_counts[-1]
    fold_length = original_count / fit_config["folds"]
    blocks_per_fold = math.ceil(fold_length / fit_config.get("block", _MAX_BLOCK_LENGTH))
    blocks_per_fold = max(blocks_per_fold, fit_config.get("min_blocks", range_count))
    block_count = min(fit_config["folds"] * blocks_per_fold, original_count)
    edges = np.arange(block_count) * original_count // block_count
    edges += copied_counts[np.searchsorted(copies[:, 0] - copied_counts[:-1], edges)]

    min_document_count = MIN_WHOLE_DOCUMENTS if range_count else _MIN_FOLDS
    if "block" in fit_config or len(text.document_starts) < min_document_count:
        return edges
    snapped_edges = _snap_to_documents(edges, text, 2 * len(text.tokens) / min_document_count)
    return snapped_edges if len(snapped_edges) > _MIN_FOLDS else edges


def assign_folds(text: Text, fit_config: Config, range_count: int, copies: Array) -> list[Fold]:
    """Assign blocks of `text` to folds, round-robin. Any prefix of the result spans the text.

    range_count: `Corpus.heldout_range_count`. A fold has as many blocks, and at least one.
    copies: `Corpus.copies`. A copy belongs to the fold of its source.
    """
    edges = _compute_block_starts(text, fit_config, range_count, copies)
    starts, stops, source_starts = copies.T
    shifts = starts - source_starts
    next_edges = np.append(edges, len(text.tokens))[np.searchsorted(edges, source_starts)]
    copied_edges = np.minimum(next_edges + shifts, stops)
    cuts = np.unique(np.concatenate([edges, starts, stops, copied_edges, [len(text.tokens)]]))
    ranges = np.column_stack([cuts[:-1], cuts[1:]])

    copy_indices = np.searchsorted(stops, cuts[:-1], "right")
    is_copy = np.append(starts, len(text.tokens))[copy_indices] <= cuts[:-1]
    sources = cuts[:-1] - is_copy * np.append(shifts, 0)[copy_indices]
    fold_numbers = (np.searchsorted(edges, sources, "right") - 1) % fit_config["folds"]
    numbers = np.unique(fold_numbers[~is_copy])
    return [
        Fold(ranges[(fold_numbers == number) & ~is_copy], ranges[fold_numbers == number])
        for number in numbers[np.argsort((numbers + 1) * _GOLDEN_RATIO_CONJUGATE % 1)]
    ]


def _subsample_positions(positions: Array, count: int) -> Array:
    """Return `count` of `positions`, in evenly spaced runs of consecutive elements."""
    section_length = math.ceil(len(positions) / _RUNS_PER_PARTIAL_FOLD)
    index_in_section = np.arange(len(positions)) % section_length
    return np.sort(positions[np.argsort(index_in_section, stable=True)[:count]])


def _mask_unseen_tokens(
    excerpt: Text, counts: IndexedCorpus, fold: Fold, min_count: int | Array
) -> Text:
    """Make a token unknown if the text outside `fold` has fewer than `min_count` of it."""
    vocabulary = excerpt.vocabulary
    root, _ = counts.counter.get_roots(estimate_smoothed_root)
    excluded_tokens = counts.text.tokens[fold.mark_excluded(len(counts.text.tokens))]
    id_count = vocabulary.size + 2  # the last two are the sentence start and BOUNDARY
    outside_counts = np.bincount(root.csr.tokens, root.csr.counts, id_count)
    outside_counts -= np.bincount(excluded_tokens[excluded_tokens >= 0], minlength=id_count)
    is_unknown = excerpt.is_target(excerpt.tokens) & (outside_counts < min_count)[excerpt.tokens]
    return replace(excerpt, tokens=np.where(is_unknown, vocabulary.unknown_id, excerpt.tokens))


class Experiment:
    """A recipe: what is counted, fitted and scored. This base class is the cross-fitted recipe.

    One instance serves all the cells of a grid that have the same corpus and recipe.

    Attributes:
        counts_type: the class of `counts`, which is also used to load a saved model.
    """

    counts_type: ClassVar[type[IndexedCorpus]] = IndexedCorpus

    def __init__(self, corpus: Corpus, max_depth: int) -> None:
        self.corpus = corpus
        self.max_depth = max_depth
        self.cache = OnceCache()

    def select_counted_text(self) -> Text:
        """Return the train text, or a prefix of it."""
        return self.corpus.train

    @once_property
    def counts(self) -> IndexedCorpus:
        return self.counts_type.build(self.select_counted_text(), self.max_depth)

    def _make_fold_batch(self, fold: Fold, depth: int, max_positions: int) -> Batch:
        """Return a fold as a text of its own, which has unknown tokens as held-out text would."""
        counts = self.counts
        stride = math.ceil(np.diff(fold.ranges).sum() / max(_MAX_EXCERPT_LENGTH, 2 * max_positions))
        fold = fold._replace(ranges=fold.ranges[::stride])
        excerpt = counts.text.take_excerpt(fold.list_indices())
        if np.any(self.corpus.min_count):
            excerpt = _mask_unseen_tokens(excerpt, counts, fold, self.corpus.min_count)
        positions = excerpt.find_target_positions()
        if len(positions) > max_positions:
            positions = _subsample_positions(positions, max_positions)
        return Batch(counts, excerpt, positions, depth, fold)

    def _take_fold_batches(
        self, folds: list[Fold], depth: int, max_folds: int, max_positions: int
    ) -> list[Batch]:
        """Remove the first of `folds` until a limit is reached, and return a batch for each."""
        fold_limit = min(_MAX_BLOCK_LENGTH, math.ceil(max_positions / 2))  # at least two batches
        fold_limit = max(fold_limit, math.ceil(max_positions / max_folds))
        batches: list[Batch] = []
        while folds and max_positions and len(batches) < max_folds:
            if batch := self._make_fold_batch(folds.pop(0), depth, min(fold_limit, max_positions)):
                batches.append(batch)
                max_positions -= len(batch)
        return batches

    def prepare_training(self, depth: int, fit_config: Config) -> TrainingData:
        """Fit on folds of train. Without a validation text, the first folds are withheld."""
        counts = self.counts
        corpus = self.corpus
        folds = assign_folds(counts.text, fit_config, corpus.heldout_range_count, corpus.copies)
        valid_fold_count = 2 if len(folds) >= _MIN_FOLDS_FOR_TWO_VALID else 1
        valid_batches = self.prepare_valid(depth) or self._take_fold_batches(
            folds, depth, valid_fold_count, _MAX_VALID_POSITIONS
        )
        max_positions = fit_config["max_positions"]
        fit_batches = self._take_fold_batches(folds, depth, max(1, len(folds)), max_positions)
        if not fit_batches:
            raise HarnessError("the corpus is too short to cross-fit: raise fit.folds")

        position_count = sum(len(batch) for batch in fit_batches)
        context_count = position_count * min(depth, _FIT_MEMORY_MAX_DEPTH)
        root_entry_count = len(fit_batches) * counts.text.vocabulary.size
        require_memory(
            _FIT_BYTES_PER_CONTEXT * (context_count + root_entry_count),
            f"fitting on {position_count:,} positions",
            "lower fit.max_positions",
        )
        return TrainingData(counts, fit_batches, valid_batches)

    def prepare_valid(self, depth: int) -> list[Batch]:
        """Return the batches of `corpus.valid`, or none if there is no such text."""
        valid = self.corpus.valid
        if valid is None:
            return []
        return self.counts.make_batches(valid, valid.find_target_positions(), depth)

    def prepare_heldout(self, depth: int) -> list[Batch]:
        heldout = self.corpus.heldout
        return self.counts.make_batches(heldout, heldout.find_target_positions(), depth)

    def fit_model(self, model: Model, training: TrainingData) -> None:
        model.fit(training)

    @classmethod
    def compute_losses(cls, log_probs: Array) -> Array:
        """Convert log-probabilities to the losses that perplexity is computed from."""
        return -log_probs

    def score_batches(self, components: RunComponents, batches: list[Batch]) -> Scores:
        keeps_caches = sum(len(batch) for batch in batches) <= MAX_CACHED_POSITIONS
        gate = components.models.get("gate")
        offsets = np.cumsum([0, *map(len, batches)])
        losses = {role: np.empty(offsets[-1]) for role in components.models}

        def score_batch(index: int) -> Array:
            report_progress("scoring batches", index, len(batches))
            batch = batches[index] if keeps_caches else batches[index].copy_uncached()
            for role, log_probs in components.compute_log_probs(batch).items():
                losses[role][offsets[index] : offsets[index + 1]] = self.compute_losses(log_probs)
            with components.wrap_model_errors("gate"):
                trust = gate.compute_trust(batch) if gate else np.empty((0, 0))
            return sum_trust(trust)

        trust_sums = map_in_threads(score_batch, range(len(batches)))
        return Scores(losses, compute_trust_profile(trust_sums))


# ---- Fire sets -----------------------------------------------------------------------------------

TASKS_PER_THREAD = 4  # balances the load when tasks differ in cost


@kernel
def _prune_candidates(
    tokens: Array,
    fire_counts: Array,
    token_counts: Array,
    candidate_count: int,
    true_positives: float,
    denominator: float,
) -> int:
    """Move the candidates that can raise F1 to the front of the three arrays; return their count.

    A candidate raises F1 if fire_count / token_count > true_positives / denominator. F1 never
    decreases, so a candidate that fails this test also fails it at every later step.
    """
    kept_count = 0
    for i in range(candidate_count):
        tokens[kept_count] = tokens[i]
        fire_counts[kept_count] = fire_counts[i]
        token_counts[kept_count] = token_counts[i]
        kept_count += fire_counts[i] * denominator > true_positives * token_counts[i]
    return kept_count


@kernel
def _select_greedy_tokens(
    fires: SparseCounts, occurrences: Array, totals: Array, selected: Array, features: slice
) -> None:
    """For each feature, add the token that raises F1 the most, until none raises it.

    F1 = 2 * true_positives / denominator, where the denominator is the feature's total plus the
    occurrences of the selected tokens. For example, with a total of 162, a token that fires at 142
    of 145 occurrences gives 284 / 307. Adding one that fires at 20 of 2,227 would give 324 / 2,534,
    so selection stops. The lowest token wins a tie.

    fires: one row per feature, of firing counts by token. occurrences: [vocab_size].
    totals: [feature_count] firing counts. selected: [feature_count, max_tokens] output, prefilled
    with -1. features: the rows to process.
    """
    for feature_id in range(features.start, features.stop):
        start = fires.start[feature_id]
        candidate_count = fires.stop[feature_id] - start
        tokens = np.empty(candidate_count, np.int64)
        fire_counts = np.empty(candidate_count)
        token_counts = np.empty(candidate_count)
        for i in range(candidate_count):
            tokens[i] = fires.tokens[start + i]
            fire_counts[i] = fires.counts[start + i]
            token_counts[i] = occurrences[tokens[i]]

        true_positives = 0.0
        denominator = float(totals[feature_id])
        for step in range(selected.shape[1]):
            if step & (step - 1) == 0:  # prune at steps 0, 1, 2, 4, 8, ...
                candidate_count = _prune_candidates(
                    tokens, fire_counts, token_counts, candidate_count, true_positives, denominator
                )
            best = -1
            best_score = true_positives / denominator
            for i in range(candidate_count):
                score = (true_positives + fire_counts[i]) / (denominator + token_counts[i])
                if score > best_score or (
                    score == best_score and best >= 0 and tokens[i] < tokens[best]
                ):
                    best = i
                    best_score = score
            if best < 0:
                break
            selected[feature_id, step] = tokens[best]
            true_positives += fire_counts[best]
            denominator += token_counts[best]
            fire_counts[best] = 0  # a selected token cannot raise F1 again


def select_fire_sets(
    fires: SparseCounts, occurrences: Array, totals: Array, max_tokens: int
) -> Array:
    """Return [feature_count, width]: each feature's tokens in selection order, padded with -1."""
    width = min(max_tokens, (fires.stop - fires.start).max(initial=0))
    selected = np.full((len(totals), width), -1, np.int32)
    features_per_task = 1 + len(totals) // (TASKS_PER_THREAD * THREAD_COUNT)
    select = partial(_select_greedy_tokens, fires, occurrences, totals, selected)
    map_in_threads(select, split_range(len(totals), features_per_task))
    return selected


def choose_fire_set(
    token_stats: Iterable[Mapping[str, Any]], total_firings: int, max_tokens: int = 50
) -> list[Any]:
    """Return the tokens that greedy F1 selects, in order. Earlier tokens win ties.

    Each element of `token_stats` has the keys `token`, `fires` and `occurrences`:

    >>> frequent = {"token": " the", "fires": 20, "occurrences": 2227}
    >>> choose_fire_set([frequent, {"token": " London", "fires": 142, "occurrences": 145}], 162)
    [' London']
    """
    stats = list(token_stats)
    for index, stat in enumerate(stats):
        if missing_keys := {"token", "fires", "occurrences"} - stat.keys():
            raise HarnessError(f"token_stats[{index}] has no '{min(missing_keys)}'")
        if not 0 <= stat["fires"] <= stat["occurrences"] or stat["fires"] % 1:
            raise HarnessError(f"token_stats[{index}] needs integers 0 <= fires <= occurrences")
    Setting(float, low=0, high=2**53).check("total_firings", float(total_firings))
    if not total_firings or max_tokens <= 0:
        return []
    fires = SparseCounts(
        start=np.array([0]),
        stop=np.array([len(stats)]),
        tokens=np.arange(len(stats)),
        counts=np.array([stat["fires"] for stat in stats], np.int64),
    )
    occurrences = np.array([stat["occurrences"] for stat in stats], np.int64)
    [selected] = select_fire_sets(fires, occurrences, np.array([int(total_firings)]), max_tokens)
    return [stats[index]["token"] for index in selected if index >= 0]


# ==================================================================================================
# The method ends here. The rest finds plugins, reads configs and text, and runs the cells.
# ==================================================================================================


# ---- Output files --------------------------------------------------------------------------------

STANDARD_STREAM = Path("-")
_DESCRIPTOR_PATH = re.compile(r"/dev/(stdin|stdout|stderr|fd/\d+)")
_TERMINATION_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")

_partial_paths: set[Path] = set()
_partial_paths_lock = threading.RLock()


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str | None:
    """Return the SHA-256 of the file at `path`, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _delete_partial_files_and_exit(signal_number: int, _frame: object) -> None:
    with _partial_paths_lock:
        for path in _partial_paths:
            path.unlink(missing_ok=True)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)


@contextmanager
def delete_partial_files_on_signal() -> Iterator[None]:
    """Handle the signals that would terminate the process without unwinding the stack.

    The handlers cover the files of all threads, but only the main thread can install them. They
    are temporary because Python runs a handler only after the current kernel returns.
    """
    signal_numbers = []
    if threading.current_thread() is threading.main_thread():
        signal_numbers = [
            number
            for number in signal.Signals
            if number.name in _TERMINATION_SIGNALS and signal.getsignal(number) == signal.SIG_DFL
        ]
    for number in signal_numbers:
        signal.signal(number, _delete_partial_files_and_exit)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def is_stream(path: Path) -> bool:
    """Return whether `path` is `-`, a named pipe, a device or an open file descriptor."""
    is_descriptor = _DESCRIPTOR_PATH.fullmatch(path.as_posix()) is not None
    return path == STANDARD_STREAM or is_descriptor or path.is_fifo() or path.is_char_device()


@contextmanager
def _open_replacement(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    with delete_partial_files_on_signal():
        try:
            with _partial_paths_lock:
                _partial_paths.add(partial_path)
                file = partial_path.open("w+b")
            with file:
                if path.exists():
                    shutil.copymode(path, partial_path)
                yield file
            partial_path.replace(path)
        finally:
            with _partial_paths_lock:
                _partial_paths.discard(partial_path)
                partial_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for binary writing, so that readers see the old content or all of the new.

    A symbolic link is followed. Standard output (`-`), pipes and devices are written directly.
    """
    opener: AbstractContextManager[IO[bytes]]
    try:
        if path == STANDARD_STREAM:
            opener = nullcontext(sys.stdout.buffer)
        elif is_stream(path):
            opener = path.open("ab")
        else:
            opener = _open_replacement(path.resolve())
        with opener as file:
            yield file
            file.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror or error}") from error


def write_bytes(path: Path, data: bytes) -> None:
    with open_atomic(path) as file:
        file.write(data)


# ---- Source files --------------------------------------------------------------------------------

PLUGIN_ROOT = ROOT / "plugins"
_MARK_NAMES = ("feature", "plugin")


class _Import(NamedTuple):
    level: int  # the number of leading dots
    parts: tuple[str, ...]  # the dotted name; the last part may be an attribute


class _ParsedSource(NamedTuple):
    imports: list[_Import]
    marks: list[tuple[str, str]]  # (plugin kind, name of the marked module attribute)


def _iterate_statements(node: ast.AST, enter_definitions: bool) -> Iterator[ast.stmt]:
    """Yield the statements nested in `node`, optionally including function and class bodies."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        is_definition = isinstance(child, ast.FunctionDef | ast.ClassDef)
        if not isinstance(child, ast.expr) and (enter_definitions or not is_definition):
            yield from _iterate_statements(child, enter_definitions)


def _find_mark_aliases(statements: Iterable[ast.stmt]) -> dict[str, str]:
    """Map each expression that refers to `harness.feature` or `harness.plugin` to that name."""
    aliases: dict[str, str] = {}
    for statement in statements:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                if alias.name.partition(".")[0] == "harness":
                    module_name = alias.asname or "harness"
                    aliases |= {f"{module_name}.{name}": name for name in _MARK_NAMES}
        elif isinstance(statement, ast.ImportFrom) and statement.module == "harness":
            for alias in statement.names:
                if alias.name == "*":
                    aliases |= {name: name for name in _MARK_NAMES}
                elif alias.name in _MARK_NAMES:
                    aliases[alias.asname or alias.name] = alias.name
    return aliases


def _get_marked_kind(decorator: ast.expr, aliases: Mapping[str, str]) -> str | None:
    """Return the plugin kind that `decorator` declares, or None if it is not a mark."""
    match decorator:
        case ast.Name() | ast.Attribute() if aliases.get(ast.unparse(decorator)) == "feature":
            return "feature"
        case ast.Call(function, [ast.Constant(str(kind))]) | ast.Call(
            function, [], [ast.keyword("kind", ast.Constant(str(kind)))]
        ) if aliases.get(ast.unparse(function)) == "plugin":
            return kind
    return None


@cache
def _parse_source(source: bytes) -> _ParsedSource:
    """Find a module's imports and plugin marks without executing it. Raises SyntaxError."""
    tree = ast.parse(source)
    statements = list(_iterate_statements(tree, enter_definitions=True))
    imports = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            imports += [_Import(0, tuple(alias.name.split("."))) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            package = statement.module.split(".") if statement.module else []
            imports += [_Import(statement.level, (*package, item.name)) for item in statement.names]

    aliases = _find_mark_aliases(statements)
    marks = []
    for statement in _iterate_statements(tree, enter_definitions=False):
        match statement:
            case ast.FunctionDef() | ast.ClassDef():
                name = statement.name
                decorators = statement.decorator_list
            case ast.Assign([ast.Name(name)], ast.Call(decorator)):  # name = feature(function)
                decorators = [decorator]
            case _:
                continue
        kinds = (_get_marked_kind(decorator, aliases) for decorator in decorators)
        marks += [(kind, name) for kind in kinds if kind]
    return _ParsedSource(imports, marks)


def _is_library_source(path: Path) -> bool:
    """Return whether `path` is in a subdirectory of `plugins/`, which Python imports only once."""
    return os.path.dirname(path).startswith(f"{PLUGIN_ROOT}{os.sep}")


def _is_installed_file(path: Path) -> bool:
    """Return whether `path` belongs to the standard library or to an installed package."""
    if path.is_relative_to(Path(os.__file__).parent):
        return True
    return any(part.endswith(("-packages", ".dist-info", ".egg-info")) for part in path.parts)


def _resolve_import(importer: Path, statement: _Import) -> Iterator[Path]:
    """Yield the files that an import in `importer` loads, except for installed packages."""
    parts = statement.parts
    if statement.level:
        directories = list(importer.parents[statement.level - 1 : statement.level])
    elif parts[0] == "harness":
        directories = [ROOT] if len(parts) > 2 else []
        parts = parts[1:]
    elif _is_library_source(importer) or parts[0] in (*sys.stdlib_module_names, "numpy", "numba"):
        directories = []
    else:
        search_path = (Path(entry).absolute() for entry in sys.path)
        directories = [entry for entry in search_path if not _is_installed_file(entry)]
    for directory in directories:
        for length in range(1, len(parts) + 1):
            module_path = directory.joinpath(*parts[:length])
            candidates = (module_path.with_suffix(".py"), module_path / "__init__.py")
            yield from filter(Path.is_file, candidates)


def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """Return the content of `path`, and the files that it imports directly."""
    source = path.read_bytes()
    header, _, body = source.partition(b"\n\n\n")
    has_imports_first = _is_library_source(path) and b"import " not in body
    imports = []
    with suppress(SyntaxError):  # it is reported when the module is executed
        imports = _parse_source(header if has_imports_first else source).imports
    return source, [file for statement in imports for file in _resolve_import(path, statement)]


# A library module is hashed as it was first read, which is the version that this process runs.
_read_library_module = cache(_read_module)


def _read_plugin_sources(path: Path) -> dict[Path, bytes]:
    """Return the content of `path` and of every file that it imports, directly or indirectly."""
    sources = {}
    pending_paths = [path]
    for file in pending_paths:
        if file not in sources:
            read = _read_library_module if _is_library_source(file) else _read_module
            sources[file], imported_paths = read(file)
            pending_paths += imported_paths
    return sources


def _hash_sources(sources: Mapping[Path, bytes]) -> str:
    return compute_sha256(b"".join(sources.values()))


def hash_module_sources(path: Path) -> str:
    """Return a hash of `path` and of every file that it imports."""
    return _hash_sources(_read_plugin_sources(path))


# ---- Compile cache -------------------------------------------------------------------------------

_import_lock = threading.RLock()  # guards `numba.config` and the user packages


def get_user_cache_directory() -> Path:
    base_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base_directory) / "harness"


@cache
def _find_compile_cache_root(source_directory: Path) -> Path | None:
    """Return the first writable cache location."""
    candidates = [source_directory / "__pycache__", get_user_cache_directory()]
    if configured_directory := os.environ.get("NUMBA_CACHE_DIR"):
        candidates.insert(0, Path(configured_directory).absolute())
    for candidate in candidates:
        root = candidate / "kernels"
        with suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
            return root
    return None


class _NullCacheLocator:
    """A Numba cache locator without storage. Without one, `cache=True` raises an exception."""

    @classmethod
    def from_function(cls, _function: object, _file_name: str) -> Self:
        return cls()

    def ensure_cache_path(self) -> None:
        raise PermissionError("no cache directory is writable")

    def get_cache_path(self) -> str:
        return os.devnull

    def get_source_stamp(self) -> None:
        return None

    def get_disambiguator(self) -> str:
        return ""


@contextmanager
def _use_compile_cache(source_path: Path, *identity: str) -> Iterator[None]:
    """Give the functions that are decorated in this block a cache directory for `identity`.

    Numba invalidates a cache entry only when the function's own file changes. `identity` covers
    the rest: the module name, and the hashes of the files that it imports or reads.
    """
    key = compute_sha256(repr((ENGINE_SHA256, numba.config.BOUNDSCHECK, identity)).encode())
    if root := _find_compile_cache_root(source_path.parent):
        option = "CACHE_DIR"
        value = str(root / f"{source_path.stem}-{key[:16]}")
    else:
        option = "CACHE_LOCATOR_CLASSES"
        value = f"{__name__}.{_NullCacheLocator.__name__}"
    with _import_lock:
        previous_value = getattr(numba.config, option)
        setattr(numba.config, option, value)
        try:
            yield
        finally:
            setattr(numba.config, option, previous_value)


class _RecoveringCache:
    """Wraps a function's Numba cache, so that a corrupt or unwritable entry is a cache miss."""

    def __init__(self, numba_cache: Any) -> None:
        self._numba_cache = numba_cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numba_cache, name)

    def load_overload(self, signature: object, context: object) -> object:
        try:  # unlike the public method, this does not import the whole compiler
            rtsys.initialize(context)
            return self._numba_cache._load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self._numba_cache.flush()
            return None

    def save_overload(self, signature: object, compile_result: object) -> None:
        with suppress(OSError):
            self._numba_cache.save_overload(signature, compile_result)


def _enable_compile_cache(dispatcher: Any) -> None:
    dispatcher.enable_caching()
    dispatcher._cache = _RecoveringCache(dispatcher._cache)


def _cache_kernel(dispatcher: Any) -> None:
    path = Path(inspect.getfile(inspect.unwrap(dispatcher))).resolve()
    if is_jitted(dispatcher) and path.is_file():
        source_hash = "" if dispatcher.__module__ == __name__ else hash_module_sources(path)
        with _use_compile_cache(path, dispatcher.__module__, source_hash):
            _enable_compile_cache(dispatcher)


for _engine_kernel in filter(is_jitted, list(globals().values())):
    _cache_kernel(_engine_kernel)


# ---- Plugin registry -----------------------------------------------------------------------------

_USER_PACKAGE_PREFIX = "harness_user_"
_find_possible_mark = cache(
    re.compile(rb"@[\w.]*feature\b|\b(?:plugin|feature)\s*(?:\(|as\b)").search
)


def plugin[T](kind: str) -> Callable[[T], T]:
    """Mark the one object that a file provides as a plugin of `kind`.

    The registry finds the mark by parsing the file, so `kind` must be a string literal. The
    plugin's name is the file's stem, without a `_KIND` suffix.
    """

    def mark(value: T) -> T:
        if isinstance(value, FunctionType):  # tells a view from a feature where there is no file
            vars(value)["plugin_kind"] = kind
        return value

    return mark


def feature[F: Feature](function: F) -> F:
    """Mark a gate feature: a function from `Contexts` to a column, or to a dict of columns."""
    return function


def _list_keyword_parameters(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [item for item in signature.parameters.values() if item.kind is item.KEYWORD_ONLY]


@dataclass(frozen=True)
class PluginKind[T]:
    """A category of plugin.

    Attributes:
        name: the argument of `@plugin`.
        directory: where the shipped plugins are, relative to ROOT.
        protocol: what the marked object must implement.
        user_directory: where users' plugins are, relative to the working directory.
    """

    name: str
    directory: str
    protocol: type
    user_directory: str = "plugins"

    def check_protocol(self, value: object) -> None:
        """Raise TypeError unless `value` implements `protocol`."""
        protocol = self.protocol
        if protocol is click.Command:
            if not isinstance(value, protocol):
                raise TypeError(f"a {self.name} must be a click command, not {value!r}")
        elif not is_protocol(protocol):
            if not (isinstance(value, type) and issubclass(value, protocol)):
                raise TypeError(f"a {self.name} must be a subclass of {protocol.__name__}")
            if missing_names := sorted(getattr(value, "__abstractmethods__", ())):
                raise TypeError(f"{value.__name__} must implement {', '.join(missing_names)}")
        elif get_protocol_members(protocol) == {"__call__"}:
            self._check_signature(value, protocol.__call__, f"a {self.name}", is_method=False)
        else:
            for name in sorted(get_protocol_members(protocol)):
                method = getattr(value, name, None)
                self._check_signature(method, getattr(protocol, name), f"method {name}", True)

    @staticmethod
    def _check_signature(function: Any, declaration: Any, subject: str, is_method: bool) -> None:
        code = declaration.__code__
        parameter_names = code.co_varnames[: code.co_argcount]
        if not is_method:
            parameter_names = parameter_names[1:]
        try:
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
            keyword_names = [item.name for item in _list_keyword_parameters(signature)]
            signature.bind(*parameter_names, **dict.fromkeys(keyword_names))
        except TypeError as error:
            expected = ", ".join(parameter_names)
            raise TypeError(f"{subject} must be callable with ({expected}): {error}") from error


class Output(Protocol):
    """Writes files into the directory of a fitted cell."""

    def __call__(
        self, components: RunComponents, experiment: Experiment, directory: Path, /
    ) -> None: ...


FEATURE = PluginKind[Feature]("feature", "features", Feature, user_directory="features")
VIEW = PluginKind[View]("view", "plugins/views", View)
MODEL = PluginKind[type[Model]]("model", "plugins/models", Model)
RECIPE = PluginKind[type[Experiment]]("recipe", "plugins/recipes", Experiment)
UNIT = PluginKind[type[Unit]]("unit", "plugins/corpora/units", Unit)
OUTPUT = PluginKind[Output]("output", "plugins/outputs", Output)


class PluginLocation(NamedTuple):
    path: Path
    package_root: Path  # relative imports cannot leave this directory


_opened_files: ContextVar[dict[str, bool] | None] = ContextVar("opened_files", default=None)


def _record_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    """Audit hook: record each file that plugin code opens, and whether it was written."""
    if event != "open":
        return
    opened_files = _opened_files.get()
    name, _, flags = arguments
    if opened_files is not None and not isinstance(name, int):
        path = os.path.abspath(os.fsdecode(name))
        is_written = bool(flags & (os.O_WRONLY | os.O_RDWR))
        opened_files[path] = opened_files.get(path, False) or is_written


def _is_data_file(path: Path) -> bool:
    if path.suffix in (".py", ".pyc", ".nbi", ".nbc") or path.parts[1] in ("dev", "proc", "sys"):
        return False
    return path.is_file() and not _is_installed_file(path)


@dataclass(eq=False)
class Plugin[T]:
    """A loaded plugin.

    Attributes:
        value: the marked object.
        sources: the content of its file, and of every file that it imports.
        data_hashes: the SHA-256 of each other file that its code has read so far. A path under
            `location.package_root` is relative to that directory.
    """

    kind: PluginKind[T]
    name: str
    location: PluginLocation
    sources: dict[Path, bytes]
    data_hashes: dict[str, str | None] = field(default_factory=dict)
    value: T = field(init=False)

    @property
    def path(self) -> Path:
        return self.location.path

    @property
    def key(self) -> str:
        return f"{self.kind.name} {self.name}"

    @cached_property
    def is_library(self) -> bool:
        return _is_library_source(self.path)

    @cached_property
    def is_shipped(self) -> bool:
        return self.path.parent == ROOT / self.kind.directory

    @property
    def is_inline(self) -> bool:
        """Whether this is a function that the config contains, which has no file."""
        return not self.sources

    @property
    def source_hash(self) -> str:
        return _hash_sources(self.sources)

    def find_changed_data_files(self, data_hashes: Mapping[str, str | None]) -> list[Path]:
        """Return the files in `data_hashes` whose content is now different, or missing."""
        expected = {self.location.package_root / name: sha for name, sha in data_hashes.items()}
        return [path for path, sha256 in expected.items() if hash_file(path) != sha256]

    @contextmanager
    def wrap_plugin_errors(self) -> Iterator[None]:
        """Run this plugin's code: name its file in exceptions, and record the files it reads."""
        opened_files: dict[str, bool] = {}
        token = _opened_files.set(None if self.is_library else opened_files)
        try:
            yield
        except HarnessError, MemoryError:
            raise
        except Exception as error:
            raise HarnessError(f"{self.path}: {type(error).__name__}: {error}") from error
        finally:
            _opened_files.reset(token)
        for name, is_written in opened_files.items():
            if not is_written and _is_data_file(Path(name)):
                self._record_data_file(Path(name))

    def _record_data_file(self, path: Path) -> None:
        root = self.location.package_root
        name = str(path.relative_to(root) if path.is_relative_to(root) else path)
        if name not in self.data_hashes:
            self.data_hashes[name] = hash_file(path)


class _UserModuleLoader(SourceFileLoader):
    """Imports users' modules, without the bytecode cache, which misses edits within a second."""

    @classmethod
    def find_spec(
        cls, name: str, search_path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_USER_PACKAGE_PREFIX) or not search_path:
            return None
        return FileFinder(search_path[0], (cls, [".py"])).find_spec(name)

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        with _use_compile_cache(Path(self.path), module.__name__):
            super().exec_module(module)


@cache
def _install_import_hooks() -> None:
    sys.meta_path.insert(0, _UserModuleLoader)
    sys.addaudithook(_record_opened_file)


def _import_user_module(loaded: Plugin[Any], module_name: str) -> ModuleType:
    """Execute a plugin in a new package, whose name depends on its location and its sources."""
    _install_import_hooks()
    identity = compute_sha256(repr((loaded.location, loaded.source_hash)).encode())
    package_name = _USER_PACKAGE_PREFIX + identity[:16]
    for name in list(sys.modules):
        if name.startswith(package_name):
            del sys.modules[name]
    spec = ModuleSpec(package_name, None, is_package=True)
    spec.submodule_search_locations = [str(loaded.location.package_root)]
    sys.modules[package_name] = module_from_spec(spec)
    with loaded.wrap_plugin_errors():
        module = import_module(f"{package_name}.{module_name}")

    # The import may have extended `sys.path` or read data, which compiled functions can embed.
    loaded.sources = _read_plugin_sources(loaded.path)
    package = [item for name, item in list(sys.modules.items()) if name.startswith(package_name)]
    identity = repr((package_name, loaded.source_hash, loaded.data_hashes))
    with _use_compile_cache(loaded.path, identity):
        for value in itertools.chain.from_iterable(vars(item).values() for item in package):
            is_own_function = is_jitted(value) and value.__module__.startswith(package_name)
            if is_own_function and value.stats.cache_path:
                _enable_compile_cache(value)
    return module


def _unload_changed_modules(old: Mapping[Path, bytes], new: Mapping[Path, bytes]) -> None:
    """Remove a plugin's local dependencies from `sys.modules` if any of them was edited."""
    if old == new:
        return
    file_names = {str(path) for path in old if not path.is_relative_to(PLUGIN_ROOT)}
    for name, module in list(sys.modules.items()):
        file_name = inspect.getattr_static(module, "__file__", None)
        if file_name in file_names and not name.startswith((_USER_PACKAGE_PREFIX, "__main__")):
            del sys.modules[name]


_loaded_plugins: dict[tuple[str, PluginLocation], Plugin[Any]] = {}


def _load_plugin[T](kind: PluginKind[T], name: str, location: PluginLocation) -> Plugin[T]:
    """Import a plugin, unless it is already loaded and its sources and data are unchanged."""
    sources = _read_plugin_sources(location.path)
    if previous := _loaded_plugins.get((kind.name, location)):
        has_same_data = not previous.find_changed_data_files(previous.data_hashes)
        if previous.sources == sources and has_same_data:
            return previous
        _unload_changed_modules(previous.sources, sources)

    loaded = Plugin(kind, name, location, sources)
    with loaded.wrap_plugin_errors():
        marks = _parse_source(sources[location.path]).marks
    marked_names = {attribute for marked_kind, attribute in marks if marked_kind == kind.name}
    if len(marked_names) != 1:
        raise HarnessError(
            f"{location.path} must mark exactly one {kind.name}, and marks {len(marked_names)}"
        )
    relative_path = location.path.relative_to(location.package_root)
    module_name = ".".join(relative_path.with_suffix("").parts)
    if loaded.is_library:
        module = import_module(f"harness.plugins.{module_name}")
    else:
        with _import_lock:
            module = _import_user_module(loaded, module_name)
    with loaded.wrap_plugin_errors():
        loaded.value = getattr(module, marked_names.pop())
        kind.check_protocol(loaded.value)
    _loaded_plugins[kind.name, location] = loaded
    return loaded


def _has_mark(path: Path, kind: PluginKind[Any]) -> bool:
    """Return whether the file marks a plugin of `kind`, or has a syntax error and appears to."""
    try:
        source = path.read_bytes()
    except OSError:  # for example, a dangling symbolic link
        return False
    if not _find_possible_mark(source):
        return False
    try:
        return any(marked_kind == kind.name for marked_kind, _ in _parse_source(source).marks)
    except SyntaxError:
        return b"harness" in source and kind.name.encode() in source


def _wrap_function[T](kind: PluginKind[T], name: str, function: T) -> Plugin[T]:
    loaded = Plugin(kind, name, PluginLocation(Path(f"<function {name}>"), Path.cwd()), {})
    loaded.value = function
    with loaded.wrap_plugin_errors():
        kind.check_protocol(function)
    return loaded


class Registry:
    """Finds plugins in `directories`, then in the working directory, then among the shipped ones.

    Attributes:
        overrides: by `Plugin.key`, locations that take precedence over the search.
        functions: by `Plugin.key`, inline plugins, which take precedence too.
        loaded: by `Plugin.key`, the plugins that this registry has loaded.
        shadowing_files: by `Plugin.key`, each loaded user file that replaces a shipped plugin.
    """

    def __init__(
        self,
        directories: Iterable[str | Path] = (),
        overrides: Mapping[str, PluginLocation] = frozendict(),
        functions: Mapping[str, Any] = frozendict(),
    ) -> None:
        self.functions = functions
        self.directories = [Path(directory).resolve() for directory in directories]
        self.overrides = overrides
        self.loaded: dict[str, Plugin[Any]] = {}
        self.shadowing_files: dict[str, str] = {}
        self.cache = OnceCache()
        for directory in self.directories:
            if not directory.is_dir():
                raise HarnessError(f"plugins.folders: {directory} is not a directory")

    def _list_search_directories(self, kind: PluginKind[Any]) -> list[Path]:
        directories = [
            *self.directories,
            (Path.cwd() / kind.user_directory).resolve(),
            ROOT / kind.user_directory,
            ROOT / kind.directory,
        ]
        return list(dict.fromkeys(directories))

    @cache_per_owner
    def _find_candidates(self, kind: PluginKind[Any]) -> dict[str, list[Path]]:
        """Return the files that define each plugin name, highest precedence first."""
        candidates = defaultdict(list)
        for directory in self._list_search_directories(kind):
            for path in sorted(directory.glob("[!_.]*.py")):
                is_shipped = _is_library_source(path) and directory == ROOT / kind.directory
                if is_shipped or _has_mark(path, kind):
                    suffix = "" if kind is FEATURE else f"_{kind.name}"
                    candidates[path.stem.removesuffix(suffix)].append(path)
        return dict(candidates)

    def find_plugins(self, kind: PluginKind[Any]) -> dict[str, Path]:
        """Return the file of each plugin of `kind` by name, without importing any."""
        return {name: paths[0] for name, paths in self._find_candidates(kind).items()}

    def _locate_plugin(self, kind: PluginKind[Any], name: str) -> PluginLocation:
        candidates = self._find_candidates(kind)
        if name not in candidates:
            for directory in self._list_search_directories(kind):
                path = directory / f"{name}.py"
                if not path.is_relative_to(PLUGIN_ROOT) and path.is_file():
                    mark = "feature" if kind is FEATURE else f'plugin("{kind.name}")'
                    raise HarnessError(f"{path} marks no {kind.name}: add @harness.{mark}")
            raise make_unknown_name_error(kind.name, name, candidates)

        path, *shadowed_paths = candidates[name]
        for shadowed_path in shadowed_paths:
            if shadowed_path.parent == path.parent:
                raise HarnessError(f"{path} and {shadowed_path} both define {kind.name} '{name}'")
            if shadowed_path.parent != ROOT / kind.directory:
                continue
            if hash_module_sources(path) == hash_module_sources(shadowed_path):
                path = shadowed_path  # an installed harness that is run in its own checkout
            else:
                self.shadowing_files[f"{kind.name} {name}"] = str(path)
        return PluginLocation(path, PLUGIN_ROOT if _is_library_source(path) else path.parent)

    def load[T](self, kind: PluginKind[T], name: str) -> Plugin[T]:
        key = f"{kind.name} {name}"
        if key not in self.loaded and key in self.functions:
            self.loaded[key] = _wrap_function(kind, name, self.functions[key])
        elif key not in self.loaded:
            location = self.overrides.get(key) or self._locate_plugin(kind, name)
            self.loaded[key] = _load_plugin(kind, name, location)
        return self.loaded[key]

    def list_names(self, kind: PluginKind[Any]) -> list[str]:
        """Return the sorted names of the files and the inline functions of `kind`."""
        split_keys = (key.split(" ", 1) for key in self.functions)
        function_names = {name for kind_name, name in split_keys if kind_name == kind.name}
        return sorted(function_names | self.find_plugins(kind).keys())

    def require_plugin_files(self, purpose: str) -> None:
        """Raise HarnessError if a loaded plugin is an inline function."""
        for loaded in self.loaded.values():
            if loaded.is_inline:
                mark = "feature" if loaded.kind is FEATURE else f'plugin("{loaded.kind.name}")'
                raise HarnessError(
                    f"{purpose} needs the {loaded.key} in a file: put the function, with its "
                    f"imports and @harness.{mark}, in {loaded.kind.user_directory}/{loaded.name}.py"
                    f', and name it "{loaded.name}" in the config'
                )

    def get_data_hashes(self) -> dict[str, dict[str, str | None]]:
        """Return `Plugin.data_hashes` by `Plugin.key`, for the plugins that have read a file."""
        return {key: item.data_hashes for key, item in self.loaded.items() if item.data_hashes}

    def find_changed_data_files(
        self, data_hashes: Mapping[str, Mapping[str, str | None]]
    ) -> list[Path]:
        """Return the files that differ from an earlier result of `get_data_hashes`."""
        return [
            path
            for key, loaded in self.loaded.items()
            for path in loaded.find_changed_data_files(data_hashes.get(key, {}))
        ]


class BoundPlugin[T](NamedTuple):
    """A plugin with its keyword arguments, which are JSON so that this can be a cache key."""

    loaded: Plugin[T]
    arguments_json: str

    @classmethod
    def load(cls, registry: Registry, kind: PluginKind[T], name: str, tables: Config) -> Self:
        """`tables` has the arguments by plugin name, as `[features]` does."""
        return cls(registry.load(kind, name), json.dumps(tables.get(name, {})))

    def call_plugin(self, subject: object) -> Any:
        return cast(Any, self.loaded.value)(subject, **json.loads(self.arguments_json))


# ---- Config --------------------------------------------------------------------------------------

MAX_GRID_CELLS = 1_000
DEFAULTS_FILE = PLUGIN_ROOT / "defaults.toml"

type ConfigSource = str | Path | Config  # a TOML file, or its content as a dict


class PathOrName(str):
    """The kind of a setting that is a path if such a file exists, and otherwise a name."""


class InlineValue(str):
    """A function or a text in a config. It is stored as its label, so `value` is then lost."""

    value: Any

    @classmethod
    def from_value(cls, label: str, value: Any) -> Self:
        wrapped = cls(label)
        wrapped.value = value
        return wrapped

    def __deepcopy__(self, _memo: object) -> Self:
        return self


class Setting(NamedTuple):
    """The type and constraints of one config key.

    Attributes:
        kind: the value's type. `Path` accepts a string, and `float` also accepts an int.
        default: the value if the key is absent; with None, the key stays absent.
        choices: the valid strings, if restricted.
        low, high: the inclusive range of a number.
        many: whether the value is a list. A single value is then read as a list of one.
    """

    kind: type
    default: Any = None
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    many: bool = False

    def check(self, key: str, value: Any) -> Any:
        """Return `value`, as a list if `many`. Raise HarnessError, naming `key`, if invalid."""
        if self.many:
            item_setting = self._replace(many=False)
            items = value if type(value) is list else [value]
            return [item_setting.check(key, item) for item in items]
        value_type: Any = str if self.kind in (Path, PathOrName) else self.kind
        actual_type = str if isinstance(value, InlineValue) else type(value)
        if actual_type is not value_type and (actual_type, value_type) != (int, float):
            raise HarnessError(f"{key} must be of type {value_type.__name__}, not {value!r}")
        if self.choices and value not in self.choices:
            raise make_unknown_name_error(key, value, self.choices)
        if self.kind in (int, float) and not self.low <= value <= self.high:
            raise HarnessError(f"{key} must be from {self.low:,} to {self.high:,}, not {value:,}")
        return value


type Schema = Mapping[str, Mapping[str, Setting]]  # by table, then by key

CORPUS_PARTS = ("train", "valid", "heldout")
PLUGIN_SETTINGS = {
    "folders": Setting(Path, [], many=True),
    "inline": Setting(str, many=True),  # filled in by `read_config`
}

# `[features.NAME]` has the parameters of a plugin that `model.features` enables; likewise views.
# Until a config is resolved, "features.NAME" is the name of one table.
KIND_NAME_BY_TABLE = {"features": "feature", "views": "view"}
RUN_SETTINGS: Schema = {
    "corpus": {
        "path": Setting(Path, many=True),
        "train": Setting(Path, many=True),
        "valid": Setting(Path, many=True),
        "heldout": Setting(Path, many=True),
        "text": Setting(str, many=True),
        "builtin": Setting(str, choices=("python-docs",)),
        "encoding": Setting(str, "utf-8"),
        "unit": Setting(str, "char"),
        "tokenizer": Setting(PathOrName),
        "dtype": Setting(str, choices=("uint8", "uint16", "uint32", "int16", "int32", "int64")),
        "keep_blank_lines": Setting(bool),
        "vocabulary": Setting(str, "open", ("open", "closed")),
        "min_count": Setting(int, low=1),
        "word_list": Setting(Path),
    },
    "split": {
        "ranges": Setting(list),
        "tail": Setting(float, low=0, high=1),
        "ratio": Setting(float, low=0, high=1),
        "chunks": Setting(int, low=1, high=100_000),
        "seed": Setting(int, low=0),
    },
    "model": {
        "depth": Setting(int, 8, low=0, high=MAX_DEPTH),
        "features": Setting(str, [], many=True),
        "gate": Setting(str, "linear"),
        "baselines": Setting(str, [], many=True),
    },
    "fit": {
        "recipe": Setting(str, "crossfit"),
        "max_positions": Setting(int, low=1),
        "folds": Setting(int, 20, low=_MIN_FOLDS, high=1_000),
        "block": Setting(int, low=1, high=MAX_TOKENS),
        "min_blocks": Setting(int, low=1),
        "seed": Setting(int, 0, low=0),
    },
    "output": {
        "save": Setting(str, [], many=True),
        "heldout": Setting(bool, True),
    },
    "plugins": PLUGIN_SETTINGS,
}


def read_config(
    source: ConfigSource, overrides: Iterable[str] = (), schema: Schema = RUN_SETTINGS
) -> Config:
    """Return the config with absolute paths and the `KEY=VALUE` overrides, not yet validated."""
    if isinstance(source, dict):
        config = _normalize_tables(copy.deepcopy(source), Path.cwd(), schema)
    else:
        path = Path(source)
        config = _normalize_tables(_read_toml(path), path.absolute().parent, schema)

    overridden_keys = []
    for override in list_values(overrides):
        table, name, value = _parse_override(override)
        change = _normalize_tables({table: {name: value} if name else value}, Path.cwd(), schema)
        if name:
            config[table] = config.get(table, {}) | change[table]
        else:
            config = {key: item for key, item in config.items() if not _is_within(key, table)}
            config |= change
        _remove_grid_axes(config.get("grid", {}), change, "" if name else table)
        if name and table != "grid":
            overridden_keys.append((table, name))
    for table, name in overridden_keys:
        _override_table_axis(config, table, name)
    return _label_inline_values(config)


def _split_key(key: str) -> tuple[str, str]:
    """Split `table.name`. The name is empty if `key` is a whole table."""
    table, _, name = key.partition(".")
    if table in KIND_NAME_BY_TABLE and name:
        plugin_name, _, name = name.partition(".")
        table += f".{plugin_name}"
    return table, name


def _is_within(key: str, prefix: str) -> bool:
    return key == prefix or key.startswith(f"{prefix}.")


_TEXT_LABEL = re.compile(r"<text [0-9a-f]{16}>")


def _label_inline_values(config: Config) -> Config:
    """Replace each function with a name, and each `corpus.text` with a label, also in the grid."""
    functions = {str(label): label.value for label in _list_inline_functions(config)}

    def name_function(function: Any, kind_name: str) -> str:
        base_name = re.sub(r"\W", "", getattr(function, "__name__", "function"))
        names = itertools.chain([base_name], (f"{base_name}_{n}" for n in itertools.count(2)))
        return next(
            name
            for name in names
            if functions.setdefault(f"{kind_name} {name}", function) is function
        )

    def convert(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: convert(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [convert(item, key) for item in value]
        parent_key, _, name = key.rpartition(".")
        if parent_key.endswith(".model") and name in KIND_NAME_BY_TABLE and callable(value):
            return name_function(value, KIND_NAME_BY_TABLE[name])
        if key.endswith(".corpus.text") and type(value) is str and not _TEXT_LABEL.fullmatch(value):
            checksum = compute_sha256(value.encode(errors="surrogatepass"))
            return InlineValue.from_value(f"<text {checksum[:16]}>", value)
        return value

    config = convert(config, "")
    if functions:
        labels = [InlineValue.from_value(key, function) for key, function in functions.items()]
        config["plugins"] = config.get("plugins", {}) | {"inline": labels}
    return config


def _list_inline_functions(config: Config) -> list[InlineValue]:
    labels = PLUGIN_SETTINGS["inline"].check(
        "plugins.inline", config.get("plugins", {}).get("inline", [])
    )
    return [label for label in labels if isinstance(label, InlineValue)]


def _read_toml(path: Path) -> Config:
    text = decode_text(path.read_bytes(), path, "utf-8", "save it as UTF-8")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        raise HarnessError(f"{path}: {error}: {line[:80]!r}") from error  # repr shows invisibles


def _parse_override(override: str) -> tuple[str, str, Any]:
    """Split `table.name=value`. The name is empty if the override sets a whole table."""
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise HarnessError(f"--set {override}: expected KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{", '"')):
            raise HarnessError(f"--set {override}: the value is not TOML: {error}") from error
        value = text
    table, name = _split_key(key.replace('"', ""))
    return table, name, value


def _remove_grid_axes(grid: Config, change: Config, replaced_table: str) -> None:
    """Delete the axes of the keys that `change` sets, and the axis of all of `replaced_table`."""
    grid.pop(replaced_table, None)
    for table, entries in change.items():
        for name in entries:
            grid.pop(f"{table}.{name}", None)


def _override_table_axis(config: Config, table: str, name: str) -> None:
    """Copy `config[table][name]` into each table of a whole-table axis, and drop duplicates."""
    axis = config.get("grid", {}).get(table)
    if not isinstance(axis, list) or name not in config[table]:
        return
    distinct_tables = []
    for entries in axis:
        overridden = entries | {name: config[table][name]}
        if overridden not in distinct_tables:
            distinct_tables.append(overridden)
    config["grid"][table] = distinct_tables


def _make_absolute(value: Any, directory: Path, kind: type) -> Any:
    if isinstance(value, list):
        return [_make_absolute(item, directory, kind) for item in value]
    if isinstance(value, str | Path) and Path(value) != STANDARD_STREAM:
        path = os.path.normpath(directory / os.path.expanduser(value))
        is_path = kind is Path or path.endswith(".json") or os.path.exists(path)
        return path if is_path else str(value)
    return value


def _flatten_parameter_tables(config: Config) -> Config:
    """Replace `config["features"][NAME]` with `config["features.NAME"]`, in place."""
    for table in KIND_NAME_BY_TABLE:
        if isinstance(config.get(table), dict):
            for name, entries in config.pop(table).items():
                if not isinstance(entries, dict):
                    raise HarnessError(
                        f"{table}.{name} must be a table of that plugin's parameters"
                    )
                config[f"{table}.{name}"] = entries | config.get(f"{table}.{name}", {})
    return config


def _normalize_tables(config: Config, directory: Path, schema: Schema) -> Config:
    """Resolve the paths in `config` against `directory` and flatten its grid keys, in place."""
    _flatten_parameter_tables(config)
    for table, entries in config.items():
        if not isinstance(entries, dict):
            raise HarnessError(f"'{table}' must be a table, or a key in one such as model.depth")
        if table == "grid":
            _normalize_grid(entries, directory, schema)
            continue
        kinds = {name: setting.kind for name, setting in schema.get(table, {}).items()}
        kinds |= dict.fromkeys(read_plugin_defaults("input_keys").get(table, []), Path)
        for name, kind in kinds.items():
            if kind in (Path, PathOrName) and name in entries:
                entries[name] = _make_absolute(entries[name], directory, kind)
    return config


def _normalize_grid(grid: Config, directory: Path, schema: Schema) -> None:
    # TOML nests a dotted key that has no quotes.
    while nested_keys := [key for key, value in grid.items() if isinstance(value, dict)]:
        for key in nested_keys:
            grid.update({f"{key}.{name}": axis for name, axis in grid.pop(key).items()})
    for key, axis in grid.items():
        table, name = _split_key(key)
        if name:
            grid[key] = _normalize_tables({table: {name: axis}}, directory, schema)[table][name]
        elif isinstance(axis, list):
            for entries in axis:
                _normalize_tables({table: entries}, directory, schema)


def validate_config(config: Config, schema: Schema) -> Config:
    """Check every table and key of `config` against `schema`, and return it with the defaults."""
    for table, entries in config.items():
        if table not in schema:
            raise make_unknown_name_error("table", table, schema)
        for key in entries:
            if key not in schema[table]:
                likely_tables = [other for other in schema if key in schema[other]] or [table]
                valid_keys = [f"{item}.{name}" for item in likely_tables for name in schema[item]]
                raise make_unknown_name_error("key", f"{table}.{key}", valid_keys)

    validated: Config = {table: {} for table in schema}
    for table, settings in schema.items():
        for key, setting in settings.items():
            value = config.get(table, {}).get(key, setting.default)
            if value is not None:
                validated[table][key] = setting.check(f"{table}.{key}", value)
    return validated


def make_registry(config: Config) -> Registry:
    """Return a registry for the `[plugins]` table of `config`."""
    tables = validate_config({"plugins": config.get("plugins", {})}, {"plugins": PLUGIN_SETTINGS})
    functions = {str(label): label.value for label in _list_inline_functions(config)}
    return Registry(tables["plugins"]["folders"], functions=functions)


@cache
def read_plugin_defaults(section: str) -> Config:
    """Return a section of DEFAULTS_FILE, which names plugins. The engine runs without it."""
    return _read_toml(DEFAULTS_FILE)[section] if DEFAULTS_FILE.exists() else {}


def load_extension[T: Callable[..., Any]](default: T) -> T:
    """Return what DEFAULTS_FILE substitutes for the engine's `default`, or `default` itself."""
    name = read_plugin_defaults("extensions").get(default.__name__)
    return pkgutil.resolve_name(name) if name else default


def _build_run_schema() -> dict[str, Mapping[str, Setting]]:
    """Extend RUN_SETTINGS with the keys and choices that plugins add to its tables."""
    registry = Registry()
    reader_settings = load_extension(CorpusReader).list_settings(registry)
    corpus_settings = {**RUN_SETTINGS["corpus"], **reader_settings}
    unit_names = (*_BUILTIN_UNITS, *registry.find_plugins(UNIT))
    corpus_settings["unit"] = corpus_settings["unit"]._replace(choices=unit_names)

    model_settings = dict(RUN_SETTINGS["model"])
    for key, default in read_plugin_defaults("config").get("model", {}).items():
        is_list = isinstance(default, list)
        model_settings.setdefault(key, Setting(str if is_list else type(default), many=is_list))
    return {**RUN_SETTINGS, "corpus": corpus_settings, "model": model_settings}


def _derive_setting(annotation: Any) -> Setting | None:
    """Return the setting that accepts values of this type, or None if TOML cannot express it."""
    origin = get_origin(annotation)
    arguments = tuple(item for item in get_args(annotation) if item is not NoneType)
    if annotation in (bool, int, float, str):
        return Setting(annotation)
    if origin is Literal and all(isinstance(item, str) for item in arguments):
        return Setting(str, choices=arguments)
    if origin is Union and set(arguments) == {int, float}:
        return Setting(float)
    if origin in (Union, list, Sequence) and len(arguments) == 1:
        inner = _derive_setting(arguments[0])
        return inner and inner._replace(many=inner.many or origin is not Union)
    return None


def _derive_parameter_settings(loaded: Plugin[Any]) -> dict[str, Setting]:
    """Return a setting for each keyword-only parameter, by its annotation or else its default."""
    signature = inspect.signature(loaded.value, annotation_format=Format.FORWARDREF)
    settings = {}
    for parameter in _list_keyword_parameters(signature):
        annotation = parameter.annotation
        if annotation is parameter.empty:
            annotation = type(parameter.default)
        elif isinstance(annotation, str):
            namespace = getattr(loaded.value, "__globals__", {})
            annotation = ForwardRef(annotation).evaluate(
                globals=namespace, format=Format.FORWARDREF
            )
        if setting := _derive_setting(annotation):
            with suppress(HarnessError):  # there is no default, or TOML cannot express it
                setting = setting._replace(default=setting.check("", parameter.default))
            settings[parameter.name] = setting
    return settings


def _build_parameter_schema(config: Config, model_table: Config, registry: Registry) -> Schema:
    """Return the tables of the features and views that are enabled or configured."""
    kinds: dict[str, PluginKind[Any]] = {"features": FEATURE, "views": VIEW}
    schema = {}
    for table, kind in kinds.items():
        names = [name.partition(".")[0] for name in model_table.get(table, [])]
        names += [key.partition(".")[2] for key in config if key.startswith(f"{table}.")]
        for name in names:
            schema[f"{table}.{name}"] = _derive_parameter_settings(registry.load(kind, name))
    return schema


def nest_parameter_tables(config: Config) -> Config:
    nested: Config = {}
    for key, entries in config.items():
        table, _, plugin_name = key.partition(".")
        if not plugin_name:
            nested[table] = entries
        elif entries:
            nested.setdefault(table, {})[plugin_name] = entries
    return nested


def list_unused_parameter_tables(config: Config) -> list[tuple[str, str]]:
    """Return (table, plugin name) for each plugin that has parameters but is not enabled."""
    return [
        (table, name)
        for table in KIND_NAME_BY_TABLE
        for name in config.get(table, {})
        if not any(_is_within(enabled, name) for enabled in config["model"].get(table, []))
    ]


def add_defaults(config: Config, defaults: Config) -> Config:
    return config | {table: item | config.get(table, {}) for table, item in defaults.items()}


def apply_presets(section: str, config: Config) -> Config:
    """Add the defaults that `section` of DEFAULTS_FILE has for `config`. Earlier presets win."""
    unit_name = config.get("corpus", {}).get("unit", RUN_SETTINGS["corpus"]["unit"].default)
    for preset in read_plugin_defaults(section).values():
        model_config = config.get("model", {})
        has_model = all(model_config.get(key) == value for key, value in preset["model"].items())
        if has_model and unit_name in preset.get("units", [unit_name]):
            config = add_defaults(config, preset["config"])
    return config


def resolve_config(config: Config) -> Config:
    """Validate the config of one cell, and fill in its defaults.

    A model plugin's own settings are in the table that has its name.
    """
    registry = make_registry(config)
    schema = _build_run_schema()
    config = _flatten_parameter_tables(dict(config))
    for key, unit_name in read_plugin_defaults("unit_by_key").items():
        if key in config.get("corpus", {}):
            config = config | {"corpus": config["corpus"] | {"unit": unit_name}}
    config = apply_presets("gate_presets", config)
    config = add_defaults(config, read_plugin_defaults("config"))

    model_table = validate_config({"model": config.get("model", {})}, schema)["model"]
    gate_name = model_table["gate"]
    model_names = registry.find_plugins(MODEL).keys()
    Setting(str, choices=("linear", "none", *model_names)).check("model.gate", gate_name)
    used_names = [*model_table["baselines"], *(model_names & {gate_name, *config})]
    model_types = {name: registry.load(MODEL, name).value for name in used_names}
    schema |= {name: model.settings for name, model in model_types.items() if model.settings}
    table_names = {*schema, *model_names, *KIND_NAME_BY_TABLE, "grid"}
    schema |= _build_parameter_schema(config, model_table, registry)
    if unknown_tables := config.keys() - schema.keys():
        raise make_unknown_name_error("table", min(unknown_tables), table_names)

    resolved = validate_config(config, dict(sorted(schema.items())))
    recipe_names = ("crossfit", *registry.find_plugins(RECIPE))
    Setting(str, choices=recipe_names).check("fit.recipe", resolved["fit"]["recipe"])
    gate_type = model_types.get(gate_name, LinearGate)
    resolved["fit"].setdefault("max_positions", gate_type.max_positions)
    return nest_parameter_tables(resolved)


class GridCell(NamedTuple):
    """One combination of a grid: its value on each axis, and its resolved config."""

    varied: dict[str, Any]
    config: Config


def expand_grid(config: Config, resolve: Callable[[Config], Config]) -> list[GridCell]:
    """Remove `[grid]` from `config`, and return one resolved cell for each combination."""
    grid = config.pop("grid", {})
    for key, axis in grid.items():
        if not isinstance(axis, list) or not axis:
            raise HarnessError(f'grid."{key}" must be a list of values to try')
    cell_count = math.prod(len(axis) for axis in grid.values())
    if cell_count > MAX_GRID_CELLS:
        raise HarnessError(
            f"[grid] has {cell_count:,} cells, and the limit is {MAX_GRID_CELLS:,}: split the grid"
        )

    cells = []
    for values in itertools.product(*grid.values()):
        varied = dict(zip(grid, values, strict=True))
        whole_tables = {key: value for key, value in varied.items() if not _split_key(key)[1]}
        cell_config = config | whole_tables
        for key, value in varied.items():
            table, name = _split_key(key)
            if name:
                cell_config[table] = cell_config.get(table, {}) | {name: value}
        cells.append(GridCell(varied, resolve(cell_config)))
    return cells


def load_cells(source: ConfigSource, overrides: Iterable[str] = ()) -> list[GridCell]:
    """Return one cell for each combination of the config's `[grid]`."""
    cells = expand_grid(read_config(source, overrides), resolve_config)
    unused_tables = [set(list_unused_parameter_tables(cell.config)) for cell in cells]
    for table, name in sorted(set.intersection(*unused_tables)):
        log.warning("[%s.%s] has no effect: model.%s does not have it", table, name, table)
    return cells


# ---- Plain-text corpus ---------------------------------------------------------------------------

DEFAULT_HELDOUT_SHARE = 0.05
DEFAULT_HELDOUT_CHUNKS = 10
MIN_TRAIN_TOKENS = 8
MAX_VOCABULARY_SIZE = 2_000_000
_BUILTIN_UNITS = {"char": CharacterUnit, "byte": ByteUnit}
_VOCABULARY_KEYS = ("word_list", "min_count")
_UNIT_SPECIFIC_KEYS = ("tokenizer", "dtype", *_VOCABULARY_KEYS)


_ENCODING_REMEDY = 'set the `encoding` key or option, for example to "latin-1" or "utf-16"'


class DecodingError(HarnessError):
    """A file is not text in the given encoding."""


@contextmanager
def explain_decoding_errors(
    name: object, encoding: str, remedy: str = _ENCODING_REMEDY
) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError) as error:
        raise DecodingError(f"{name} is not {encoding} text ({error}): {remedy}") from error


def reject_nul_characters(text: str) -> str:
    """Return `text`. A NUL means that UTF-16 or binary data happened to decode."""
    if "\0" in text:
        raise UnicodeError("it has NUL characters")
    return text


def decode_text(data: bytes, name: object, encoding: str, remedy: str = _ENCODING_REMEDY) -> str:
    """Decode the file `name` with universal newlines, and without a byte order mark."""
    with explain_decoding_errors(name, encoding, remedy):
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
        return reject_nul_characters(text).removeprefix("\ufeff")


class DocumentId(NamedTuple):
    file_name: str
    number: int | None = None  # of the line or row, if the file has several documents

    def __str__(self) -> str:
        return self.file_name if self.number is None else f"{self.file_name}:{self.number}"


type Documents = dict[DocumentId, Document]


def name_documents(file_name: str, documents: list[Document]) -> Documents:
    if len(documents) == 1:
        return {DocumentId(file_name): documents[0]}
    return {DocumentId(file_name, row): item for row, item in enumerate(documents, 1)}


def list_file_names(documents: Documents) -> list[str]:
    return list(dict.fromkeys(name.file_name for name in documents))


def _load_unit_type(name: str, registry: Registry) -> type[Unit]:
    return _BUILTIN_UNITS.get(name) or registry.load(UNIT, name).value


def _configure_unit(corpus_config: Config, registry: Registry) -> Unit:
    unit_type = _load_unit_type(corpus_config["unit"], registry)
    is_closed = corpus_config["vocabulary"] == "closed"
    for key in _UNIT_SPECIFIC_KEYS:
        if key in corpus_config and key not in unit_type.optional_keys:
            unit_name = corpus_config["unit"]
            raise InvalidCombinationError(f'corpus.{key} does not apply to unit "{unit_name}"')
        if key in corpus_config and key in _VOCABULARY_KEYS and is_closed:
            raise InvalidCombinationError(f"corpus.{key} needs an open corpus.vocabulary")
    return unit_type.from_config(corpus_config)


def _validate_ranges(ranges: list[Any], length: int) -> list[list[int]]:
    for pair in ranges:
        if type(pair) is not list or list(map(type, pair)) != [int, int]:
            raise HarnessError(f"split.ranges must contain [start, stop] pairs, not {pair!r}")
        if not 0 <= pair[0] < pair[1] <= length:
            raise HarnessError(f"split.ranges: {pair} is not inside the corpus, [0, {length}]")
    for first, second in itertools.pairwise(sorted(ranges)):
        if first[1] > second[0]:
            raise HarnessError(f"split.ranges: {first} and {second} overlap")
    return sorted(ranges)


def count_heldout_ranges(corpus_config: Config, split: Config) -> int:
    if "heldout" in corpus_config:
        return 0
    if split.keys() <= {"tail"}:
        return 1
    if "ranges" in split:
        return len(split["ranges"])
    return split.get("chunks", DEFAULT_HELDOUT_CHUNKS)


def _compute_heldout_ranges(split: Config, length: int) -> list[list[int]]:
    """Return the sorted [start, stop) offsets that `split` holds out of `length` tokens."""
    if split.keys() <= {"tail"}:
        tail_length = round(length * split.get("tail", DEFAULT_HELDOUT_SHARE))
        return [[length - tail_length, length]]
    if split.keys() <= {"ratio", "chunks", "seed"}:
        chunk_count = split.get("chunks", DEFAULT_HELDOUT_CHUNKS)
        chunk_length = int(length * split.get("ratio", DEFAULT_HELDOUT_SHARE) / chunk_count)
        train_length = length - chunk_length * chunk_count
        generator = random.Random(split.get("seed", 0))
        train_offsets = sorted(generator.randint(0, train_length) for _ in range(chunk_count))
        starts = [offset + index * chunk_length for index, offset in enumerate(train_offsets)]
        return [[start, start + chunk_length] for start in starts]
    if split.keys() != {"ranges"}:
        raise HarnessError("[split] takes only one of: ranges; tail; ratio, chunks and seed")
    return _validate_ranges(split["ranges"], length)


def _split_documents(
    documents: Documents, split: Config, unit: Unit
) -> tuple[Documents, Documents]:
    """Return the train and the held-out part of each document, omitting empty parts."""
    offset_unit = Unit() if "ranges" in split else unit  # `ranges` counts characters, not words
    token_offsets = {name: offset_unit.find_token_offsets(item) for name, item in documents.items()}
    token_count = sum(len(offsets) - 1 for offsets in token_offsets.values())
    cut_indices = list(itertools.chain.from_iterable(_compute_heldout_ranges(split, token_count)))

    train: Documents = {}
    heldout: Documents = {}
    first_index = 0
    for name, document in documents.items():
        offsets = token_offsets[name]
        stop_index = first_index + len(offsets) - 1
        first_cut = bisect.bisect_right(cut_indices, first_index)
        inner_cuts = cut_indices[first_cut : bisect.bisect_left(cut_indices, stop_index)]
        edges = [0, *(offsets[index - first_index] for index in inner_cuts), len(document)]
        pieces: list[Any] = [document[start:stop] for start, stop in itertools.pairwise(edges)]
        first_part, second_part = (heldout, train) if first_cut % 2 else (train, heldout)
        for part, part_pieces in ((first_part, pieces[::2]), (second_part, pieces[1::2])):
            if non_empty_pieces := [piece for piece in part_pieces if len(piece)]:
                part[name] = _join_pieces(non_empty_pieces)
        first_index = stop_index
    return train, heldout


def _join_pieces(pieces: list[Any]) -> Document:
    if len(pieces) == 1:
        return pieces[0]
    return "".join(pieces) if isinstance(pieces[0], str) else np.concatenate(pieces)


class CorpusReader:
    """Reads each path of a `[corpus]` table as plain text. Its extension reads all other files.

    Attributes:
        checksums: the SHA-256 of each file that has been read, by path.
        source_hash: identifies the code that reads them, other than the engine.
    """

    def __init__(self, unit: Unit, corpus_config: Config, registry: Registry) -> None:
        self.unit = unit
        self.corpus_config = corpus_config
        self.registry = registry
        self.checksums: dict[str, str] = {}
        self.source_hash = ""

    @staticmethod
    def list_settings(registry: Registry) -> dict[str, Setting]:
        """Return the keys that this class adds to `[corpus]`."""
        return {}

    def read_files(self, key: str) -> Documents:
        """Read the files that `corpus_config[key]` names."""
        documents: Documents = {}
        for name in self.corpus_config[key]:
            data = Path(name).read_bytes()
            self.checksums[name] = compute_sha256(data)
            parsed = self.unit.parse_file(data, name, self.corpus_config["encoding"])
            documents |= name_documents(name, parsed)
        return documents

    def remove_copies(self, documents: Documents, parts: dict[str, Documents]) -> list[str]:
        """Delete from `parts` the documents that must not be scored, and return their names."""
        return []

    def match_with_train(self, corpus: Corpus, parts: dict[str, Documents]) -> Corpus:
        """Return `corpus` with its `copies` and overlap, and without the `parts` that train has."""
        return corpus

    def _convert_inline_texts(self, labels: list[str]) -> Documents:
        documents = {}
        for number, label in enumerate(labels, 1):
            if not isinstance(label, InlineValue):
                raise HarnessError(f"corpus.text is only the label {label}: give the text itself")
            name = str(label) if len(labels) == 1 else f"corpus.text[{number - 1}]"
            self.checksums[name] = compute_sha256(label.value.encode(errors="surrogatepass"))
            documents[DocumentId(name)] = self.unit.convert_record(label.value)
        return documents

    def read_parts(self, split: Config) -> tuple[dict[str, Documents], list[str]]:
        """Return the documents of each of CORPUS_PARTS that exists, and the names of copies."""
        config = self.corpus_config
        match sorted(config.keys() & {"path", "train", "heldout", "text", "builtin"}):
            case ["heldout", "train"] if not split:
                train = self.read_files("train")
                heldout = self.read_files("heldout")
                documents = train | heldout
            case ["path"]:
                documents = self.read_files("path")
            case ["builtin"]:
                text = InlineValue.from_value(config["builtin"], "\n".join(python_docs.values()))
                documents = self._convert_inline_texts([text])
            case ["text"]:
                documents = self._convert_inline_texts(config["text"])
            case given_keys:
                raise HarnessError(
                    "[corpus] needs one of: path; train and heldout, with an empty [split]; text; "
                    f"builtin. It has: {', '.join(given_keys) or 'none of them'}"
                )
        if "train" not in config:
            train, heldout = _split_documents(documents, split, self.unit)
        parts = {"train": train}
        if "valid" in config:
            parts["valid"] = self.read_files("valid")
            documents = documents | parts["valid"]
        parts["heldout"] = heldout
        return parts, self.remove_copies(documents, parts)


def _require_enough_tokens(texts: Mapping[str, Text], corpus_name: str) -> None:
    is_empty = not any(text.target_count for text in texts.values())
    for part, text in texts.items():
        min_count = MIN_TRAIN_TOKENS if part == "train" else 1
        if text.target_count < min_count:
            raise HarnessError(
                f"{corpus_name}: the corpus is {'empty' if is_empty else 'too short'}: {part} has "
                f"{text.target_count} tokens, and needs {min_count}"
            )


def read_corpus(corpus_config: Config, split: Config) -> Corpus:
    """Read, split and tokenise the corpus of the resolved `[corpus]` and `[split]` tables."""
    registry = Registry()
    unit = _configure_unit(corpus_config, registry)
    reader = load_extension(CorpusReader)(unit, corpus_config, registry)
    parts, duplicate_names = reader.read_parts(split)
    coded = {name: unit.encode_documents(list(part.values())) for name, part in parts.items()}
    train_starts = coded["train"].list_document_starts().tolist()
    id_by_start = dict(zip(train_starts, parts.pop("train"), strict=False))  # the last one wins

    symbols, is_open = unit.select_symbols(list(coded.values()), corpus_config)
    corpus_name = format_names(list(reader.checksums))
    if len(symbols) > MAX_VOCABULARY_SIZE:
        raise HarnessError(
            f"{corpus_name}: {len(symbols):,} distinct tokens, and the limit is "
            f"{MAX_VOCABULARY_SIZE:,}: set corpus.min_count, or use a smaller corpus.unit"
        )
    vocabulary = Vocabulary(corpus_config["unit"], symbols, is_open, unit.options)
    texts = {"train": vocabulary.convert_codes(coded.pop("train"))}
    scored_symbols = dict.fromkeys(symbol for item in coded.values() for symbol in item.symbols)
    ids = {symbol: index for index, symbol in enumerate(symbols) if symbol in scored_symbols}
    texts |= {name: vocabulary.convert_codes(item, ids) for name, item in coded.items()}
    _require_enough_tokens(texts, corpus_name)

    reader_hashes = [item.source_hash for item in registry.loaded.values()] + [reader.source_hash]
    is_learned = corpus_config["vocabulary"] == "open" and "word_list" not in corpus_config
    corpus = Corpus(
        train=texts["train"],
        valid=texts.get("valid"),
        heldout=texts["heldout"],
        checksums=reader.checksums,
        heldout_files=list_file_names(parts["heldout"]),
        duplicate_files=duplicate_names,
        unseen_symbols=[symbol for symbol in scored_symbols if symbol not in ids],
        reader_hashes=[*reader_hashes, compute_sha256(json.dumps(unit.options).encode())],
        scored_documents={name: list(part.values()) for name, part in parts.items()},
        min_count=corpus_config.get("min_count", 1) if is_open and is_learned else 0,
        heldout_range_count=count_heldout_ranges(corpus_config, split),
        train_ids=list(id_by_start.values()),
    )
    corpus = reader.match_with_train(corpus, parts)
    files = "1 file" if len(reader.checksums) == 1 else f"{len(reader.checksums)} files"
    log.log(NOTICE, "read %s; held-out text is from %s", files, format_names(corpus.heldout_files))
    return corpus


# ---- Cells ---------------------------------------------------------------------------------------


def add_further_models(components: RunComponents) -> None:
    """Its extension adds the models that other tables than `[model]` ask for."""


class RunComponents:
    """The plugins and the models that a resolved config specifies. The models start unfitted.

    Attributes:
        models: by role, which is "gate" or the name of a baseline. The first is the main one.
        model_names: the plugin of each role, in the order of their fits.
        counts: the text that the models were fitted on, once they are.
    """

    counts: IndexedCorpus

    def __init__(self, config: Config, registry: Registry | None = None) -> None:
        self.config = config
        self.registry = registry or make_registry(config)
        self.depth: int = config["model"]["depth"]
        self.features = FeatureSet(config["model"]["features"], self.registry, config)

        gate_name = config["model"]["gate"]
        self.model_names = {} if gate_name == "none" else {"gate": gate_name}
        self.model_names |= {name: name for name in config["model"]["baselines"]}
        if not self.model_names:
            raise InvalidCombinationError(
                'model.gate is "none" and model.baselines is empty: nothing to run'
            )
        self.models: dict[str, Model] = {}
        for role, name in self.model_names.items():
            model_type = LinearGate if name == "linear" else self.registry.load(MODEL, name).value
            with self.wrap_model_errors(role):
                self.models[role] = model_type(self)
        self._require_supported_keys()
        load_extension(add_further_models)(self)

        self.outputs = [self.registry.load(OUTPUT, name) for name in config["output"]["save"]]
        self.recipe: type[Experiment] = Experiment
        if config["fit"]["recipe"] != "crossfit":
            self.recipe = self.registry.load(RECIPE, config["fit"]["recipe"]).value

    def __getstate__(self) -> tuple[Config, dict[str, Array], IndexedCorpus | None]:
        """Another process must import the plugins itself, since their modules are not on a path."""
        return self.config, self.export_states(), getattr(self, "counts", None)

    def __setstate__(self, state: tuple[Config, dict[str, Array], IndexedCorpus]) -> None:
        config, arrays, counts = state
        RunComponents.__init__(self, config)
        self.import_states(arrays, counts)

    def _require_supported_keys(self) -> None:
        if "gate" not in self.models:
            return
        supported_keys = RUN_SETTINGS["model"].keys() | self.models["gate"].optional_keys
        for key, value in self.config["model"].items():
            if value and key not in supported_keys:
                raise InvalidCombinationError(
                    f"the {self.model_names['gate']} gate does not support model.{key}: "
                    "choose another model.gate"
                )

    def wrap_model_errors(self, role: str) -> AbstractContextManager[None]:
        """Return `Plugin.wrap_plugin_errors` for the model in `role`, if that is a plugin."""
        loaded = self.registry.loaded.get(f"{MODEL.name} {self.model_names.get(role)}")
        return loaded.wrap_plugin_errors() if loaded else nullcontext()

    def read_corpus(self) -> Corpus:
        corpus = read_corpus(self.config["corpus"], self.config["split"])
        return next(iter(self.models.values())).extend_corpus(corpus)

    @limit_blas_threads
    def fit_models(self, experiment: Experiment, training: TrainingData | None = None) -> None:
        training = training or experiment.prepare_training(self.depth, self.config["fit"])
        self.counts = training.counts
        for role in self.model_names:
            with self.wrap_model_errors(role):
                experiment.fit_model(self.models[role], training)

    def compute_log_probs(self, batch: Batch) -> dict[str, Array]:
        log_probs = {}
        for role, model in self.models.items():
            with self.wrap_model_errors(role):
                log_probs[role] = model.compute_log_probs(batch)
        return log_probs

    def list_column_names(self) -> list[str]:
        return self.features.list_column_names(self.counts, self.depth)

    def export_states(self) -> dict[str, Array]:
        """Return the state of all models, with keys of the form ROLE/NAME."""
        return {
            f"{role}/{name}": array
            for role, model in self.models.items()
            for name, array in model.state.items()
        }

    def import_states(self, arrays: Mapping[str, Array], counts: IndexedCorpus) -> None:
        """Restore the result of `export_states`. Keys without a slash are ignored."""
        self.counts = counts
        for key in arrays:
            role, separator, name = key.partition("/")
            if separator:
                self.models[role].state[name] = arrays[key]


class ScoredPart(NamedTuple):
    """The validation or the held-out text under a cell's models.

    Attributes:
        summaries: by role, the figures for the results.
        arrays: by name, what a paired comparison needs besides the losses.
    """

    scores: Scores
    summaries: dict[str, dict[str, Any]]
    arrays: dict[str, Array]


class CellOutcome(NamedTuple):
    """What running a cell gives.

    Attributes:
        losses: of the first model, on the last part scored.
        arrays: `ScoredPart.arrays` of that part.
        error: why the cell's settings cannot be combined. It then has no result.
    """

    result: dict[str, Any]
    losses: Array
    arrays: dict[str, Array]
    error: str = ""

    @classmethod
    def from_error(cls, error: InvalidCombinationError) -> Self:
        return cls({}, np.empty(0), {}, str(error))


class CellRunner:
    """Runs the cells of one experiment and depth, which share batches and feature columns."""

    def __init__(self, experiment: Experiment, depth: int) -> None:
        self.experiment = experiment
        self.depth = depth
        self.cache = OnceCache()

    def _get_training(self, fit_config: Config) -> TrainingData:
        prepare = partial(self.experiment.prepare_training, self.depth, fit_config)
        is_seed_unused = type(self.experiment) is Experiment
        version = fit_config | {"seed": None} if is_seed_unused else fit_config
        return self.cache.get(CellRunner._get_training, prepare, version)

    @once_property
    def _heldout_batches(self) -> list[Batch]:
        return self.experiment.prepare_heldout(self.depth)

    def _fit_models(
        self, components: RunComponents, initial_theta: Mapping[str, float]
    ) -> list[Batch]:
        """Return the validation batches. The others are freed if the held-out text is long."""
        config = components.config
        heldout_length = self.experiment.corpus.heldout.target_count
        if config["output"]["heldout"] and heldout_length > MAX_CACHED_POSITIONS:
            training = self.experiment.prepare_training(self.depth, config["fit"])
        else:
            training = self._get_training(config["fit"])
        components.fit_models(self.experiment, training._replace(initial_theta=initial_theta))
        return training.valid

    def score_part(self, components: RunComponents, batches: list[Batch]) -> ScoredPart:
        scores = self.experiment.score_batches(components, batches)
        targets = np.concatenate([batch.targets for batch in batches])
        is_unknown = self.experiment.corpus.train.vocabulary.mark_unknown(targets)
        summaries = {
            role: _summarize_losses(scores.losses[role], is_unknown, model)
            for role, model in components.models.items()
        }
        return ScoredPart(scores, summaries, {"is_unknown": is_unknown})

    def run_cell(
        self, components: RunComponents, initial_theta: Mapping[str, float] = frozendict()
    ) -> CellOutcome:
        """Fit and score one cell. `initial_theta` is that of `TrainingData`."""
        start_time = time.perf_counter()
        result: dict[str, Any] = {"config": components.config, "theta": {}, "effects": {}}
        try:
            valid_batches = self._fit_models(components, initial_theta)
            scores, result["valid"], arrays = self.score_part(components, valid_batches)
        except InvalidCombinationError as error:
            return CellOutcome.from_error(error)
        if components.config["output"]["heldout"]:
            scores, result["heldout"], arrays = self.score_part(components, self._heldout_batches)
        result["profile"] = scores.trust_profile
        result["versus_baselines"] = _compare_with_baselines(scores.losses, arrays["is_unknown"])
        result["notes"] = [
            f"{components.model_names[role]}: {note}"
            for role, model in components.models.items()
            for note in model.notes
        ]
        if gate := components.models.get("gate"):
            result |= gate.coefficients()
        result["seconds"] = time.perf_counter() - start_time

        first_losses = next(iter(scores.losses.values()))
        return CellOutcome(result, first_losses.astype(np.float32), arrays)


# ---- Runs ----------------------------------------------------------------------------------------


def log_shadowing_files(shadowing_files: Mapping[str, str]) -> None:
    for key, path in shadowing_files.items():
        log.log(NOTICE, "%s replaces the shipped %s", path, key)


def list_further_inputs(config: Config) -> list[str]:
    """Return the files that a model's table names, and from which it extends the corpus."""
    return [
        path
        for table, keys in read_plugin_defaults("input_keys").items()
        for key in keys
        for path in config.get(table, {}).get(key, [])
    ]


def identify_corpus(config: Config) -> str:
    return json.dumps([config["corpus"], config["split"], list_further_inputs(config)])


def _log_notes(results: list[dict[str, Any]]) -> None:
    numbers_by_note = defaultdict(list)
    for number, result in enumerate(results, 1):
        for note in result["notes"]:
            numbers_by_note[note].append(number)
    for note, numbers in numbers_by_note.items():
        scope = "" if len(numbers) == len(results) else f" (cell {format_names(numbers)})"
        log.log(NOTICE, "%s%s", note, scope)


def group_by[T, K](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


class GridRunner:
    """Runs cells in this process, and stores nothing. Its extension uses the arguments."""

    def __init__(
        self, out: str | Path | None = None, scheduler: str | None = None, force: bool = False
    ) -> None:
        if out or scheduler or force:
            raise HarnessError(f"`out`, `scheduler` and `force` need the plugins in {PLUGIN_ROOT}")

    def run_cells(
        self, cells: Sequence[GridCell], corpus: Corpus | None = None
    ) -> list[CellOutcome]:
        """Return the outcome of each cell. `corpus` is that of all cells, if it is already read.

        Raises InvalidCombinationError only if every cell is invalid.
        """
        outcomes: dict[int, CellOutcome] = {}
        pending: dict[int, RunComponents] = {}
        shadowing_files: dict[str, str] = {}
        for index, (_, config) in enumerate(cells):
            try:
                pending[index] = RunComponents(config)
                shadowing_files |= pending[index].registry.shadowing_files
            except InvalidCombinationError as error:
                outcomes[index] = CellOutcome.from_error(error)
        log_shadowing_files(shadowing_files)

        for indices in group_by(pending, lambda i: identify_corpus(cells[i].config)).values():
            try:
                shared_corpus = corpus or pending[indices[0]].read_corpus()
            except InvalidCombinationError as error:
                outcomes |= dict.fromkeys(indices, CellOutcome.from_error(error))
                continue
            indices.sort(key=lambda i: -pending[i].depth)
            for recipe, group in group_by(indices, lambda i: pending[i].recipe).items():
                experiment = recipe(shared_corpus, pending[group[0]].depth)
                new_outcomes = self.run_experiment(experiment, [pending.pop(i) for i in group])
                outcomes.update(zip(group, new_outcomes, strict=True))
                del experiment  # frees its trie before the next corpus is read

        ordered_outcomes = [outcomes[index] for index in range(len(cells))]
        if all(outcome.error for outcome in ordered_outcomes):
            raise InvalidCombinationError(outcomes[0].error)
        _log_notes([outcome.result for outcome in ordered_outcomes if not outcome.error])
        return ordered_outcomes

    def run_experiment(
        self, experiment: Experiment, all_components: list[RunComponents]
    ) -> list[CellOutcome]:
        """Run cells that are sorted by depth. Small cells of different depths run concurrently."""
        started_cells = itertools.count()

        def run_depth(group: list[RunComponents]) -> list[CellOutcome]:
            runner = load_extension(CellRunner)(experiment, group[0].depth)
            outcomes = []
            for components in group:
                report_progress("cells", next(started_cells), len(all_components))
                outcomes.append(runner.run_cell(components))
                self.store_cell(components, experiment, outcomes[-1])
            return outcomes

        groups = group_by(all_components, lambda components: components.depth).values()
        position_counts = [item.config["fit"]["max_positions"] for item in all_components]
        position_counts.append(experiment.corpus.heldout.target_count)
        if len(groups) == 1 or max(position_counts) > MAX_CACHED_POSITIONS:
            outcomes_by_depth = [run_depth(group) for group in groups]
        else:
            with delete_partial_files_on_signal():
                outcomes_by_depth = map_in_threads(run_depth, groups)
        return list(itertools.chain.from_iterable(outcomes_by_depth))

    def store_cell(
        self, components: RunComponents, experiment: Experiment, outcome: CellOutcome
    ) -> None:
        """Called as soon as a cell is finished, on any thread."""

    def compare_cells(self, outcomes: Sequence[CellOutcome]) -> None:
        """Called with the valid cells of a grid, to add their differences to their results."""

    def store_record(self, kind: str, content: Mapping[str, Any]) -> None:
        """Called with the results of a whole command."""


def run(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    out: str | Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
) -> list[dict[str, Any]]:
    """Run a config, from a TOML file or a dict, and return what `harness run --json` prints.

    Nothing is written unless `out` names a directory. `force` allows replacing a `results.json`
    there that this tool did not write.
    """
    runner = load_extension(GridRunner)(out, scheduler, force)
    given_config = read_config(config, overrides)
    return run_grid(load_cells(given_config), runner, given_config)


def run_grid(
    cells: list[GridCell], runner: GridRunner, given_config: Config
) -> list[dict[str, Any]]:
    """Return the results of the valid `cells`, and store them with the user's config."""
    valid_outcomes = []
    skipped_cells = []
    for cell, outcome in zip(cells, runner.run_cells(cells), strict=True):
        if outcome.error:
            log.warning("skipped the cell with %s: %s", format_settings(cell.varied), outcome.error)
            skipped_cells.append({"varied": cell.varied, "error": outcome.error})
        else:
            outcome.result["varied"] = cell.varied
            valid_outcomes.append(outcome)
    runner.compare_cells(valid_outcomes)
    results = [outcome.result for outcome in valid_outcomes]
    record = {"cells": results, "skipped_cells": skipped_cells, "given_config": given_config}
    runner.store_record("run", record)
    return results


# ---- Command line --------------------------------------------------------------------------------

PROGRESS_INTERVAL_SECONDS = 2
_INVALID_INPUT_STATUS = 2

COMMAND = PluginKind[click.Command]("command", "plugins/commands", click.Command)


def _format_value(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return aligned text columns. A float has three decimals, and None is a dash."""
    lines = [list(header), *([_format_value(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded_lines = ("  ".join(map(str.ljust, line, widths, strict=True)) for line in lines)
    return "\n".join(line.rstrip() for line in padded_lines)


def get_model_name(cell: dict[str, Any], role: str) -> str:
    """Return the name of the plugin that has `role`."""
    return cell["config"]["model"]["gate"] if role == "gate" else role


def format_model_name(name: str, score: Mapping[str, Any]) -> str:
    """Return `name` with the label of `score`, which must accompany the model's figures."""
    label = ": ".join(filter(None, [score["label"], score.get("label_note")]))
    return f"{name} ({label})" if label else name


def format_cell_model_name(cell: dict[str, Any], role: str, part: str = "valid") -> str:
    """Return the name of the model in `role`, with the label of its score on `part`."""
    return format_model_name(get_model_name(cell, role), cell[part][role])


def format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())


def format_score_table(results: list[dict[str, Any]]) -> str:
    heldout_header = ["held-out ppl", "95% interval", "bits/token", "bits/byte"]
    heldout_header += ["unknown", "known-token ppl"]
    rows = []
    for number, result in enumerate(results, 1):
        for role, valid_score in result["valid"].items():
            heldout_values: list[object] = [None] * len(heldout_header)
            if score := result.get("heldout", {}).get(role):
                heldout_values = [
                    score["ppl"],
                    "[{low:.3f}, {high:.3f}]".format(**score),
                    score["bits"],
                    score.get("bits_per_byte"),
                    "{unknown} of {positions}".format(**score),
                    score["ppl_known"],
                ]
            name = format_cell_model_name(result, role)
            rows.append([number, name, *heldout_values, valid_score["ppl"]])
    return format_table(["cell", "model", *heldout_header, "valid ppl"], rows)


class PluginGroup(click.Group):
    """A command group whose plugins of `kind`, imported on first use, replace its own commands."""

    def __init__(self, *args: Any, kind: PluginKind[click.Command], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kind = kind

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*self.commands, *sorted(Registry().find_plugins(self.kind))]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        registry = Registry()
        if cmd_name not in registry.find_plugins(self.kind):
            if cmd_name not in self.commands:
                raise make_unknown_name_error(self.kind.name, cmd_name, self.list_commands(ctx))
            return self.commands[cmd_name]
        command = registry.load(self.kind, cmd_name).value
        log_shadowing_files(registry.shadowing_files)
        return command


class ConsoleHandler(logging.StreamHandler[Any]):
    """Prints notices and warnings to standard error, and progress once a job has run for long."""

    def __init__(self) -> None:
        super().__init__()
        self._next_progress_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            self.erase_progress()
            super().emit(record)
        elif time.monotonic() > self._next_progress_time:
            self.show_progress(record)

    def show_progress(self, record: logging.LogRecord) -> None:
        self._next_progress_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
        super().emit(record)

    def erase_progress(self) -> None:
        """Called before any other output."""


class _CompilationListener(numba_event.Listener):  # type: ignore[misc]
    """Announces the first compilation of the process."""

    has_announced = False

    def on_start(self, event: object) -> None:
        if not self.has_announced:
            self.has_announced = True
            log.log(NOTICE, "compiling loops for this machine; later runs will reuse them")

    def on_end(self, event: object) -> None:
        pass


class _ConsoleGroup(PluginGroup):
    """The top command, which prints the log, and one line for an error."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        handler = load_extension(ConsoleHandler)()
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            with numba_event.install_listener("numba:compile", _CompilationListener()):
                return super().main(*args, **kwargs)
        except (HarnessError, OSError, MemoryError) as error:
            message = str(error) or "out of memory"
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}"
            log.error("error: %s", message)
            sys.exit(_INVALID_INPUT_STATUS)
        finally:
            handler.erase_progress()
            log.removeHandler(handler)


def print_result(output: str | bytes, ends_line: bool = True) -> None:
    """Erase the progress bar, if any, and print `output` to standard output."""
    for handler in log.handlers:
        if isinstance(handler, ConsoleHandler):
            handler.erase_progress()
    try:
        click.echo(output, nl=ends_line)
    except OSError as error:
        error.filename = "standard output"
        raise


json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")

overrides_option = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Set a key."
)


@click.group(cls=_ConsoleGroup, kind=COMMAND)
@click.version_option(__version__)
def cli() -> None:
    """Count-based models that people can read."""


@cli.command("run")
@click.argument("config")
@overrides_option
@json_option
def run_command(config: str, overrides: list[str], as_json: bool) -> None:
    """Fit and score every cell of a config."""
    results = run(config, overrides)
    print_result(json.dumps(results, indent=1) if as_json else format_score_table(results))


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for a kernel
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a console that is not UTF-8
    gc.freeze()  # the libraries' objects live until exit, so the collector can skip them
    cli(prog_name="harness")


if __name__ == "__main__":
    import_module("harness").main()  # plugins and cached kernels refer to the engine by this name
