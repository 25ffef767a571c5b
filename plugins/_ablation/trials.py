"""Plans the changes to a config that an ablation or a selection tries."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness import (
    FEATURE,
    VIEW,
    Batch,
    Config,
    ConfigSource,
    Corpus,
    FeatureSet,
    HarnessError,
    IndexedCorpus,
    InvalidCombinationError,
    OnceCache,
    PluginKind,
    RunComponents,
    apply_presets,
    cache_per_owner,
    log,
    make_unknown_name_error,
    read_config,
    resolve_config,
)

from .._network.streams import StreamKind
from .._network.views import ViewSet, select_streams

SAMPLE_LENGTH = 5_000
DEFAULT_SEED_COUNT = 3
MAX_SHARE_PER_FIT_TREE = 0.25  # of train
CONFIG_KEY_BY_KIND: dict[PluginKind[Any], str] = {FEATURE: "features", VIEW: "views"}


class Trial(NamedTuple):
    """One change to a config. `enabled_names` replaces its list of features or views."""

    name: str
    kind: PluginKind[Any]
    is_addition: bool
    enabled_names: list[str]

    @property
    def change(self) -> str:
        return "added" if self.is_addition else "left out"

    def apply(self, config: Config) -> Config:
        model_config = config["model"] | {CONFIG_KEY_BY_KIND[self.kind]: self.enabled_names}
        return config | {"model": model_config}


def read_single_config(source: ConfigSource, overrides: Iterable[str]) -> Config:
    """Return the unresolved config, without its grid and with a recipe that has validation."""
    config = read_config(source, overrides)
    if config.pop("grid", None):
        log.warning("using the config's own model; its [grid] is not used")
    if config.pop("interpolation", None):
        log.warning("using the config's own gate; its [interpolation] is not used")
    if config.get("fit", {}).get("recipe") == "published":
        log.warning("the published recipe has no validation folds: cross-fitting instead")
        del config["fit"]["recipe"]
    return config


def resolve_validation_config(config: Config) -> Config:
    """Return the resolved config of the gate alone, scored on validation only."""
    resolved = resolve_config(config)
    if resolved["model"]["gate"] == "none":
        raise HarnessError('model.gate is "none", so there are no features to test')
    resolved["model"]["baselines"] = []
    resolved["output"] = {"save": [], "heldout": False}
    return resolved


def shrink_config(config: Config, token_count: int) -> tuple[Config, dict[str, Any]]:
    """Return the resolved `config` for quick fits, and the keys that it lowers, with their values.

    A text of fewer than the quick number of positions keeps more of its epochs. A fit tree is
    built without the text that it predicts, so a short text also keeps more of those.
    """
    identity = {"model": config["model"], "corpus": config["corpus"]}
    limits = apply_presets("quick_presets", identity)
    changes = {}
    for table in sorted(limits.keys() - identity.keys()):
        max_positions = limits["fit"]["max_positions"]
        position_count = min(config["fit"]["max_positions"], token_count, max_positions)
        for key, limit in limits[table].items():
            if key.endswith("epochs"):
                limit = limit * max_positions // position_count
            if key == "fit_trees":
                limit = math.ceil(limit * position_count / token_count / MAX_SHARE_PER_FIT_TREE)
            if np.sum(limit) < np.sum(config[table].get(key, math.inf)):
                config = config | {table: config[table] | {key: limit}}
                changes[f"{table}.{key}"] = limit
    return config, changes


def list_seeds(components: RunComponents, seed_count: int) -> list[int]:
    """Return consecutive seeds from `fit.seed`, or that one if the gate does not use it."""
    if seed_count < 2:
        raise HarnessError(f"--seeds must be at least 2 to measure their spread, not {seed_count}")
    first_seed = components.config["fit"]["seed"]
    is_stochastic = components.models["gate"].is_stochastic
    return list(range(first_seed, first_seed + (seed_count if is_stochastic else 1)))


def replace_seed(config: Config, seed: int) -> Config:
    return config | {"fit": config["fit"] | {"seed": seed}}


class TrialPlanner:
    """Plans trials. It runs plugins on a sample of train to learn their columns and keys.

    Attributes:
        kinds: the kinds of plugin that the gate supports.
    """

    def __init__(self, components: RunComponents, corpus: Corpus) -> None:
        self._registry = components.registry
        self._config = components.config
        self.cache = OnceCache()
        self.kinds: list[PluginKind[Any]] = [FEATURE]
        if "views" in components.models["gate"].optional_keys:
            self.kinds.append(VIEW)
        text = corpus.train.take_prefix(SAMPLE_LENGTH)
        text = replace(text, lexicon=components.models["gate"].build_lexicon(text))
        counts = IndexedCorpus.build(text, components.depth)
        self._sample = Batch(counts, text, text.find_target_positions(), components.depth)

    @cache_per_owner
    def list_members(self, kind: PluginKind[Any], name: str) -> list[str]:
        """Return the full name of each column or key that `name` enables."""
        if kind is VIEW:
            views = ViewSet([name], self._registry, self._config)
            views.require_causality(self._sample.text)
            return [stream_id.name for stream_id in views.compute_streams(self._sample.text)]
        group, _, _ = name.partition(".")
        columns = FeatureSet([name], self._registry, self._config).compute_columns(self._sample)
        return [group if [*columns] == [name] else f"{group}.{column}" for column in columns]

    def _expand_names(self, kind: PluginKind[Any], names: Sequence[str]) -> list[str]:
        """Replace each group in `names` with its members, and check that they can be combined."""
        if kind is FEATURE:
            FeatureSet(names, self._registry, self._config).compute_columns(self._sample)
        return [member for name in names for member in self.list_members(kind, name)]

    def abbreviate_names(self, kind: PluginKind[Any], members: Sequence[str]) -> list[str]:
        """Replace the members of each complete group with its name."""
        names = []
        for member in members:
            group, _, _ = member.partition(".")
            is_complete = set(self.list_members(kind, group)) <= set(members)
            names.append(group if is_complete else member)
        return list(dict.fromkeys(names))

    def list_enabled_members(self, kind: PluginKind[Any], config: Config) -> list[str]:
        return self._expand_names(kind, config["model"][CONFIG_KEY_BY_KIND[kind]])

    def plan_trial(self, name: str, kind: PluginKind[Any], config: Config) -> Trial:
        """Remove `name` if all of its members are enabled, and otherwise add the missing ones."""
        enabled_names = self.list_enabled_members(kind, config)
        members = self.list_members(kind, name)
        if missing_members := [member for member in members if member not in enabled_names]:
            all_names = self._expand_names(kind, enabled_names + missing_members)
            return Trial(name, kind, True, all_names)
        return Trial(name, kind, False, [item for item in enabled_names if item not in members])

    def plan_named_trial(self, name: str) -> Trial:
        kind_by_name = {
            plugin_name: kind
            for kind in self.kinds
            for plugin_name in self._registry.list_names(kind)
        }
        group, _, _ = name.partition(".")
        if group not in kind_by_name:
            category = " or ".join(kind.name for kind in self.kinds)
            raise make_unknown_name_error(category, group, kind_by_name)
        return self.plan_trial(name, kind_by_name[group], self._config)

    def _is_adaptive(self, config: Config) -> bool:
        views = ViewSet(config["model"]["views"], self._registry, config)
        candidates = select_streams(views.compute_streams(self._sample.text), StreamKind.CANDIDATES)
        return config["model"]["adaptive"] or bool(candidates)

    def plan_all_trials(self, includes_members: bool) -> list[Trial]:
        """Leave out each enabled plugin, and add each other that works and keeps the label."""
        is_adaptive = self._is_adaptive(self._config)
        trials = []
        for kind in self.kinds:
            enabled_names = self._config["model"][CONFIG_KEY_BY_KIND[kind]]
            members = self._expand_names(kind, enabled_names) if includes_members else []
            for name in dict.fromkeys([*enabled_names, *members]):
                trials.append(self.plan_trial(name, kind, self._config))
            for name in self._registry.list_names(kind):
                try:
                    trial = self.plan_trial(name, kind, self._config)
                    if name in enabled_names:
                        continue
                    if is_adaptive or not self._is_adaptive(trial.apply(self._config)):
                        trials.append(trial)
                except InvalidCombinationError as error:
                    log.debug("skipping %s: %s", name, error)
                except HarnessError as error:
                    log.warning("skipping %s: %s", name, error)
        return trials
