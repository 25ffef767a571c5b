"""Measures whether each feature or view helps, using only the validation text."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from harness import (
    Config,
    ConfigSource,
    GridCell,
    HarnessError,
    RunComponents,
    list_values,
    log,
    read_config,
    read_corpus,
)

from ._ablation.trials import (
    DEFAULT_SEED_COUNT,
    TrialPlanner,
    list_seeds,
    read_single_config,
    replace_seed,
    resolve_validation_config,
    shrink_config,
)
from ._ablation.verdicts import compute_perplexities, estimate_change, estimate_seed_spread
from ._runs.runner import StoringRunner
lazy from ._ablation.masking import MaskingCellRunner


def _register_functions(
    config: Config, items: Sequence[str | Callable[..., Any]]
) -> tuple[Config, list[str]]:
    """Return `config` with the functions among `items` as inline plugins, and all their names."""
    names = []
    for item in list_values(items):
        key = "views" if getattr(item, "plugin_kind", None) == "view" else "features"
        named = read_config({"plugins": config.get("plugins", {}), "model": {key: item}})
        config = config | {"plugins": named["plugins"]}
        names.append(named["model"][key])
    return config, names


def ablate(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    only: Sequence[str | Callable[..., Any]] = (),
    columns: bool = False,
    out: str | Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
    seeds: int = DEFAULT_SEED_COUNT,
    full: bool = False,
) -> dict[str, Any]:
    """Return what `harness ablate --json` prints. `delta` is the change's effect on perplexity."""
    runner = StoringRunner(out, scheduler, force)
    raw_config, names = _register_functions(read_single_config(config, overrides), only)
    base_config = resolve_validation_config(raw_config)
    seed_list = list_seeds(RunComponents(base_config), seeds)
    corpus = read_corpus(base_config["corpus"], base_config["split"])
    quick_settings: dict[str, Any] = {}
    if not full:
        base_config, quick_settings = shrink_config(base_config, corpus.train.target_count)
    components = RunComponents(base_config)
    planner = TrialPlanner(components, corpus)
    trials = [planner.plan_named_trial(name) for name in names] or planner.plan_all_trials(columns)

    configs = [base_config, *(trial.apply(base_config) for trial in trials)]
    cells = [GridCell({}, replace_seed(item, seed)) for item in configs for seed in seed_list]
    if base_config["model"]["gate"] == "tree" and not (full or scheduler):
        runner.prepare_directory(corpus)
        masking_runner = MaskingCellRunner(components, corpus, planner, trials, bool(out))
        outcomes = masking_runner.run_configs([cell.config for cell in cells])
    else:
        outcomes = runner.run_cells(cells, corpus)
    base_outcomes, *trial_outcomes = itertools.batched(outcomes, len(seed_list), strict=True)
    if base_outcomes[0].error:
        raise HarnessError(base_outcomes[0].error)
    base_losses = [outcome.losses for outcome in base_outcomes]
    completed_trials = []
    for trial, seed_outcomes in zip(trials, trial_outcomes, strict=True):
        if error := seed_outcomes[0].error:
            log.warning("skipping %s: %s", trial.name, error)
        else:
            label = seed_outcomes[0].result["valid"]["gate"]["label"]
            completed_trials.append((trial, label, [outcome.losses for outcome in seed_outcomes]))

    spread = estimate_seed_spread([base_losses, *(losses for *_, losses in completed_trials)])
    rows: list[dict[str, Any]] = []
    for trial, label, losses in completed_trials:
        change = estimate_change(base_losses, losses, spread, len(completed_trials))
        row = {"name": trial.name, "kind": trial.kind.name, "change": trial.change, "label": label}
        rows.append(row | change._asdict() | {"verdict": change.get_verdict(trial.is_addition)})
    rows.sort(key=lambda row: row["delta"] if row["change"] == "added" else -row["delta"])
    record = {
        "config": base_config,
        "quick": quick_settings,
        "checksums": corpus.checksums,
        "shadowing_files": components.registry.shadowing_files,
        "valid": base_outcomes[0].result["valid"]["gate"],
        "mean_ppl": float(compute_perplexities(base_losses).mean()),
        "seeds": seed_list,
        "seed_deviation": spread.deviation,
        "notes": sorted({note for item in outcomes for note in item.result.get("notes", [])}),
        "rows": rows,
    }
    runner.store_record("ablation", record)
    return record
