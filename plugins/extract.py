"""Runs a language model and an SAE over text, and writes activation shards."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness import Array, CharacterUnit, HarnessError, compute_sha256, report_progress, split_range

from ._activations.recorder import SaeRecorder
from ._activations.recording import EXTRACT_OUTPUT_KIND, SHARD_VERSION
from ._reading.documents import DocumentReader
from ._reading.files import find_files
from ._storage.guard import OutputGuard, encode_json, get_output_kind, validate_output_directory
from ._tokenizers.files import TOKENIZER_FILE
from ._tokenizers.text import TokenDecoder

DEFAULT_CONTEXT_LENGTH = 128
DEFAULT_SHARD_ROWS = 256
DEFAULT_BATCH_ROWS = 16
MANIFEST_FILE = "extract.json"
VOCABULARY_FILE = "vocabulary.json"
CONFIG_FILE = "programs.toml"
SHARD_PATTERN = "shard-*.npz"
CONFIG_TEXT = f"""# Which tokens and contexts make these features fire?

[activations]
path = "{SHARD_PATTERN}"
vocabulary = "{VOCABULARY_FILE}"
tokenizer = "{TOKENIZER_FILE}"
"""


class _TokenizerInput(CharacterUnit):
    needs_utf8 = True


def _write_shard(file: IO[bytes], recorder: SaeRecorder, rows: Array, batch_rows: int) -> None:
    chunks = []
    for part in split_range(len(rows), batch_rows):
        report_progress("rows of the current shard", part.start, len(rows))
        for chunk in recorder.record_firings(rows[part]):
            chunks.append(chunk._replace(positions=chunk.positions + part.start * rows.shape[1]))
    positions, features, values = map(np.concatenate, zip(*chunks, strict=True))
    np.savez_compressed(
        file,
        tokens=rows,
        indptr=np.searchsorted(positions, np.arange(rows.size + 1)),
        feature=features,
        value=values,
        width=recorder.sae.cfg.d_sae,
        excluded=recorder.excluded_ids,
        signed=(values < 0).any(),
        version=SHARD_VERSION,
    )


def _write_tokenizer_files(directory: Path, guard: OutputGuard, recorder: SaeRecorder) -> None:
    """Write the files that `directory` does not contain yet."""
    tokenizer = recorder.tokenizer.backend_tokenizer
    if not (directory / TOKENIZER_FILE).exists():
        guard.write_bytes(directory / TOKENIZER_FILE, tokenizer.to_str().encode())
    if not (directory / VOCABULARY_FILE).exists():
        strings = TokenDecoder(tokenizer).list_strings()
        guard.write_bytes(directory / VOCABULARY_FILE, encode_json(strings))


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
        guard.delete_files([*shard_paths, directory / VOCABULARY_FILE, directory / TOKENIZER_FILE])
        guard.write_bytes(manifest_path, encode_json(manifest))


def extract_activations(
    text: Sequence[str | Path],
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
        raise HarnessError(f"{text[0]} is empty")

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
                _write_shard(file, recorder, token_rows[part], batch)
    config_path = directory / CONFIG_FILE
    if not config_path.exists():
        guard.write_bytes(config_path, CONFIG_TEXT.encode())
    return config_path
