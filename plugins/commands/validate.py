"""`harness validate`."""

import click

from harness import plugin, print_result

from ..validate import validate_sidecar


@plugin("command")
@click.command("validate")
@click.argument("sidecar")
@click.option("--catalog", metavar="FILE", help="The substrings.bin that its rows belong to.")
def check_sidecar(sidecar: str, catalog: str | None) -> None:
    """Check an AGTS target sidecar."""
    scale, offsets, entries = validate_sidecar(sidecar, catalog)
    print_result(
        f"valid: {len(offsets) - 1:,} substrings, {len(entries):,} entries, scale {scale:,}"
    )
