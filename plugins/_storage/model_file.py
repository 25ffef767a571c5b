"""The content of a saved model. See docs/formats.md."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from harness import (
    BOUNDARY,
    OUTPUT,
    RECIPE,
    Array,
    DocumentId,
    Experiment,
    HarnessError,
    IndexedCorpus,
    RunComponents,
    Text,
    Trie,
    Vocabulary,
    format_names,
    format_settings,
    list_unused_parameter_tables,
    log,
    log_shadowing_files,
    resolve_config,
)

from .array_file import ArrayFile, write_array_file
from .migrations import migrate_model
from .probe import export_probe, matches_probe
from .run_store import read_run
from .stored_automaton import export_automata, import_automata, is_automaton_valid
lazy from .._inference.automaton import BackoffAutomaton

MODEL_FILE_NAME = "model.bin"
TRIE_FIELD_BY_KEY = {
    "symbols": "symbols",
    "order": "sorted_positions",
    "shared": "lcp_lengths",
    "following": "next_tokens",
}


class FittedModel(NamedTuple):
    """Everything that a model file stores.

    Attributes:
        train: the whole train text, of which `counts.text` may be a prefix.
        unseen_symbols: the symbols that occur only in held-out text; None if not recorded.
        omitted_symbols: the distinct symbols of train that are not in the vocabulary.
        train_ids: as in `Corpus`; empty if not recorded.
    """

    components: RunComponents
    counts: IndexedCorpus
    train: Text
    unseen_symbols: list[Any] | None
    omitted_symbols: list[Any]
    train_ids: Sequence[DocumentId]

    @classmethod
    def from_experiment(cls, components: RunComponents, experiment: Experiment) -> Self:
        corpus = experiment.corpus
        omitted_symbols = list(dict.fromkeys(corpus.train.unknown_symbols))
        return cls(
            components,
            experiment.counts,
            corpus.train,
            corpus.unseen_symbols,
            omitted_symbols,
            corpus.train_ids,
        )


def write_model(
    file: IO[bytes], model: FittedModel, automata: Mapping[str, BackoffAutomaton] = frozendict()
) -> None:
    components, counts, train, unseen_symbols, omitted_symbols, train_ids = model
    arrays = {key: getattr(counts.trie, field) for key, field in TRIE_FIELD_BY_KEY.items()}
    arrays |= components.export_states()
    if len(train.tokens) != len(counts.text.tokens):
        arrays["train"] = train.tokens
    arrays["document_starts"] = train.document_starts
    file_names = list(dict.fromkeys(file_name for file_name, _ in train_ids))
    file_indices = {file_name: index for index, file_name in enumerate(file_names)}
    sources = [(file_indices[file_name], number or 0) for file_name, number in train_ids]
    arrays["document_sources"] = np.array(sources, np.int64).reshape(-1, 2)
    arrays |= export_probe(components)
    arrays |= export_automata(automata)
    plugins = [
        [loaded.kind.name, loaded.name, loaded.source_hash]
        for loaded in components.registry.loaded.values()
        if loaded.kind not in (OUTPUT, RECIPE)
    ]
    config = copy.deepcopy(components.config)
    for table, name in list_unused_parameter_tables(config):  # loading would import the plugin
        del config[table][name]
    header = {
        "config": config,
        "symbols": train.vocabulary.symbols,
        "is_open": train.vocabulary.is_open,
        "unit_options": train.vocabulary.unit_options,
        "unseen_symbols": unseen_symbols,
        "omitted_symbols": omitted_symbols,
        "train_files": file_names,
        "alphabet": counts.trie.alphabet_size,
        "sorted_depth": counts.trie.depth,
        "plugins": plugins,
        "plugin_data": components.registry.get_data_hashes(),
    }
    write_array_file(file, header, arrays)


def _load_components(file: ArrayFile, plugin_directories: Iterable[str | Path]) -> RunComponents:
    config = file.header["config"]
    recorded_directories = filter(os.path.isdir, config["plugins"]["folders"])
    directories = [*map(str, plugin_directories), *recorded_directories]
    config = config | {"plugins": {"folders": directories}, "output": {"save": []}}
    try:
        components = RunComponents(resolve_config(config))
    except HarnessError as error:
        raise HarnessError(
            f"{file.path} needs a plugin that is missing or broken: {error}. "
            "--plugins DIR adds a directory to the search"
        ) from error
    return components


def _load_model(file: ArrayFile, plugin_directories: Iterable[str | Path]) -> FittedModel:
    header = file.header
    unit_name = header["config"]["corpus"]["unit"]
    unit_options = header["unit_options"]
    vocabulary = Vocabulary(unit_name, header["symbols"], header["is_open"], unit_options)
    trie = Trie(
        **{field: file.arrays[key] for key, field in TRIE_FIELD_BY_KEY.items()},
        excluded_mask=np.zeros(len(file.arrays["order"]), bool),
        alphabet_size=header["alphabet"],
        vocab_size=vocabulary.size,
        depth=header["sorted_depth"],
    )
    components = _load_components(file, plugin_directories)
    document_starts = file.arrays["document_starts"]
    train = Text(file.arrays.get("train", trie.symbols), vocabulary, document_starts)
    counted_starts = document_starts[document_starts < len(trie.symbols) - 1]
    counted_text = (
        Text(trie.symbols, vocabulary, counted_starts) if "train" in file.arrays else train
    )
    counts = components.recipe.counts_type(counted_text, trie)
    components.import_states(file.arrays, counts)
    train_ids = [
        DocumentId(header["train_files"][file_index], number or None)
        for file_index, number in file.arrays.get("document_sources", np.empty(0)).tolist()
    ]
    return FittedModel(
        components, counts, train, header["unseen_symbols"], header["omitted_symbols"], train_ids
    )


def _is_within_bounds(trie: Trie) -> bool:
    """Return whether the kernels, which do not check bounds, can safely read `trie`."""
    slot_count = len(trie.sorted_positions)
    slot_arrays = (trie.sorted_positions, trie.lcp_lengths, trie.next_tokens)
    return (
        trie.sorted_positions.dtype == np.int32
        and trie.lcp_lengths.dtype == np.uint8
        and trie.symbols.dtype.kind == trie.next_tokens.dtype.kind == "i"
        and all(array.shape == (slot_count,) for array in slot_arrays)
        and trie.symbols.shape == (slot_count + 1,)
        and slot_count > 0
        and trie.symbols[0] == trie.symbols.min() == BOUNDARY
        and trie.symbols.max() + 1 == trie.alphabet_size <= trie.vocab_size + 1
        and 1 <= trie.sorted_positions.min() <= trie.sorted_positions.max() <= slot_count
        and 0 <= trie.next_tokens.max() < trie.vocab_size
        and bool(np.all(trie.lcp_lengths < trie.sorted_positions))
    )


def locate_model_file(path: Path) -> Path:
    """Return `path`, or the only model in the cell or run directory `path`."""
    if path.is_dir() and (path / MODEL_FILE_NAME).exists():
        return path / MODEL_FILE_NAME
    if path.is_dir():
        run = read_run(path, "run")
        settings_by_path = {
            run.get_cell_directory(cell) / MODEL_FILE_NAME: format_settings(cell["varied"])
            for cell in run.record["cells"]
        }
        if len(settings_by_path) != 1:
            listing = "".join(f"\n  {file}  {text}" for file, text in settings_by_path.items())
            raise HarnessError(f"{path} has {len(settings_by_path)} cells; name one:{listing}")
        [path] = settings_by_path
    if not path.exists():
        raise HarnessError(
            f'there is no saved model at {path}: a run saves one if output.save includes "model"'
        )
    return path


class ModelFile:
    """An opened model file.

    Attributes:
        model: the content, which must not be used for prediction before `verify_content`.
        automata: by role, those that the file has. They also need `verify_content`.
        edited_plugins: the users' plugin files whose source changed after the model was saved.
    """

    def __init__(
        self,
        path: Path,
        plugin_directories: Iterable[str | Path] = (),
        content: Array | None = None,
    ) -> None:
        self.path = path
        self.plugin_directories = tuple(map(os.path.abspath, plugin_directories))
        try:
            self._file = ArrayFile(path, content)
            migrate_model(self._file.version, self._file.header, self._file.arrays)
            self.checksum = self._file.checksum
            self.model = _load_model(self._file, self.plugin_directories)
            self.automata = import_automata(self._file.arrays, list(self.model.components.models))
            registry = self.model.components.registry
            self.edited_plugins = []
            for kind_name, name, source_hash in self._file.header["plugins"]:
                loaded = registry.loaded[f"{kind_name} {name}"]
                if loaded.source_hash != source_hash and not loaded.is_library:
                    self.edited_plugins.append(loaded.path)
        except (ValueError, LookupError, TypeError) as error:
            raise HarnessError(f"{path} is corrupt: {error!r}") from error
        log_shadowing_files(registry.shadowing_files)

    def verify_content(self) -> None:
        """Check the arrays, and that the plugins still give the stored predictions."""
        self._file.verify_checksums()
        components = self.model.components
        has_finite_state = all(np.isfinite(a).all() for a in components.export_states().values())
        trie = self.model.counts.trie
        is_valid = all(is_automaton_valid(item, trie.vocab_size) for item in self.automata.values())
        if not (is_valid and has_finite_state and _is_within_bounds(trie)):
            raise HarnessError(f"{self.path} is corrupt: it contains values that are out of range")

        remedy = "restore it, or refit the model"
        data_hashes = self._file.header["plugin_data"]
        changed_files = components.registry.find_changed_data_files(data_hashes)
        if changed_files := [path for path in changed_files if path.exists()]:  # else it moved
            names = format_names(changed_files)
            raise HarnessError(f"{names} changed since {self.path} was saved: {remedy}")

        subject = format_names(self.edited_plugins) or "a plugin, or data that it reads,"
        change = f"{subject} changed since {self.path} was saved"
        try:
            is_unchanged = matches_probe(components, self._file.arrays)
        except (HarnessError, ValueError, LookupError) as error:
            raise HarnessError(f"{self.path} does not match its plugins: {error}") from error
        if not is_unchanged:
            raise HarnessError(f"{change}, and the model predicts differently: {remedy}")
        if self.edited_plugins:
            log.warning(
                "%s. Its predictions for %s stored positions are the same, but others may differ: "
                "to be sure, %s",
                change,
                f"{self._file.arrays['probe'].shape[1]:,}",
                remedy,
            )
