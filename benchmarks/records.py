"""Perplexity, time and memory of the best configs."""

import json
from pathlib import Path

from harness import ROOT

from .timing import HARNESS, SCRATCH_DIRECTORY, Row, measure_once

RECORD_CONFIGS = (
    *("best", "adaptive", "nanogpt"),
    *("ptb", "ptb_adaptive", "wikitext2", "wikitext2_adaptive"),
)


def _measure_config(config_name: str) -> Row:
    config = ROOT / "configs" / f"{config_name}.toml"
    cost = measure_once([*HARNESS, "run", config, f"--out={SCRATCH_DIRECTORY}"])
    [cell] = json.loads(Path(SCRATCH_DIRECTORY, "results.json").read_bytes())["cells"]
    return {
        "config": config.name,
        "valid": f"{cell['valid']['gate']['ppl']:.3f}",
        "held-out": f"{cell['heldout']['gate']['ppl']:.3f}",
        "Kneser-Ney": f"{cell['heldout']['kneser_ney']['ppl']:.3f}",
        "seconds": cost.seconds,
        "MB": cost.megabytes,
    }


def measure_records() -> list[Row]:
    return [_measure_config(name) for name in RECORD_CONFIGS]
