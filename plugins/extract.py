"""Runs a language model and an SAE over text, and writes activation shards."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import tomli_w

from harness import (
    Array,
    CharacterUnit,
    Config,
    HarnessError,
    compute_sha256,
    log,
    read_config,
    report_progress,
    split_range,
)

from ._activations.recorder import SaeRecorder
from ._activations.recording import EXTRACT_OUTPUT_KIND, SHARD_VERSION, FiringChunk
from ._activations.scan import scan_tokens
from ._activations.settings import SETTINGS, validate_without_grid
from ._reading.documents import DocumentReader
from ._reading.files import find_files
from ._storage.guard import OutputGuard, encode_json, get_output_kind, validate_output_directory
from ._tokenizers.files import TOKENIZER_FILE

DEFAULT_CONTEXT_LENGTH = 128
DEFAULT_SHARD_ROWS = 256
DEFAULT_BATCH_ROWS = 16
MANIFEST_FILE = "extract.json"
VOCABULARY_FILE = "vocabulary.json"
CONFIG_FILE = "programs.toml"
SCAN_CONFIG_FILE = "scanned.toml"
SHARD_PATTERN = "shard-*.npz"
SCAN_FILE = "vocabulary.scan"  # not .npz, so that a directory's shards do not include it
CONFIG_HEADER = f"""# Which tokens and contexts make these features fire?

[activations]
path = "{SHARD_PATTERN}"
"""


class _TokenizerInput(CharacterUnit):
    needs_utf8 = True


def _write_shard(
    file: IO[bytes], recorder: SaeRecorder, tokens: Array, chunks: list[FiringChunk], **arrays: Any
) -> None:
    positions, features, values = map(np.concatenate, zip(*chunks, strict=True))
    np.savez_compressed(
        file,
        tokens=tokens,
        indptr=np.searchsorted(positions, np.arange(tokens.size + 1)),
        feature=features,
        value=values,
        width=recorder.sae.cfg.d_sae,
        excluded=recorder.excluded_ids,
        signed=(values < 0).any(),
        version=SHARD_VERSION,
        **arrays,
    )


def _record_rows(recorder: SaeRecorder, rows: Array, batch_rows: int) -> list[FiringChunk]:
    chunks = []
    for part in split_range(len(rows), batch_rows):
        report_progress("rows of the current shard", part.start, len(rows))
        for chunk in recorder.record_firings(rows[part]):
            chunks.append(chunk._replace(positions=chunk.positions + part.start * rows.shape[1]))
    return chunks


def _write_tokenizer_files(directory: Path, guard: OutputGuard, recorder: SaeRecorder) -> None:
    """Write the files that `directory` does not contain yet."""
    if recorder.fast_tokenizer and not (directory / TOKENIZER_FILE).exists():
        guard.write_bytes(directory / TOKENIZER_FILE, recorder.fast_tokenizer.to_str().encode())
    if not (directory / VOCABULARY_FILE).exists():
        guard.write_bytes(directory / VOCABULARY_FILE, encode_json(recorder.list_token_strings()))


def _write_scan(
    path: Path, guard: OutputGuard, recorder: SaeRecorder, config: Config, batch_rows: int
) -> None:
    guard.require_replaceable(path)
    tokens, chunks, row_count = scan_tokens(recorder, config, batch_rows)
    with guard.open(path) as file:
        _write_shard(file, recorder, tokens, chunks, prefix_rows=row_count)


def _write_config(directory: Path, guard: OutputGuard) -> None:
    """Name the files that `directory` has, unless the user has edited its config."""
    path = directory / CONFIG_FILE
    files = {"vocabulary": VOCABULARY_FILE, "tokenizer": TOKENIZER_FILE, "scan": SCAN_FILE}
    lines = [f'{key} = "{name}"\n' for key, name in files.items() if (directory / name).exists()]
    if not path.exists() or get_output_kind(path) == EXTRACT_OUTPUT_KIND:
        guard.write_bytes(path, "".join([CONFIG_HEADER, *lines]).encode())
    elif (directory / SCAN_FILE).exists() and SCAN_FILE.encode() not in path.read_bytes():
        log.warning('%s was edited: add scan = "%s" to its [activations]', path, SCAN_FILE)


def _find_changed_settings(manifest_path: Path, manifest: dict[str, Any]) -> list[str]:
    """Return the keys of `manifest` that the stored one lacks or has with another value."""
    try:
        stored = dict(json.loads(manifest_path.read_bytes()))
    except OSError, ValueError, TypeError:
        stored = {}
    return [key for key, value in manifest.items() if stored.get(key) != value]


def _prepare_directory(directory: Path, guard: OutputGuard, manifest: dict[str, Any]) -> None:
    """Write the manifest. Existing shards must match it, or with `guard.force` are deleted."""
    manifest_path = directory / MANIFEST_FILE
    changed_settings = _find_changed_settings(manifest_path, manifest)
    shard_paths = sorted(directory.glob(SHARD_PATTERN))
    if shard_paths and changed_settings and not guard.force:
        raise HarnessError(
            f"{directory} has shards that are not known to have this run's "
            f"{', '.join(changed_settings)}: choose another --out, or replace them with --force"
        )
    if changed_settings:
        guard.require_replaceable(manifest_path)
        other_paths = [directory / name for name in (VOCABULARY_FILE, TOKENIZER_FILE, SCAN_FILE)]
        guard.delete_files([*shard_paths, *other_paths])
        guard.write_bytes(manifest_path, encode_json(manifest))


def extract_activations(
    text: str | Path | Sequence[str | Path],
    sae: str,
    out: str | Path,
    model: str | None = None,
    sae_id: str | None = None,
    rows: int | None = None,
    context: int | None = None,
    shard_rows: int = DEFAULT_SHARD_ROWS,
    batch: int = DEFAULT_BATCH_ROWS,
    device: str | None = None,
    encoding: str = "utf-8",
    force: bool = False,
    format: str | None = None,
    field: str | None = None,
    scan_vocabulary: bool = False,
) -> Path:
    """Write the shards that `out` does not contain yet. Return a config for `harness programs`."""
    directory = validate_output_directory(out)
    text_paths = find_files(text, "TEXT")
    reader_options = {"encoding": encoding, "format": format, "field": field}
    reader = DocumentReader(_TokenizerInput(), reader_options)
    documents = [str(item) for path in text_paths for item in reader.read_documents(path).values()]
    recorder = SaeRecorder(model, sae, sae_id, device)
    context_length = context or recorder.metadata.context_size or DEFAULT_CONTEXT_LENGTH
    max_length = recorder.max_length or context_length
    if context_length > max_length:
        raise HarnessError(
            f"--context is {context_length}, and {recorder.model_name} reads at most {max_length}"
        )
    recorder.require_row_memory(context_length)
    token_rows = recorder.tokenize_rows(documents, context_length)[:rows]
    if not len(token_rows):
        raise HarnessError(f"{text_paths[0]} is empty")
    recorded_rows = recorder.mask_rows(token_rows)

    manifest = recorder.describe_networks() | {
        "rows": compute_sha256(token_rows.tobytes()),
        "context": context_length,
        "shard_rows": shard_rows,
    }
    guard = OutputGuard(EXTRACT_OUTPUT_KIND, force, text_paths)
    _prepare_directory(directory, guard, json.loads(json.dumps(manifest, default=str)))
    _write_tokenizer_files(directory, guard, recorder)
    for number, part in enumerate(split_range(len(token_rows), shard_rows)):
        path = directory / f"shard-{number:05}.npz"
        if get_output_kind(path) != EXTRACT_OUTPUT_KIND:
            with guard.open(path) as file:
                chunks = _record_rows(recorder, token_rows[part], batch)
                _write_shard(file, recorder, recorded_rows[part], chunks)
    _write_config(directory, guard)
    if scan_vocabulary and get_output_kind(directory / SCAN_FILE) != EXTRACT_OUTPUT_KIND:
        given_config = read_config(directory / CONFIG_FILE, schema=SETTINGS)
        config = validate_without_grid(given_config)
        _write_scan(directory / SCAN_FILE, guard, recorder, config, batch)
        _write_config(directory, guard)
    return directory / CONFIG_FILE


def scan_activations(
    activations: str | Path,
    sae: str,
    out: str | Path,
    model: str | None = None,
    sae_id: str | None = None,
    batch: int = DEFAULT_BATCH_ROWS,
    device: str | None = None,
    force: bool = False,
) -> Path:
    """Scan the vocabulary for the config `activations`. Return a copy of it that uses the scan."""
    directory = validate_output_directory(out)
    given_config = read_config(activations, schema=SETTINGS)
    config = validate_without_grid(given_config)
    guard = OutputGuard(EXTRACT_OUTPUT_KIND, force, [Path(activations)])
    guard.require_replaceable(directory / SCAN_CONFIG_FILE)
    recorder = SaeRecorder(model, sae, sae_id, device)
    _write_scan(directory / SCAN_FILE, guard, recorder, config, batch)
    given_config["activations"]["scan"] = SCAN_FILE
    guard.write_bytes(directory / SCAN_CONFIG_FILE, tomli_w.dumps(given_config).encode())
    return directory / SCAN_CONFIG_FILE
