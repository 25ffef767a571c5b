"""A self-contained HTML page with charts and tables, in which users' text is always escaped."""

import base64
import html
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from string.templatelib import Template
from typing import Any

from .._extras import import_extra
from .._storage.tables import format_csv

CHART_WIDTH_INCHES = 8
DEFAULT_CHART_HEIGHT_INCHES = 3.2
MAX_LEGEND_ENTRIES = 16
CHART_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c2330; background: #fff }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d8dde5 }
table { margin: .8rem 0; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e6e9ef }
img { max-width: 100% }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px; margin: .3rem 0 }
summary { cursor: pointer }
th button { font: inherit; border: 0; padding: 0; background: none;
            text-align: left; cursor: pointer }
th[aria-sort=ascending] button::after { content: " \\2191" }
th[aria-sort=descending] button::after { content: " \\2193" }
input[type=search] { font: inherit; padding: .3rem; width: 24rem; max-width: 100% }
.wide { overflow-x: auto }
.wide:has(#classes) { max-height: 32rem; overflow-y: auto }
.wide:has(#programs) { max-height: 90vh; overflow-y: auto }
#programs { width: 100%; margin: 0 }
#programs thead { position: sticky; top: 0; background: #fff }
#programs tr:not([hidden]) { display: grid;
               grid-template-columns: repeat(var(--columns), 5.3rem) minmax(14rem, 1fr) }
#programs th { padding: .25rem .3rem; font-size: 13px }
#programs td { padding: .25rem .3rem; overflow-wrap: anywhere }
#programs td:has(details[open]) { grid-column: 1 / -1; background: #f5f7fa }
#by-surprise:checked ~ pre span { background: rgb(235 70 40 / var(--surprise)) }
#by-depth:checked ~ pre span { background: rgb(30 130 235 / var(--depth)) }
"""


class Html(str):
    """Markup, which is not escaped again."""


def _render_value(value: object, format_spec: str) -> str:
    if isinstance(value, list):
        return "".join(_render_value(item, format_spec) for item in value)
    return value if isinstance(value, Html) else html.escape(format(value, format_spec))


def render_html(template: Template) -> Html:
    """Fill in a t-string. Every value is escaped, unless it is `Html` or a list of it."""
    parts = (
        part if isinstance(part, str) else _render_value(part.value, part.format_spec)
        for part in template
    )
    return Html("".join(parts))


def _render_cell(value: object) -> Html:
    format_spec = ".4f" if isinstance(value, float) else ""
    return render_html(t"<td>{'' if value is None else value:{format_spec}}")


class Page:
    def __init__(self, title: str) -> None:
        self._matplotlib = import_extra("matplotlib", "report")
        self._title = title
        self._parts = [render_html(t"<h1>{title}</h1>")]
        self._csv_tables: dict[str, tuple[Sequence[str], list[Sequence[object]]]] = {}

    def add_html(self, template: Template) -> None:
        self._parts.append(render_html(template))

    def add_section(self, heading: str, explanation: str) -> None:
        self.add_html(t"<h2>{heading}</h2><p>{explanation}</p>")

    def add_csv(self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._csv_tables[name] = (header, list(rows))

    def add_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Show a table on the page, and also add it as CSV."""
        self.add_csv(name, header, rows)
        head = [render_html(t"<th>{title}") for title in header]
        body = [render_html(t"<tr>{[_render_cell(value) for value in row]}") for row in rows]
        self.add_html(t'<div class="wide"><table id="{name}"><tr>{head}{body}</table></div>')

    @contextmanager
    def add_chart(
        self, description: str, height_inches: float = DEFAULT_CHART_HEIGHT_INCHES
    ) -> Iterator[Any]:
        """Yield Matplotlib axes, which are then embedded as an image."""
        figure_type = import_extra("matplotlib.figure", "report").Figure
        image = io.BytesIO()
        with self._matplotlib.rc_context(CHART_STYLE):
            figure = figure_type((CHART_WIDTH_INCHES, height_inches), layout="constrained")
            axes = figure.subplots()
            yield axes
            handles, _ = axes.get_legend_handles_labels()
            if 0 < len(handles) <= MAX_LEGEND_ENTRIES:
                figure.legend(loc="outside right upper", frameon=False, fontsize="small")
            figure.savefig(image, format="svg", metadata={"Date": None})
        encoded_image = base64.b64encode(image.getvalue()).decode()
        self.add_html(t'<img alt="{description}" src="data:image/svg+xml;base64,{encoded_image}">')

    def encode_html(self) -> bytes:
        document = render_html(
            t'<!doctype html><html lang="en"><meta charset="utf-8"><title>{self._title}</title>'
            t'<meta name="viewport" content="width=device-width, initial-scale=1">'
            t"<style>{Html(STYLESHEET)}</style>{self._parts}</html>"
        )
        return document.encode(errors="backslashreplace")

    def encode_csv_tables(self) -> dict[str, bytes]:
        return {
            name: format_csv(*table).encode("utf-8-sig", "backslashreplace")
            for name, table in self._csv_tables.items()
        }
