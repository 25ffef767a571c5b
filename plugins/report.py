"""Writes one HTML page, and CSV tables, for a run, an ablation or a set of programs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness import Batch, HarnessError, Model, Text, format_cell_model_name, is_stream, list_values

from ._html import run_report
from ._html.ablation_report import add_ablation, add_selection
from ._html.classes_report import add_word_classes
from ._html.effects_report import add_feature_effects
from ._html.page import Page
from ._html.prediction_report import add_calibration, add_passage
from ._html.programs_report import add_programs
from ._storage.guard import OutputGuard, get_output_kind, validate_output_directory
from ._storage.model_file import MODEL_FILE_NAME
from ._storage.program_store import load_programs
from ._storage.run_store import StoredRun, find_best_cell, get_primary_score, read_run
from ._tree.gate import TreeGate
from .model import LanguageModel

PASSAGE_LENGTH = 1_500  # tokens
MAX_CALIBRATION_PROBABILITIES = 30_000_000


def _add_calibration(page: Page, gate: Model, batch: Batch, caption: str) -> None:
    """The tree gate's distributions are costly, so its own decisions are judged instead."""
    if isinstance(gate, TreeGate) and len(gate.lexicon.splits):
        probabilities = np.exp(gate.compute_decision_log_probs(gate.list_trees(batch)[0], batch))
        confidence = np.maximum(probabilities, 1 - probabilities)
        add_calibration(page, confidence, probabilities > 0.5, "side of a decision", caption)
        return
    position_count = MAX_CALIBRATION_PROBABILITIES // batch.text.vocabulary.size
    batch = replace(batch, positions=batch.positions[:position_count])
    distributions = gate.compute_distributions(batch)
    is_correct = distributions.argmax(axis=1) == batch.targets
    add_calibration(page, distributions.max(axis=1), is_correct, "token", caption)


def _add_predictions(page: Page, run: StoredRun, cell: dict[str, Any], caption: str) -> None:
    language_model = LanguageModel.load(run.get_cell_directory(cell) / MODEL_FILE_NAME)
    sample = run.load_cell_array(cell, "sample")
    if sample is None:
        raise HarnessError(f"{run.get_cell_directory(cell)} has no sample of held-out text")
    gate = language_model.get_model()
    text = Text(sample, language_model.vocabulary).take_prefix(len(sample))
    positions = text.find_target_positions()
    role, _ = get_primary_score(cell, "valid")
    caption += f"Model: {format_cell_model_name(cell, role)}. "
    full_batch = Batch(language_model.counts, text, positions, language_model.depth)
    if gate.lexicon:
        add_word_classes(page, gate.lexicon, language_model.vocabulary, caption)
    if "gate" in language_model.components.models:
        add_feature_effects(page, gate, full_batch, caption)
    _add_calibration(page, gate, full_batch, caption)
    batch = Batch(language_model.counts, text, positions[:PASSAGE_LENGTH], language_model.depth)
    add_passage(page, gate, batch, caption)


def _add_runs(page: Page, runs: list[StoredRun]) -> None:
    run_by_cell = [run for run in runs for _ in run.record["cells"]]
    cells = run_report.merge_cells(runs)
    best_index = find_best_cell(cells)
    run = run_by_cell[best_index]
    best_cell = cells[best_index]
    caption = f"Cell {best_index + 1}, the best on validation. " if len(cells) > 1 else ""
    run_report.add_perplexities(page, cells)
    run_report.add_coefficients(page, cells, best_cell, caption)
    run_report.add_trust_profiles(page, cells)
    if "heldout" in best_cell:
        try:
            _add_predictions(page, run, best_cell, caption)
        except HarnessError as error:
            page.add_section("Calibration and passage", f"These need the saved model: {error}")
    run_report.add_provenance(page, run.record, best_cell, caption)


def _write_files(page: Page, path: Path, force: bool) -> None:
    """Write the page to `path` and its tables beside it, and delete a previous report's tables."""
    guard = OutputGuard(f"report named {path.name}", force)
    files = {}
    previous_paths = []
    if not is_stream(path):
        for name, content in page.encode_csv_tables().items():
            files[path.with_name(f"{path.stem}-{name}.csv")] = content
        csv_paths = path.parent.glob("*.csv")
        previous_paths = [item for item in csv_paths if get_output_kind(item) == guard.kind]
    files[path] = page.encode_html()
    for file_path in files:
        guard.require_replaceable(file_path)
    guard.delete_files(previous_paths)
    for file_path, content in files.items():
        guard.write_bytes(file_path, content)


def write_report(
    run: str | Path | Sequence[str | Path], out: str | Path | None = None, force: bool = False
) -> Path:
    """Write the page for one run or several to `out`, an `.html` file or a directory.

    The default is the run's directory, or for several runs the working directory.
    """
    names = list_values(run)
    stored_runs = [read_run(name, "run" if len(names) > 1 else None) for name in names]
    stored_run = stored_runs[0]
    record = stored_run.record
    title = ", ".join(item.directory.resolve().name for item in stored_runs)
    page = Page(title if len(names) > 1 else f"{title}: {record['kind']} of {record['time']}")
    match record["kind"]:
        case "ablation":
            add_ablation(page, record)
        case "programs":
            add_programs(page, record, load_programs(stored_run))
        case "selection":
            add_selection(page, record)
        case _:
            _add_runs(page, stored_runs)
    path = Path(out or (stored_run.directory if len(names) == 1 else "."))
    if path.suffix != ".html" and not is_stream(path):
        path = validate_output_directory(path) / "report.html"
    _write_files(page, path, force)
    return path
