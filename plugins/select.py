"""Chooses features and views by forward and backward selection on the validation text."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from harness import (
    CellOutcome,
    CellRunner,
    Config,
    ConfigSource,
    Corpus,
    HarnessError,
    PluginKind,
    RunComponents,
    list_values,
    log,
    log_shadowing_files,
    map_in_threads,
    nest_parameter_tables,
    read_corpus,
)

from ._ablation.trials import (
    CONFIG_KEY_BY_KIND,
    DEFAULT_SEED_COUNT,
    Trial,
    TrialPlanner,
    list_seeds,
    read_single_config,
    replace_seed,
    resolve_validation_config,
    shrink_config,
)
from ._ablation.verdicts import (
    Change,
    SeedLosses,
    compute_perplexities,
    estimate_change,
    estimate_seed_spread,
)
from ._storage.guard import OutputGuard
from ._storage.run_directory import RunDirectory
lazy from ._ablation.masking import MaskingCellRunner

SELECTED_CONFIG_FILE = "selected.toml"

type Step = dict[str, Any]


class _Candidate(NamedTuple):
    name: str
    kind: PluginKind[Any]


class _FittedConfig(NamedTuple):
    config: Config
    losses: SeedLosses
    theta: dict[str, float]


class _TrialResult(NamedTuple):
    trial: Trial
    fitted: _FittedConfig
    change: Change


class _StepwiseSearch:
    """Holds the current config, and changes it one step at a time.

    Attributes:
        candidates: every column and key of the plugins that work.
        steps: the changes that were accepted so far.
    """

    def __init__(
        self,
        components: RunComponents,
        corpus: Corpus,
        seeds: list[int],
        on_step: Callable[[Step], None],
        is_quick: bool,
    ) -> None:
        self.planner = TrialPlanner(components, corpus)
        self.steps: list[Step] = []
        self.notes: set[str] = set()
        self.label = ""
        self._registry = components.registry
        trials = self.planner.plan_all_trials(includes_members=False)
        self.candidates = [
            _Candidate(member, trial.kind)
            for trial in trials
            for member in self.planner.list_members(trial.kind, trial.name)
        ]
        self._is_quick = is_quick
        self._runner: CellRunner
        if is_quick and components.model_names["gate"] == "tree":
            self._runner = MaskingCellRunner(components, corpus, self.planner, trials, False)
        else:
            self._runner = CellRunner(components.recipe(corpus, components.depth), components.depth)
        self._seeds = seeds
        self._on_step = on_step
        self.current = self._fit_config(components.config, initial_theta={})
        self._all_losses = [self.current.losses]

    def _fit_config(self, config: Config, initial_theta: dict[str, float]) -> _FittedConfig:
        def run_seed(seed: int) -> CellOutcome:
            components = RunComponents(replace_seed(config, seed), self._registry)
            return self._runner.run_cell(components, initial_theta)

        map_seeds: Any = map_in_threads if self._is_quick else map  # full fits need more memory
        outcomes = list(map_seeds(run_seed, self._seeds))
        for outcome in outcomes:
            if outcome.error:
                raise HarnessError(outcome.error)
            self.notes.update(outcome.result["notes"])
        self.label = outcomes[0].result["valid"]["gate"]["label"] or self.label
        losses = [outcome.losses for outcome in outcomes]
        return _FittedConfig(config, losses, outcomes[0].result["theta"])

    def _run_trial(self, trial: Trial) -> _TrialResult:
        log.info("trying %s %s", trial.name, trial.change)
        fitted = self._fit_config(trial.apply(self.current.config), self.current.theta)
        if len(self._seeds) > 1:
            self._all_losses.append(fitted.losses)
        spread = estimate_seed_spread(self._all_losses)
        change = estimate_change(self.current.losses, fitted.losses, spread)
        return _TrialResult(trial, fitted, change)

    def _accept_trial(self, result: _TrialResult) -> None:
        trial = result.trial
        step = {"name": trial.name, "kind": trial.kind.name, "change": trial.change}
        self.current = result.fitted
        self.steps.append(step | result.change._asdict())
        self._on_step(self.steps[-1])

    def _try_addition(self, candidate: _Candidate) -> _TrialResult | None:
        try:
            trial = self.planner.plan_trial(*candidate, self.current.config)
            return self._run_trial(trial) if trial.is_addition else None
        except HarnessError as error:
            log.warning("skipping %s: %s", candidate.name, error)
            return None

    def add_best_candidates(self) -> bool:
        """Repeatedly add the best candidate that helps, and return whether any did.

        A candidate's gain seldom grows when others are added, so only the one with the best
        earlier delta is refitted (Minoux's lazy greedy algorithm).
        """
        initial_step_count = len(self.steps)
        deltas = dict.fromkeys(self.candidates, -math.inf)
        fresh_results: dict[_Candidate, _TrialResult] = {}
        while deltas:
            candidate = min(deltas, key=deltas.__getitem__)
            if candidate in fresh_results:
                self._accept_trial(fresh_results[candidate])
                fresh_results.clear()
                del deltas[candidate]
                continue
            result = self._try_addition(candidate)
            if result and result.change.get_verdict(is_addition=True) == "helps":
                deltas[candidate] = result.change.delta
                fresh_results[candidate] = result
            else:
                del deltas[candidate]
        return len(self.steps) > initial_step_count

    def remove_useless_members(self) -> None:
        """Leave out, in turn, each column or key whose loss is negligible."""
        for kind in self.planner.kinds:
            for name in self.planner.list_enabled_members(kind, self.current.config):
                result = self._run_trial(self.planner.plan_trial(name, kind, self.current.config))
                if result.change.delta <= result.change.margin:
                    self._accept_trial(result)

    def get_selection(self) -> dict[str, list[str]]:
        """Return the current value of `model.features`, and of `model.views` if supported."""
        return {
            CONFIG_KEY_BY_KIND[kind]: self.planner.abbreviate_names(
                kind, self.planner.list_enabled_members(kind, self.current.config)
            )
            for kind in self.planner.kinds
        }


def _encode_config(config: Config, selection: dict[str, list[str]]) -> bytes:
    tables = nest_parameter_tables(config)
    tables["model"] = tables.get("model", {}) | selection
    if texts := tables["corpus"].get("text"):
        tables["corpus"]["text"] = [label.value for label in list_values(texts)]
    tables.get("plugins", {}).pop("inline", None)
    return tomli_w.dumps(tables).encode()


def select_features(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    out: str | Path | None = None,
    force: bool = False,
    seeds: int = DEFAULT_SEED_COUNT,
    on_step: Callable[[Step], None] = lambda step: None,
    full: bool = False,
) -> dict[str, Any]:
    """Return what `harness select --json` prints. `on_step` receives each step as it is taken."""
    raw_config = read_single_config(config, overrides)
    components = RunComponents(resolve_validation_config(raw_config))
    seed_list = list_seeds(components, seeds)
    directory = RunDirectory(out, force) if out else None
    guard = OutputGuard(
        "selected config", force, [] if isinstance(config, dict) else [Path(config)]
    )
    if directory:
        guard.require_replaceable(directory.path / SELECTED_CONFIG_FILE)
        directory.prepare_directory()
    corpus = read_corpus(components.config["corpus"], components.config["split"])
    quick_settings: dict[str, Any] = {}
    if not full:
        quick_config, quick_settings = shrink_config(components.config, corpus.train.target_count)
        components = RunComponents(quick_config)

    search = _StepwiseSearch(components, corpus, seed_list, on_step, is_quick=not full)
    initial_perplexity = float(compute_perplexities(search.current.losses).mean())
    while search.add_best_candidates():  # a rejected candidate can help later
        pass
    search.remove_useless_members()
    log_shadowing_files(components.registry.shadowing_files)
    selection = search.get_selection()
    record = {
        "config": components.config,
        "quick": quick_settings,
        "checksums": corpus.checksums,
        "shadowing_files": components.registry.shadowing_files,
        "label": search.label,
        "initial_ppl": initial_perplexity,
        "ppl": float(compute_perplexities(search.current.losses).mean()),
        **selection,
        "steps": search.steps,
        "notes": sorted(search.notes),
    }
    if directory:
        config_path = directory.path / SELECTED_CONFIG_FILE
        guard.write_bytes(config_path, _encode_config(raw_config, selection))
        record["config_path"] = str(config_path)
        directory.save_record("selection", record)
    return record
