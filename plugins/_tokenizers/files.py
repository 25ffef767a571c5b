"""Finds and loads a Hugging Face tokenizer, through the `tokenizers` library."""

import json
from pathlib import Path
from typing import Any

from harness import HarnessError, decode_text

from .._extras import import_extra

TOKENIZER_FILE = "tokenizer.json"
ADDED_UNKNOWN_TOKEN = "<unknown text>"
# These characters have, between them, every byte that UTF-8 uses.
PROBE_CODE_POINTS = (*range(0x801), *range(0x1000, 0x110000, 0x1000))


def _find_tokenizer_file(name: str, key: str) -> Path:
    path = Path(name)
    if path.is_absolute() or path.is_dir():
        return path / TOKENIZER_FILE if path.is_dir() else path
    hub = import_extra("huggingface_hub", "subword")
    try:
        return Path(hub.hf_hub_download(name, TOKENIZER_FILE))
    except Exception as error:  # the hub's client and the network each have their own exceptions
        reason, _, _ = str(error).partition("\n")
        raise HarnessError(
            f"{key}: '{name}' is not a file, and its {TOKENIZER_FILE} cannot be "
            f"downloaded from Hugging Face: {reason}"
        ) from error


def build_tokenizer(definition: str) -> Any:
    """`definition` is the content of a TOKENIZER_FILE."""
    tokenizer = import_extra("tokenizers", "subword").Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0


def make_deterministic(definition: str) -> str:
    """Return `definition` without padding, truncation or dropout."""
    content = json.loads(definition) | {"padding": None, "truncation": None}
    if content["model"].get("dropout"):
        content["model"]["dropout"] = None
    return json.dumps(content)


def find_unknown_id(definition: str, tokenizer: Any) -> int | None:
    model = json.loads(definition)["model"]
    if model.get("unk_token"):
        return tokenizer.token_to_id(model["unk_token"])
    return model.get("unk_id")


def add_unknown_token(definition: str, tokenizer: Any) -> tuple[str, Any]:
    """Give a BPE tokenizer a token for the characters that it would drop, if there are any."""
    content = json.loads(definition)
    model = content["model"]
    if "merges" not in model or model.get("unk_token"):
        return definition, tokenizer
    vocabulary = tokenizer.get_vocab()  # with the added tokens, so that they keep their ids
    unknown_id = max(vocabulary.values()) + 1
    model["vocab"] = vocabulary | {ADDED_UNKNOWN_TOKEN: unknown_id}
    model["unk_token"] = ADDED_UNKNOWN_TOKEN
    new_definition = json.dumps(content, sort_keys=True)
    new_tokenizer = build_tokenizer(new_definition)
    probe = new_tokenizer.encode("".join(map(chr, PROBE_CODE_POINTS)), add_special_tokens=False)
    return (new_definition, new_tokenizer) if unknown_id in probe.ids else (definition, tokenizer)


def load_tokenizer(name: str, key: str) -> tuple[str, Any]:
    """Return the deterministic definition and the tokenizer that `key` names."""
    path = _find_tokenizer_file(name, key)
    try:
        text = decode_text(path.read_bytes(), path, "utf-8", f"name a {TOKENIZER_FILE}")
        definition = make_deterministic(text)
        return definition, build_tokenizer(definition)
    except HarnessError:
        raise
    except Exception as error:  # tokenizers raises the base class
        raise HarnessError(f"{key}: cannot load {path}: {error}") from error
