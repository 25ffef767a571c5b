"""`harness ablate`."""

import json
from typing import Any

import click

from harness import (
    NOTICE,
    format_model_name,
    format_table,
    get_model_name,
    log,
    plugin,
    print_result,
)

from .._ablation.verdicts import describe_quick_fits, format_row_name
from .._storage.run_directory import resolve_output_directory
from ..ablate import ablate
from ._run_options import (
    add_config_options,
    corpus_option,
    full_option,
    seeds_option,
    select_config,
)


def _format_ablation(record: dict[str, Any]) -> str:
    valid_score = record["valid"]
    name = format_model_name(get_model_name(record, "gate"), valid_score)
    position_count = valid_score["positions"]
    title = f"validation perplexity {record['mean_ppl']:.4f} over {position_count:,} positions"
    if len(record["seeds"]) > 1:
        title += f", the mean of {len(record['seeds'])} seeds (s.d. {record['seed_deviation']:.4f})"
    rows = [
        [
            format_row_name(row, valid_score["label"]),
            row["change"],
            "{delta:+.4f}".format(**row),
            "[{low:+.4f}, {high:+.4f}]".format(**row),
            row["verdict"],
        ]
        for row in record["rows"]
    ]
    interval_heading = "joint 95% interval" if len(rows) > 1 else "95% interval"
    header = ["feature or view", "change", "change in ppl", interval_heading, "verdict"]
    lines = [f"{name}: {title}", *describe_quick_fits(record), "", format_table(header, rows)]
    return "\n".join(lines)


@plugin("command")
@click.command("ablate")
@click.argument("config", required=False)
@corpus_option
@add_config_options
@click.option("--try", "only", metavar="NAME", multiple=True, help="Test only this one.")
@click.option("--columns", is_flag=True, help="Also leave out each column of a group.")
@seeds_option
@full_option
def run_ablation(
    config: str | None, corpus: list[str], out: str | None, as_json: bool, **options: Any
) -> None:
    """Leave out each feature and view, and add each unused one."""
    source = select_config(config, corpus)
    output_directory = resolve_output_directory(out, config or corpus[0])
    record = ablate(source, out=output_directory, **options)
    print_result(json.dumps(record, indent=1) if as_json else _format_ablation(record))
    log.log(NOTICE, "results are in %s", output_directory)
