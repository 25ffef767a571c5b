"""The summary table of `harness programs` and `harness apply`."""

from collections import Counter
from typing import Any

from harness import format_table

from .._activations.summary import format_estimate, list_recall_rows


def format_summary(result: dict[str, Any], first_rows: list[list[object]]) -> str:
    """Return `first_rows`, then each mean with its interval, then how many programs have flags."""
    rows = list(first_rows)
    for name in result["intervals"]:
        title = name.replace("_", " ").replace("f1", "F1").replace("weighted", "firing-weighted")
        rows.append([title, format_estimate(result, name)])
    rows += map(list[object], list_recall_rows(result))
    rows.append(["median lines", f"{result['median_lines']:g}"])
    flag_counts = Counter(flag for program in result["programs"] for flag in program["flags"])
    rows += [[f"flagged: {flag}", count] for flag, count in sorted(flag_counts.items())]
    return format_table(["measure", "value [95% interval]"], rows)
