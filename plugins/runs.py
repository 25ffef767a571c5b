"""Lists stored runs."""

from pathlib import Path
from typing import Any

from harness import HarnessError, format_model_name, log

from ._storage.run_directory import HISTORY_DIRECTORY, list_history_files
from ._storage.run_store import find_best_cell, get_primary_score, read_run


def _summarize_record(record: dict[str, Any]) -> tuple[str, str]:
    """Return the path of the record's first data file, and its main result."""
    if record["kind"] == "programs":
        config = record["config"]
        summary = f"{config['programs']['method']}: mean test F1 {record['mean_test_f1']:.4f}"
        return config["activations"]["path"][0], summary
    if record["kind"] == "ablation":
        helpful_count = sum(row["verdict"] == "helps" for row in record["rows"])
        return min(record["checksums"]), f"{helpful_count} of {len(record['rows'])} help"
    if record["kind"] == "selection":
        summary = f"{len(record['steps'])} steps to valid ppl {record['ppl']:.4f}"
        return min(record["checksums"]), summary
    cells = record["cells"]
    best_cell = cells[find_best_cell(cells)]
    part = "heldout" if "heldout" in best_cell else "valid"
    role, score = get_primary_score(best_cell, part)
    summary = f"{format_model_name(role, score)}: {part} ppl {score['ppl']:.4f}"
    if len(cells) > 1:
        summary += f", the best of {len(cells)} cells on validation"
    return min(best_cell["checksums"]), summary


def list_runs(*directories: str | Path) -> list[dict[str, str]]:
    """Return the runs in or under `directories`, oldest first."""
    record_paths = [
        path
        for directory in directories
        for history_directory in Path(directory).rglob(HISTORY_DIRECTORY)
        for path in list_history_files(history_directory.parent)
    ]
    rows = []
    for path in sorted(record_paths, key=lambda path: path.name):
        try:
            record = read_run(path).record
        except HarnessError as error:
            log.warning("%s", error)
            continue
        data_path, summary = _summarize_record(record)
        row = {
            "time": record["time"],
            "kind": record["kind"],
            "data": Path(data_path).name,
            "result": summary,
            "record": str(path),
        }
        rows.append(row)
    return rows
