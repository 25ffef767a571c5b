"""The report on `harness programs`."""

from typing import Any

import numpy as np

from harness import HarnessError, format_settings, log, map_in_threads

from .._activations.examples import Example, ExampleFinder, get_clauses, open_run_table
from .._activations.program import Program
from .._activations.source import format_short_form
from .._activations.summary import format_estimate, list_recall_rows
from .page import Html, Page, render_html

EXAMPLES_PER_OUTCOME = 3
HISTOGRAM_BIN_COUNT = 25
COLUMNS = [
    "feature",
    "train_f1",
    "test_f1",
    "test_precision",
    "test_recall",
    "train_firings",
    "size",
    "test_firings",
    "test_correlation",
]
SUMMARY_TITLES = {
    "mean_train_f1": "Mean in train",
    "mean_test_f1": "In test",
    "weighted_test_f1": "In test, weighted by firings",
    "mean_test_correlation": "Mean correlation of the strengths in test",
    "mean_balanced_accuracy": "Mean balanced accuracy on 32-token windows of test",
    "mean_size": "Mean size",
}
TABLE_SCRIPT = Html("""
const rows = [...document.querySelectorAll("#programs tbody tr")];
const texts = rows.map(row => row.textContent.toLowerCase());
document.querySelector("#search").oninput = ({ target }) =>
  rows.forEach((row, i) => { row.hidden = !texts[i].includes(target.value.toLowerCase()); });
const headings = [...document.querySelectorAll("#programs th")];
headings.forEach((heading, column) => {
  heading.onclick = () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    headings.forEach(other => { other.ariaSort = null; });
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const keyed = rows.map(row => [row.cells[column].textContent, row]);
    keyed.sort(([a], [b]) => sign * (a - b || a.localeCompare(b)));
    const body = document.querySelector("#programs tbody");
    body.replaceChildren();
    keyed.forEach(([, row]) => body.append(row));
  };
});
""")


def _render_example(outcome: str, example: Example) -> Html:
    before, token, after = (repr(text)[1:-1] for text in example[:3])
    label = f"{outcome}, {example.split}, {example.value:.3g}"
    return render_html(t"<pre><b>{label}</b>: {before}<mark>{token}</mark>{after}</pre>")


def _render_examples(record: dict[str, Any], programs: list[Program]) -> list[list[Html]]:
    finder = ExampleFinder(open_run_table(record))

    def render_program_examples(program: Program) -> list[Html]:
        examples = finder.find_examples(program, get_clauses(program), EXAMPLES_PER_OUTCOME)
        return [_render_example(name, item) for name, items in examples.items() for item in items]

    return map_in_threads(render_program_examples, programs)


def _render_row(program: Program, columns: list[str], examples: list[Html]) -> Html:
    cells = [render_html(t"<td>{round(program[key], 3)}") for key in columns]
    summary = program.get("label") or program["gist"]
    return render_html(
        t"<tr>{cells}<td>{'; '.join(program.get('flags', []))}"
        t"<td><details><summary>{summary}</summary>"
        t"<pre>{format_short_form(program)}</pre>{examples}</details>"
    )


def _add_f1_section(page: Page, record: dict[str, Any], programs: list[Program]) -> None:
    sentences = [
        f"{title}: {format_estimate(record, name)}."
        for name, title in SUMMARY_TITLES.items()
        if name in record
    ]
    sentences.append("{dead} of {features} features are dead.".format(**record))
    page.add_section("F1", " ".join(sentences))
    bin_edges = np.linspace(0, 1, HISTOGRAM_BIN_COUNT + 1)
    with page.add_chart("The distribution of F1") as axes:
        for split in ("train", "test"):
            f1_scores = [program[f"{split}_f1"] for program in programs]
            axes.hist(f1_scores, bin_edges, alpha=0.6, label=split)
        axes.set(xlabel="F1", ylabel="features")
    if rows := list_recall_rows(record):
        page.add_table("recall", ["strength of the firing", "recall in test"], rows)


def _add_grid_section(page: Page, record: dict[str, Any]) -> None:
    page.add_section(
        "Length",
        "Each cell of the grid, fitted without the validation rows, with a 95% interval. The rest "
        f"of this page is about the best, which has {format_settings(record['varied'])}.",
    )
    rows = []
    with page.add_chart("Validation F1 against program length") as axes:
        for number, cell in enumerate(record["cells"], 1):
            valid = cell["valid"]
            point = (valid["median_lines"], valid["mean_f1"])
            interval = valid["intervals"]["mean_f1"]
            axes.vlines(point[0], interval["low"], interval["high"])
            axes.plot(*point, "o", color="C0")
            axes.annotate(str(number), point, (5, 0), textcoords="offset points")
            rows.append([number, *point, *interval.values(), format_settings(cell["varied"])])
        axes.set(xlabel="median lines", ylabel="mean validation F1")
    page.add_table("grid", ["cell", "median lines", "valid F1", "low", "high", "settings"], rows)


def add_programs(page: Page, record: dict[str, Any], programs: list[Program]) -> None:
    if "cells" in record:
        _add_grid_section(page, record)
    _add_f1_section(page, record, programs)
    columns = [key for key in COLUMNS if all(key in program for program in programs)]
    csv_columns = [*columns, "source"]
    page.add_csv("programs", csv_columns, [[item[key] for key in csv_columns] for item in programs])

    explanation = (
        "Search for a token, an example's text or a feature's number. "
        "Click a heading to sort, and a program to expand it."
    )
    try:
        examples = _render_examples(record, programs)
    except (HarnessError, OSError) as error:
        log.warning("the report has no examples: %s", error)
        explanation += f" There are no examples: {error}"
        examples = [[] for _ in programs]
    page.add_section("Programs", explanation)
    titles = [key.replace("_", " ").replace("f1", "F1") for key in (*columns, "flags", "program")]
    head = [render_html(t"<th><button>{title}</button>") for title in titles]
    rows = [
        _render_row(item, columns, found) for item, found in zip(programs, examples, strict=True)
    ]
    page.add_html(
        t'<input type="search" id="search" aria-label="Search" placeholder="Search">'
        t'<div class="wide"><table id="programs" style="--columns: {len(columns) + 1}">'
        t"<thead><tr>{head}<tbody>{rows}</table></div>"
        t"<script>{TABLE_SCRIPT}</script>"
    )
