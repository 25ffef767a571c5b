"""`harness extract`."""

from typing import Any

import click

from harness import plugin, print_result

from ..extract import DEFAULT_BATCH_ROWS, DEFAULT_SHARD_ROWS, extract_activations, scan_activations
from ._options import add_reader_options
from ._run_options import force_option

POSITIVE = click.IntRange(1)
SCAN_OPTIONS = ("sae", "out", "model", "sae_id", "batch", "device", "force")


@plugin("command")
@click.command("extract", context_settings={"show_default": True})
@click.argument("text", nargs=-1)
@click.option("--sae", required=True, help="An SAELens or sparsify directory, or a release.")
@click.option("--sae-id", help="Which SAE of the release.")
@click.option("--model", help="A model's name or directory; by default the SAE's own.")
@click.option("--out", required=True, metavar="DIR", help="Finished shards here are reused.")
@click.option("--rows", type=POSITIVE, help="Stop after this many rows.")
@click.option("--context", type=click.IntRange(2), help="Tokens per row, with BOS; or the SAE's.")
@click.option("--shard-rows", type=POSITIVE, default=DEFAULT_SHARD_ROWS, help="Rows per shard.")
@click.option("--batch", type=POSITIVE, default=DEFAULT_BATCH_ROWS, help="Rows per forward pass.")
@click.option("--device", help="By default a CUDA GPU if there is one.")
@click.option(
    "--scan-vocabulary", is_flag=True, help="Also record every token after some prefixes."
)
@click.option("--activations", metavar="CONFIG", help="In place of TEXT: only scan, for these.")
@add_reader_options
@force_option
def write_activations(activations: str | None, **options: Any) -> None:
    """Record where an SAE's features fire in TEXT: files, directories or globs."""
    if options["text"] and not activations:
        config_path = extract_activations(**options)
    elif activations and options["scan_vocabulary"] and not options["text"]:
        config_path = scan_activations(activations, **{key: options[key] for key in SCAN_OPTIONS})
    else:
        raise click.UsageError("give either TEXT, or --scan-vocabulary with --activations")
    print_result(f"next: harness programs {config_path}")
