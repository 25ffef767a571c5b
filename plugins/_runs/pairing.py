"""The paired difference between two cells on one text: in perplexity, or else in bits per byte."""

from collections.abc import Sequence
from typing import Any

from harness import CellOutcome, compute_interval, compute_perplexity_change, draw_bootstrap_counts

from .._storage.run_store import identify_tokens

READER_KEYS = ("format", "field", "encoding")
FOLD_KEYS = ("recipe", "folds", "block", "min_blocks")


def _identify_text(result: dict[str, Any]) -> list[Any]:
    """Return a value that is equal for the cells whose last scores are of the same text."""
    config = result["config"]
    identity = [
        list(result["checksums"].values()),
        len(result.get("duplicate_files", [])),
        "heldout" in result,
        config["split"],
        [config["corpus"].get(key) for key in READER_KEYS],
    ]
    if config["split"].keys() - {"tail", "ranges"}:  # random offsets, in the unit's tokens
        identity.append(config["corpus"]["unit"])
    if "heldout" not in result and "valid" not in config["corpus"]:
        identity += [identify_tokens(result), *map(config["fit"].get, FOLD_KEYS)]
    return identity


def compare_outcomes(base: CellOutcome, new: CellOutcome) -> dict[str, Any] | None:
    """Return the change from `base`, with its 95% interval and its `measure`, if there is one."""
    if _identify_text(base.result) != _identify_text(new.result):
        return None
    if identify_tokens(base.result) == identify_tokens(new.result):
        change = compute_perplexity_change(base.losses, new.losses, new.arrays.get("is_unknown"))
        return change | {"measure": "ppl"}
    if "block_rates" not in base.arrays or "block_rates" not in new.arrays:
        return None
    changes = new.arrays["block_rates"] - base.arrays["block_rates"]
    resamples = draw_bootstrap_counts(len(changes)) @ changes / len(changes)
    return {
        "delta": float(changes.mean()),
        **compute_interval(resamples),
        "measure": "bits_per_byte",
    }


def add_changes(outcomes: Sequence[CellOutcome]) -> None:
    """Add `versus` to each result: its change from the first cell with its tokens, or its text."""
    first_by_tokens: dict[str, int] = {}
    first_by_text: dict[str, int] = {}
    for index, outcome in enumerate(outcomes):
        text_key = repr(_identify_text(outcome.result))
        text_index = first_by_text.setdefault(text_key, index)
        base_index = first_by_tokens.setdefault(text_key + identify_tokens(outcome.result), index)
        if base_index == index:
            base_index = text_index
        if base_index != index and (change := compare_outcomes(outcomes[base_index], outcome)):
            outcome.result["versus"] = {"cell": base_index, **change}
