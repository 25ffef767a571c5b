"""Reads a delphi cache: `<hookpoint>/<first>_<last>.safetensors`, each with a range of latents."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness import MAX_TOKEN_ID, Array, HarnessError, plugin

from .._activations.recording import FiringChunk, Recording, Shard, TokenBlock
from .._extras import import_extra

CONFIG_FILE = "config.json"


class LatentRange(NamedTuple):
    first: int
    last: int
    path: Path


def _parse_range(path: Path) -> LatentRange:
    first, last = path.stem.split("_")
    return LatentRange(int(first), int(last), path)


def _load_tensors(path: Path, *names: str) -> list[Array]:
    safetensors = import_extra("safetensors", "delphi")
    try:
        with safetensors.safe_open(path, "np") as file:
            return [file.get_tensor(name) for name in names]
    except (safetensors.SafetensorError, TypeError) as error:
        raise HarnessError(f"{path} is truncated, or not a delphi shard: {error}") from error


def _read_firings(latents: LatentRange, tokens: Array) -> Iterator[FiringChunk]:
    path = latents.path
    shard_tokens, locations, values = _load_tensors(path, "tokens", "locations", "activations")
    if not np.array_equal(shard_tokens, tokens):
        raise HarnessError(f"{path}: its tokens differ from those of the other shards")
    if locations.shape != (values.size, 3) or values.ndim != 1 or locations.dtype.kind not in "iu":
        raise HarnessError(
            f"{path}: lengths do not match: locations must be integers of shape "
            f"({values.size}, 3), not {locations.shape}"
        )
    locations = locations.astype(np.int64)  # the stored type would overflow below
    limits = (*tokens.shape, latents.last + 1 - latents.first)
    if ((locations < 0) | (locations >= limits)).any():
        raise HarnessError(f"{path}: a location's sequence, position or latent is out of range")
    sequences, offsets, local_latents = locations.T
    yield FiringChunk(sequences * tokens.shape[1] + offsets, local_latents + latents.first, values)


def _read_model_name(hookpoint_directory: Path) -> str | None:
    path = hookpoint_directory / CONFIG_FILE
    if not path.exists():
        return None
    try:
        name = dict(json.loads(path.read_bytes())).get("model_name")
    except (ValueError, TypeError) as error:
        raise HarnessError(f"{path} is not a JSON object: {error}") from error
    return str(name) if name else None


@plugin("reader")
class DelphiReader:
    def accepts_file(self, path: Path) -> bool:
        return bool(re.fullmatch(r"\d+_\d+\.safetensors", path.name))

    def open_files(self, paths: list[Path]) -> Recording:
        hookpoints = sorted({str(path.parent) for path in paths})
        if len(hookpoints) > 1:
            raise HarnessError(f"activations.path must name one hookpoint: {', '.join(hookpoints)}")
        ranges = sorted(map(_parse_range, paths))
        feature_count = 0
        for first, last, path in ranges:
            if first != feature_count:
                raise HarnessError(
                    f"{path} starts at latent {first}, not {feature_count}: "
                    "a shard is missing or repeated"
                )
            feature_count = last + 1
        if feature_count > MAX_TOKEN_ID:
            raise HarnessError(f"{ranges[-1].path}: the limit is {MAX_TOKEN_ID:,} features")
        [tokens] = _load_tensors(paths[0], "tokens")
        shards = [Shard(item.path, 0, partial(_read_firings, item, tokens)) for item in ranges]
        return Recording(
            [TokenBlock(paths[0], tokens)],
            shards,
            feature_count,
            tokenizer=_read_model_name(paths[0].parent),
        )
