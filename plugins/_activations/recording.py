"""The interface of activation readers."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from harness import Array, PluginKind

SHARD_VERSION = 1
EXTRACT_OUTPUT_KIND = "output of `harness extract`"


class FiringChunk(NamedTuple):
    """Each array has one element per firing."""

    positions: Array  # indices into the flattened rows of the shard's block
    features: Array
    values: Array


class TokenBlock(NamedTuple):
    path: Path
    tokens: Array  # [row_count, context_length] token ids


class Shard(NamedTuple):
    path: Path
    block_index: int  # in `Recording.blocks`
    read_chunks: Callable[[], Iterable[FiringChunk]]


class Recording(NamedTuple):
    """What a reader found. Tokens are held in memory, and firings are streamed.

    Attributes:
        feature_count: the width of the SAE, or 0 if the files do not state it.
        excluded_ids: the BOS and padding ids, if the files state them.
        vocabulary: the string of each token id, if the files include it.
        labels: a description of each feature, if known.
        tokenizer: the Hugging Face name of the model, if the files state it.
        is_signed: whether a negative value is a firing, as for an AbsTopK SAE.
        prefix_row_count: for a vocabulary scan, how many first rows its prefixes came from.
    """

    blocks: list[TokenBlock]
    shards: list[Shard]
    feature_count: int = 0
    excluded_ids: frozenset[int] = frozenset()
    vocabulary: list[str] | None = None
    labels: tuple[str, ...] = ()
    tokenizer: str | None = None
    is_signed: bool = False
    prefix_row_count: int = 0


class Reader(Protocol):
    """Reads one format of recorded activations. It is constructed without arguments."""

    def accepts_file(self, path: Path, /) -> bool: ...

    def open_files(self, paths: list[Path], /) -> Recording: ...


READER = PluginKind[type[Reader]]("reader", "plugins/readers", Reader)
