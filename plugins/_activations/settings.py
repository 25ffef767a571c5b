"""The config of `harness programs` and `harness apply`."""

from pathlib import Path

from harness import (
    MAX_TOKEN_ID,
    PLUGIN_SETTINGS,
    Config,
    PathOrName,
    Schema,
    Setting,
    validate_config,
)

MAX_PROGRAM_SIZE = 10_000

SETTINGS: Schema = {
    "activations": {
        "path": Setting(Path, many=True),
        "vocabulary": Setting(Path),
        "tokenizer": Setting(PathOrName),
        "scan": Setting(Path),
        "threshold": Setting(float, 0.0),
        "relative_threshold": Setting(float, low=0, high=1),
        "signed": Setting(bool),
        "exclude": Setting(list, []),
        "features": Setting(int, low=1, high=MAX_TOKEN_ID),
        "rows": Setting(int, low=2),
    },
    "split": {"tail": Setting(float, 0.2, low=0, high=1)},
    "programs": {
        "method": Setting(str, "context"),
        "max_tokens": Setting(int, 50, low=0, high=MAX_PROGRAM_SIZE),
        "max_clauses": Setting(int, low=0, high=MAX_PROGRAM_SIZE),
        "min_gain": Setting(float, 0.0015, low=0, high=1),
        "rare_threshold": Setting(float, 0.55, low=0, high=1),
        "evidence": Setting(float, 1.0, low=0, high=1_000),
    },
    "plugins": PLUGIN_SETTINGS,
}


def validate_without_grid(config: Config) -> Config:
    """Return the validated config of `read_config`, with its own settings and not its grid's."""
    tables = {name: table for name, table in config.items() if name != "grid"}
    return validate_config(tables, SETTINGS)
