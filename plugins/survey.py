"""Compares the main models on a user's own text, which needs no config."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from harness import (
    Config,
    ConfigSource,
    GridCell,
    HarnessError,
    add_defaults,
    apply_presets,
    list_values,
    load_cells,
    nest_parameter_tables,
    read_config,
    run_grid,
)

from ._runs.runner import StoringRunner
from ._storage.guard import OutputGuard
from ._storage.run_store import TOKENIZATION_KEYS, find_best_cell

BEST_CONFIG_FILE = "best.toml"
CHAIN_GATES = ("kneser_ney", "linear", "discount")
# The keys of [corpus] that say what a token is. The others describe its files.
TOKEN_KEYS = (*TOKENIZATION_KEYS, "vocabulary")


def replace_corpus(config: ConfigSource, paths: Sequence[str | Path]) -> Config:
    """Return `config` for the text in `paths`, without its own files, checksums and split."""
    tables = read_config(config)
    corpus_config = {
        key: item for key, item in tables.get("corpus", {}).items() if key in TOKEN_KEYS
    }
    tables["corpus"] = corpus_config | {"path": list(map(str, list_values(paths)))}
    tables.pop("split", None)
    for key in list(tables.get("grid", {})):
        table, _, name = key.partition(".")
        if table == "split" or (table == "corpus" and name not in TOKEN_KEYS):
            del tables["grid"][key]
    return tables


def _make_cell(config: Config) -> GridCell:
    if config.get("grid"):
        raise HarnessError(
            "--corpus without a config compares its own models: a grid needs a config"
        )
    [(_, resolved)] = load_cells(config)
    varied = {
        "model.gate": resolved["model"]["gate"],
        "model.adaptive": resolved["model"]["adaptive"],
    }
    return GridCell(varied, resolved)


def _list_candidates(given_config: Config) -> list[Config]:
    """Return the config of each model. All have the depth that suits the tree gate."""
    if given_config.get("model", {}).keys() & {"gate", "adaptive"}:
        raise HarnessError(
            "--corpus without a config compares several gates: to choose, give a config"
        )
    tree_config = add_defaults(
        given_config, {"model": {"gate": "tree", "baselines": ["kneser_ney"]}}
    )
    resolved = _make_cell(tree_config).config
    candidates = []
    for gate in CHAIN_GATES:
        baselines = [] if gate == "kneser_ney" else ["kneser_ney"]
        model_config = {"gate": gate, "depth": resolved["model"]["depth"], "baselines": baselines}
        chain_config = add_defaults(given_config, {"model": model_config})
        chain_config["model"].pop("views", None)
        candidates.append(chain_config)
    unit_config = {"corpus": {"unit": resolved["corpus"]["unit"]}}
    tree_config = apply_presets("survey_presets", add_defaults(tree_config, unit_config))
    return [*candidates, tree_config, add_defaults(tree_config, {"model": {"adaptive": True}})]


def survey_models(
    paths: Sequence[str | Path],
    overrides: Iterable[str] = (),
    out: str | Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
) -> list[dict[str, Any]]:
    """Return what `harness run --corpus PATH --json` prints. `out` also gets BEST_CONFIG_FILE."""
    runner = StoringRunner(out, scheduler, force)
    guard = OutputGuard("best config", force, list(map(Path, list_values(paths))))
    if out:
        guard.require_replaceable(Path(out, BEST_CONFIG_FILE))
    given_config = read_config(replace_corpus({}, paths), overrides)
    candidates = _list_candidates(given_config)
    cells = list(map(_make_cell, candidates))
    results = run_grid(cells, runner, given_config)
    if out:
        best_index = [cell.varied for cell in cells].index(
            results[find_best_cell(results)]["varied"]
        )
        content = tomli_w.dumps(nest_parameter_tables(candidates[best_index])).encode()
        guard.write_bytes(Path(out, BEST_CONFIG_FILE), content)
    return results
