"""Quick fits of the tree gate, which all read columns of one set of encoded inputs."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from harness import (
    FEATURE,
    VIEW,
    Array,
    Batch,
    CellOutcome,
    Column,
    Config,
    Corpus,
    FeatureSet,
    HarnessError,
    RunComponents,
    TrainingData,
    get_user_cache_directory,
    map_in_threads,
    open_atomic,
    report_progress,
    split_range,
)

from .._network.layers import dequantize_inputs
from .._network.streams import StreamKind
from .._runs.cell_runner import MeasuringCellRunner
from .._runs.cells import compute_cell_key
from .._tree.encoder import POSITION_SOURCE_NAME, BatchEncoder
from .._tree.examples import SHARD_SIZE, Examples
from .._tree.gate import TreeGate
from .._tree.history import ADAPTIVE_PREFIX
from .trials import CONFIG_KEY_BY_KIND, Trial, TrialPlanner

CHECKSUM_EXAMPLES = 20_000


class _FeatureUnion(FeatureSet):
    """Has one column for each of `names`, under that name, so that no two can conflict."""

    def __init__(self, components: RunComponents) -> None:
        config = components.config
        self._members = {
            name: FeatureSet([name], components.registry, config)
            for name in config["model"]["features"]
        }

    def compute_columns(self, batch: Batch, rows: slice | None = None) -> dict[str, Column]:
        return {
            name: column
            for name, member in self._members.items()
            for column in member.compute_columns(batch, rows).values()
        }


def _select_columns(encoder: BatchEncoder, union: RunComponents, names: set[object]) -> Array:
    """Return `Examples.column_ranges` for the features and the streams in `names`, by kind."""
    is_used = np.ones(max(columns.stop for columns in encoder.columns.values()), bool)
    is_used_by_position = [(FEATURE, name) in names for name in union.config["model"]["features"]]
    is_used_by_position *= union.depth
    for stream_id in encoder.stream_ids:
        is_enabled = (VIEW, stream_id.name) in names
        if stream_id.kind is StreamKind.VALUES:
            is_used_by_position.append(is_enabled)
        for source_name in (stream_id.name, ADAPTIVE_PREFIX + stream_id.name):
            is_used[encoder.columns.get(source_name, slice(0))] = is_enabled
    is_used[encoder.columns[POSITION_SOURCE_NAME]] = is_used_by_position
    return np.flatnonzero(np.diff(is_used, prepend=False, append=False)).reshape(-1, 2)


class _MaskedTreeGate(TreeGate):
    """Scores only the validation batches, whose decisions are in `examples`."""

    def __init__(
        self, components: RunComponents, union: TreeGate, examples: Examples, path: Path | None
    ) -> None:
        super().__init__(components)
        self._lexicon = union.lexicon
        self._examples = examples
        self._path = path

    def _train_network(self) -> Array:
        """Return the parameters, from the file at `path` if an earlier command wrote it."""
        if self._path:
            with suppress(OSError, ValueError, EOFError):
                return np.load(self._path)
        optimum = self._examples.train_network(self.options, self.seed)
        self.notes = optimum.list_notes()
        if self._path and not self.notes:
            with suppress(HarnessError), open_atomic(self._path) as file:  # it is only a cache
                np.save(file, optimum.point)
        return optimum.point

    def fit(self, training: TrainingData) -> None:
        self.state["network"] = self._train_network()
        self._first_examples = {}  # by the id of `Batch.positions`, which a copy shares
        first_example = self._examples.fit_count
        for batch in training.valid:
            self._first_examples[id(batch.positions)] = first_example
            first_example += self._lexicon.path_lengths[batch.targets].sum()

    def compute_log_probs(self, batch: Batch) -> Array:
        network = self._examples.make_network(self.options["hidden"])
        compute = partial(self._examples.compute_log_probs, network, self.state["network"])
        decision_count = self._lexicon.path_lengths[batch.targets].sum()
        indices = self._first_examples[id(batch.positions)] + np.arange(decision_count)
        shards = [indices[part] for part in split_range(decision_count, SHARD_SIZE)]
        log_probs = np.concatenate([np.empty(0), *map_in_threads(compute, shards)])
        return self._lexicon.sum_along_paths(batch.targets, log_probs)


class MaskingCellRunner(MeasuringCellRunner):
    """Runs any config that has a subset of what the base config and its `trials` enable.

    With `keeps_base_fits`, the base config's networks are kept in the user's cache directory.
    """

    def __init__(
        self,
        base: RunComponents,
        corpus: Corpus,
        planner: TrialPlanner,
        trials: Sequence[Trial],
        keeps_base_fits: bool,
    ) -> None:
        super().__init__(base.recipe(corpus, base.depth), base.depth)
        self._planner = planner
        self._kept_model_config = base.config["model"] if keeps_base_fits else None
        self._union = RunComponents(base.config, base.registry)
        model_config = dict(base.config["model"])
        for kind, key in CONFIG_KEY_BY_KIND.items():
            names = planner.list_enabled_members(kind, base.config)
            names += [
                name for trial in trials if trial.kind is kind for name in trial.enabled_names
            ]
            model_config[key] = list(dict.fromkeys(names))
        self._union.config = base.config | {"model": model_config}
        self._union.features = _FeatureUnion(self._union)
        self._gate = TreeGate(self._union)
        training = self._get_training(base.config["fit"])
        self._examples, self._encoder = self._gate.collect_examples(training)

    def _locate_kept_fit(self, components: RunComponents, examples: Examples) -> Path:
        """The name also depends on a sample of the inputs, as a cell's reuse does on its probe."""
        indices = np.arange(0, len(examples.inputs), 1 + len(examples.inputs) // CHECKSUM_EXAMPLES)
        sample = dequantize_inputs(examples.inputs, indices, examples.column_ranges)
        key = compute_cell_key(components, self.experiment.corpus)
        return get_user_cache_directory() / "fits" / f"{key}-{zlib.crc32(sample.T):08x}.npy"

    def run_cell(
        self, components: RunComponents, initial_theta: Mapping[str, float] = frozendict()
    ) -> CellOutcome:
        names: set[object] = {
            (kind, name)
            for kind in CONFIG_KEY_BY_KIND
            for name in self._planner.list_enabled_members(kind, components.config)
        }
        column_ranges = _select_columns(self._encoder, self._union, names)
        examples = self._examples._replace(column_ranges=column_ranges)
        is_kept = components.config["model"] == self._kept_model_config
        path = self._locate_kept_fit(components, examples) if is_kept else None
        gate = _MaskedTreeGate(components, self._gate, examples, path)
        gate.record_stream_kinds(
            key for key in self._encoder.stream_ids if (VIEW, key.name) in names
        )
        components.models["gate"] = gate
        return super().run_cell(components)

    def run_configs(self, configs: Sequence[Config]) -> list[CellOutcome]:
        """Fit one network on each thread."""

        def run_config(index: int) -> CellOutcome:
            report_progress("quick fits", index, len(configs))
            return self.run_cell(RunComponents(configs[index]))

        return map_in_threads(run_config, range(len(configs)))
