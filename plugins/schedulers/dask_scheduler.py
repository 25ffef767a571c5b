"""Runs grid cells and activation shards on a Dask cluster."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness import (
    ENGINE_SHA256,
    NOTICE,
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
    engine_sha256: str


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


def _prepare_worker(engine_sha256: str) -> Any:
    """On a worker: check the engine's version, apply the memory limit, and return the worker."""
    if engine_sha256 != ENGINE_SHA256:
        raise HarnessError("a worker has a different harness.py: install the same version there")
    worker = import_extra("distributed", "cluster").get_worker()
    if memory_limit := worker.memory_manager.memory_limit:
        set_memory_limit(memory_limit)
    return worker


def _call_on_worker[T, R](engine_sha256: str, function: Callable[[T], R], item: T) -> R:
    _prepare_worker(engine_sha256)
    return function(item)


def _run_cell(corpus: Corpus, task: CellTask) -> tuple[CellOutcome, dict[str, bytes]]:
    """On a worker: return the cell's outcome, and the files of its directory."""
    worker_directory = Path(_prepare_worker(task.engine_sha256).local_directory).resolve()
    locations = {key: _unpack_bundle(item, worker_directory) for key, item in task.bundles.items()}
    components = RunComponents(task.config, Registry(overrides=locations))
    for key, loaded in components.registry.loaded.items():
        if loaded.source_hash != task.bundles[key].source_hash:
            raise HarnessError(f"{key} imports a module that is different on a worker")

    cache = corpus.train.cache  # lives as long as the worker has the corpus
    make_experiment = partial(components.recipe, corpus, task.max_depth)
    experiment = cache.get((_run_cell, task.config["fit"]["recipe"]), make_experiment)
    make_runner = partial(MeasuringCellRunner, experiment, components.depth)
    runner = cache.get(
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
                yield client
        except (CancelledError, distributed.client.ClosedClientError) as error:
            raise HarnessError(f"--scheduler {self.address}: the connection was lost") from error
        except (OSError, ValueError, distributed.KilledWorker) as error:
            raise HarnessError(f"--scheduler {self.address}: {error}") from error

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        call = partial(_call_on_worker, ENGINE_SHA256, function)
        with self._connect() as client:
            futures = [client.submit(call, item, pure=False) for item in items]
            while futures:
                yield futures.pop(0).result()

    def run_cells(self, corpus: Corpus, jobs: list[CellJob]) -> list[CellOutcome]:
        max_depth = max(job.components.depth for job in jobs)
        for job in jobs:
            job.components.registry.require_plugin_files("a cluster")
        outcomes = {}
        with self._connect() as client:
            # Unlike scattered data, a task's result is recomputed if its worker is lost.
            shared_corpus = client.submit(Corpus._make, list(corpus), pure=False)
            index_by_future = {}
            for index, (components, directory) in enumerate(jobs):
                plugins = components.registry.loaded
                bundles = {key: _bundle_plugin(loaded) for key, loaded in plugins.items()}
                task = CellTask(
                    components.config, bundles, max_depth, bool(directory), ENGINE_SHA256
                )
                index_by_future[client.submit(_run_cell, shared_corpus, task, pure=False)] = index
            for future in self._distributed.as_completed(list(index_by_future), loop=client.loop):
                index = index_by_future.pop(future)
                outcomes[index], files = future.result()
                report_progress("cells", len(outcomes), len(jobs))
                if files and (directory := jobs[index].directory):
                    _write_cell_files(directory, files)
        return [outcomes[index] for index in range(len(jobs))]
