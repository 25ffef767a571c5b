"""Runs grid cells and activation shards on a Dask cluster."""

import importlib
import logging
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from harness import (
    ENGINE_SHA256,
    NOTICE,
    PLUGIN_ROOT,
    ROOT,
    CellOutcome,
    Config,
    Corpus,
    HarnessError,
    Plugin,
    PluginLocation,
    Registry,
    RunComponents,
    compute_sha256,
    format_names,
    hash_file,
    hash_module_sources,
    log,
    plugin,
    report_progress,
    write_bytes,
)

from .._extras import import_extra
from .._memory import set_memory_limit
from .._runs.cell_runner import MeasuringCellRunner
from .._runs.cells import CellJob, save_cell
from .._storage.run_directory import CELL_RESULT_FILE

CONNECT_TIMEOUT_SECONDS = 10
# What `map` runs from a worker's own installation. A cell's plugins are sent to the worker instead.
MAP_SOURCE_PATTERNS = ("_*/*.py", "corpora/**/*.py", "readers/*.py", "model.py", "score.py")


class PluginBundle(NamedTuple):
    """A plugin as it is sent to a worker.

    Attributes:
        file_name: the plugin's own file among `files`.
        files: its sources and the data files that it has read, relative to its package root.
        installed_root: the package root relative to ROOT, if the plugin is inside ROOT.
    """

    file_name: str
    files: dict[str, bytes]
    source_hash: str
    installed_root: str | None


class CellTask(NamedTuple):
    config: Config
    bundles: dict[str, PluginBundle]  # by `Plugin.key`
    max_depth: int  # of all the cells that share the corpus
    returns_files: bool


def _bundle_plugin(loaded: Plugin[Any]) -> PluginBundle:
    root = loaded.location.package_root
    data_paths = (root / name for name in loaded.data_hashes)
    data_files = {path: path.read_bytes() for path in data_paths if path.is_relative_to(root)}
    files = {
        path.relative_to(root).as_posix(): content
        for path, content in (loaded.sources | data_files).items()
        if path.is_relative_to(root)
    }
    is_installed = root.is_relative_to(ROOT) and not data_files
    installed_root = root.relative_to(ROOT).as_posix() if is_installed else None
    file_name = loaded.path.relative_to(root).as_posix()
    return PluginBundle(file_name, files, loaded.source_hash, installed_root)


def _unpack_bundle(bundle: PluginBundle, worker_directory: Path) -> PluginLocation:
    """On a worker: use its installed copy if that is identical, and otherwise write the files."""
    if bundle.installed_root:
        root = ROOT / bundle.installed_root
        path = root / bundle.file_name
        if path.is_file() and hash_module_sources(path) == bundle.source_hash:
            return PluginLocation(path, root)
    root = worker_directory / "harness-plugins" / compute_sha256(repr(bundle).encode())
    for name, content in bundle.files.items():
        if not (root / name).exists():
            write_bytes(root / name, content)
    return PluginLocation(root / bundle.file_name, root)


@cache
def _hash_worker_sources(patterns: tuple[str, ...]) -> dict[str, str | None]:
    """Return, by a name for error messages, the hash of each file that must be the same."""
    paths = [path for pattern in patterns for path in PLUGIN_ROOT.glob(pattern)]
    hashes = {path.relative_to(ROOT).as_posix(): hash_file(path) for path in sorted(paths)}
    own_hash = hash_module_sources(Path(__file__))
    return {"harness.py": ENGINE_SHA256, **hashes, "dask_scheduler.py or its imports": own_hash}


def _call_on_worker(source_hashes: dict[str, str | None], task: bytes, *arguments: Any) -> Any:
    """On a worker: check its sources, apply its memory limit, and call the pickled `task`."""
    own_hashes = _hash_worker_sources(MAP_SOURCE_PATTERNS)
    if names := [name for name, item in source_hashes.items() if own_hashes.get(name) != item]:
        raise HarnessError(
            f"a worker has a different {format_names(names)}: install the same version there"
        )
    worker = import_extra("distributed", "cluster").get_worker()
    if memory_limit := worker.memory_manager.memory_limit:
        set_memory_limit(memory_limit)
    return pickle.loads(task)(*arguments)


def _wrap_task(function: Callable[..., Any], patterns: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Return `function` in a form that a process without this package can receive.

    Dask sends a local function by value. A worker that cannot unpickle a task never answers.
    """
    source_hashes = _hash_worker_sources(patterns)
    payload = pickle.dumps(partial(_call_on_worker, source_hashes, pickle.dumps(function)))

    def run_task(*arguments: object) -> object:
        return pickle.loads(payload)(*arguments)

    return run_task


def _run_cell(task: CellTask, corpus: Corpus) -> tuple[CellOutcome, dict[str, bytes]]:
    """On a worker: return the cell's outcome, and the files of its directory."""
    worker_directory = Path(
        import_extra("distributed", "cluster").get_worker().local_directory
    ).resolve()
    locations = {key: _unpack_bundle(item, worker_directory) for key, item in task.bundles.items()}
    components = RunComponents(task.config, Registry(overrides=locations))
    for key, loaded in components.registry.loaded.items():
        if loaded.source_hash != task.bundles[key].source_hash:
            raise HarnessError(f"{key} imports a module that is different on a worker")

    corpus_cache = corpus.train.cache  # lives as long as the worker has the corpus
    make_experiment = partial(components.recipe, corpus, task.max_depth)
    experiment = corpus_cache.get((_run_cell, task.config["fit"]["recipe"]), make_experiment)
    make_runner = partial(MeasuringCellRunner, experiment, components.depth)
    runner = corpus_cache.get(
        (_run_cell, MeasuringCellRunner), make_runner, (experiment, components.depth)
    )
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        outcome = runner.run_cell(components)
        save_cell(
            CellJob(components, directory if task.returns_files else None), experiment, outcome
        )
        return outcome, {path.name: path.read_bytes() for path in directory.iterdir()}


def _write_cell_files(directory: Path, files: dict[str, bytes]) -> None:
    (directory / CELL_RESULT_FILE).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: name == CELL_RESULT_FILE):  # the result is last
        write_bytes(directory / name, files[name])


@contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@plugin("scheduler")
class DaskScheduler:
    def __init__(self, address: str) -> None:
        self.address = address
        self._distributed = import_extra("distributed", "cluster")

    @contextmanager
    def _connect(self) -> Iterator[Any]:
        """Yield a client. A failure of the cluster becomes one HarnessError, without Dask's log."""
        distributed = self._distributed
        try:
            with (
                _silence_logger("distributed"),
                _silence_logger("distributed.client"),
                distributed.Client(
                    self.address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
                ) as client,
            ):
                if not client.nthreads():
                    log.log(NOTICE, "waiting for a worker to join %s", self.address)
                    client.wait_for_workers(1)
                client.run(lambda: importlib.import_module("harness").__name__)
                yield client
        except ImportError as error:
            raise HarnessError(f"a worker lacks a package ({error}): install it there") from error
        except (CancelledError, distributed.client.ClosedClientError) as error:
            raise HarnessError(f"--scheduler {self.address}: the connection was lost") from error
        except (OSError, ValueError, distributed.KilledWorker) as error:
            raise HarnessError(f"--scheduler {self.address}: {error}") from error

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        with self._connect() as client:
            tasks = (_wrap_task(partial(function, item), MAP_SOURCE_PATTERNS) for item in items)
            futures = [client.submit(task, pure=False) for task in tasks]
            while futures:
                yield futures.pop(0).result()

    def run_cells(self, corpus: Corpus, jobs: list[CellJob]) -> list[CellOutcome]:
        max_depth = max(job.components.depth for job in jobs)
        for job in jobs:
            job.components.registry.require_plugin_files("a cluster")
        outcomes = {}
        with self._connect() as client:
            # Unlike scattered data, a task's result is recomputed if its worker is lost.
            shared_corpus = client.submit(_wrap_task(partial(Corpus._make, corpus)), pure=False)
            index_by_future = {}
            for index, (components, directory) in enumerate(jobs):
                plugins = components.registry.loaded
                bundles = {key: _bundle_plugin(loaded) for key, loaded in plugins.items()}
                task = CellTask(components.config, bundles, max_depth, bool(directory))
                run_task = _wrap_task(partial(_run_cell, task))
                index_by_future[client.submit(run_task, shared_corpus, pure=False)] = index
            for future in self._distributed.as_completed(list(index_by_future), loop=client.loop):
                index = index_by_future.pop(future)
                outcomes[index], files = future.result()
                report_progress("cells", len(outcomes), len(jobs))
                if files and (directory := jobs[index].directory):
                    _write_cell_files(directory, files)
        return [outcomes[index] for index in range(len(jobs))]
