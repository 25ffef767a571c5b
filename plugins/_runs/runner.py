"""Adds the run directory, the reuse of cells and clusters to the engine's `GridRunner`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import (
    NOTICE,
    CellOutcome,
    Corpus,
    Experiment,
    GridCell,
    GridRunner,
    HarnessError,
    RunComponents,
    identify_corpus,
    is_stream,
    log,
    make_registry,
)

from .._reading.files import list_corpus_patterns
from .._storage.run_directory import RunDirectory
from .cells import CellJob, compute_cell_key, load_reusable_cell, save_cell
from .pairing import add_changes
from .scheduler import connect_scheduler


def _require_single_pass(cells: Sequence[GridCell]) -> None:
    corpus_configs = {identify_corpus(config): config["corpus"] for _, config in cells}
    paths = [path for item in corpus_configs.values() for path in list_corpus_patterns(item)]
    for path, read_count in Counter(filter(is_stream, paths)).items():
        if read_count > 1:
            raise HarnessError(f"{path} is a stream, and would be read {read_count} times: save it")


class StoringRunner(GridRunner):
    def __init__(
        self, out: str | Path | None = None, scheduler: str | None = None, force: bool = False
    ) -> None:
        self._directory = RunDirectory(out, force) if out else None
        self._scheduler_address = scheduler
        self._pending_jobs: dict[RunComponents, CellJob] = {}

    def run_cells(
        self, cells: Sequence[GridCell], corpus: Corpus | None = None
    ) -> list[CellOutcome]:
        _require_single_pass(cells)
        outcomes = super().run_cells(cells, corpus)
        results = [outcome.result for outcome in outcomes if not outcome.error]
        if numbers := [str(number) for number, item in enumerate(results, 1) if item["reused"]]:
            log.log(
                NOTICE, "reused %d of %d cells: %s", len(numbers), len(results), ", ".join(numbers)
            )
        return outcomes

    def prepare_directory(self, corpus: Corpus) -> None:
        """Fail before any fit if the results could not be stored."""
        if self._directory:
            self._directory.prepare_directory(inputs=[Path(name) for name in corpus.checksums])

    def _run_jobs(self, experiment: Experiment, jobs: list[CellJob]) -> list[CellOutcome]:
        if self._scheduler_address:
            registry = make_registry(jobs[0].components.config)
            scheduler = connect_scheduler(self._scheduler_address, registry)
            return scheduler.run_cells(experiment.corpus, jobs)
        self._pending_jobs = {job.components: job for job in jobs}
        return super().run_experiment(experiment, list(self._pending_jobs))

    def run_experiment(
        self, experiment: Experiment, all_components: list[RunComponents]
    ) -> list[CellOutcome]:
        """Run only the cells that the directory does not have, and record what identifies each."""
        corpus = experiment.corpus
        directory = self._directory
        self.prepare_directory(corpus)
        keys = [compute_cell_key(components, corpus) for components in all_components]
        jobs = [
            CellJob(components, directory.prepare_cell_directory(key) if directory else None)
            for components, key in zip(all_components, keys, strict=True)
        ]
        stored_outcomes = {job: load_reusable_cell(job, experiment) for job in jobs}
        pending_jobs = [job for job in jobs if not stored_outcomes[job]]
        new_outcomes = iter(self._run_jobs(experiment, pending_jobs) if pending_jobs else [])

        outcomes = []
        for job, key in zip(jobs, keys, strict=True):
            outcome = stored_outcomes[job] or next(new_outcomes)
            outcome.result.update(
                reused=outcome is stored_outcomes[job],
                key=key,
                checksums=corpus.checksums,
                heldout_files=corpus.heldout_files,
                heldout_overlap=corpus.heldout_overlap,
                duplicate_files=corpus.duplicate_files,
                shadowing_files=job.components.registry.shadowing_files,
            )
            outcomes.append(outcome)
        return outcomes

    def store_cell(
        self, components: RunComponents, experiment: Experiment, outcome: CellOutcome
    ) -> None:
        save_cell(self._pending_jobs.pop(components), experiment, outcome)

    def compare_cells(self, outcomes: Sequence[CellOutcome]) -> None:
        add_changes(outcomes)

    def store_record(self, kind: str, content: Mapping[str, Any]) -> None:
        if self._directory:
            self._directory.save_record(kind, content)
