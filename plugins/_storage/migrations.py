"""Turns the content of an older saved model into the current one, with the same predictions."""

from typing import Any

import numpy as np

from harness import Array

from .._tokenizers.files import make_deterministic

VERSION_2_PROBE_LENGTH = 64
TOKENS_PER_VERSION_2_FOLD = 60_000
MIN_VERSION_2_FOLDS = 20
NEW_DISCOUNT_COLUMNS = 3  # those of Kneser-Ney, just before the bias


def _migrate_version_1(header: dict[str, Any], arrays: dict[str, Array]) -> None:
    header.setdefault("is_open", header["config"]["corpus"]["vocabulary"] == "open")
    header.setdefault("unit_options", {})
    header.setdefault("unseen_symbols", None)
    header.setdefault("plugin_data", {})
    arrays.setdefault("document_starts", np.zeros(1, np.int64))


def _migrate_version_2(header: dict[str, Any], arrays: dict[str, Array]) -> None:
    header["omitted_symbols"] = []
    if definition := header["unit_options"].get("tokenizer"):
        header["unit_options"]["tokenizer"] = make_deterministic(definition)
    arrays["probe_ranges"] = np.array([[1, min(VERSION_2_PROBE_LENGTH, len(arrays["symbols"]))]])
    config = header["config"]
    fit_config = config["fit"]
    token_count = len(arrays["symbols"])
    fold_count = max(MIN_VERSION_2_FOLDS, token_count // TOKENS_PER_VERSION_2_FOLD)
    block_count = fit_config.get("folds", fold_count) * fit_config.get("min_blocks", 5)
    fit_config["block"] = max(1, min(fit_config["block"], token_count // block_count))

    model_config = config["model"]
    names = {"gate": model_config["gate"]} | {name: name for name in model_config["baselines"]}
    for role, name in names.items():
        if name == "tree":
            arrays[f"{role}/unknown_share"] = np.zeros(1)
        if name == "discount":
            theta = arrays[f"{role}/theta"]
            arrays[f"{role}/theta"] = np.insert(theta, [-1] * NEW_DISCOUNT_COLUMNS, 0, axis=1)
            arrays[f"{role}/spread"] = np.pad(arrays[f"{role}/spread"], (0, NEW_DISCOUNT_COLUMNS))
            arrays[f"{role}/discounts"] = np.full((model_config["depth"] + 1, 4), 0.5)


def migrate_model(version: int, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Update `header` and `arrays`, which are from a file of `version`."""
    for migrate in (_migrate_version_1, _migrate_version_2)[version - 1 :]:
        migrate(header, arrays)
