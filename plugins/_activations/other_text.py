"""Opens other activations of a run's SAE, with the run's definition of a firing."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from harness import Config, ConfigSource, HarnessError, read_config

from .program import Program
from .settings import SETTINGS, validate_without_grid
from .table import ActivationTable

INHERITED_KEYS = ("threshold", "relative_threshold", "signed", "exclude")


def resolve_other_config(
    record: dict[str, Any], config: ConfigSource, overrides: Iterable[str] = ()
) -> Config:
    """Return `config` without a split, and with the INHERITED_KEYS of the run as its defaults."""
    unresolved = read_config(config, overrides, SETTINGS)
    run_settings = record["config"]["activations"]
    inherited = {key: run_settings[key] for key in INHERITED_KEYS if key in run_settings}
    unresolved["activations"] = inherited | unresolved.get("activations", {})
    validated = validate_without_grid(unresolved)
    return {name: validated[name] for name in ("activations", "plugins")}


def open_other_table(
    record: dict[str, Any], programs: list[Program], config: Config, scheduler: str | None = None
) -> ActivationTable:
    if config["activations"].get("relative_threshold") and "train_maximum" not in programs[0]:
        raise HarnessError(
            "activations.relative_threshold needs each feature's train maximum, which this run "
            "lacks: run `harness programs` again"
        )
    maxima = np.zeros(record["features"], np.float32)
    for program in programs:
        maxima[program["feature"]] = program.get("train_maximum", 0)
    table = ActivationTable(config, scheduler, train_maxima=maxima)
    width = table.stated_feature_count
    if width and (width < record["features"] or record.get("stated_features", 0) not in (0, width)):
        raise HarnessError(
            f"{table.input_paths[0]} has {width:,} features, and the run has "
            f"{record['features']:,}: they are not from the same SAE"
        )
    return table
