"""`harness features`."""

import click

from harness import COMMAND, format_table, plugin, print_result

from ..plugin_list import PLUGIN_KINDS, list_plugins
from .export import EXPORTER

KIND_BY_NAME = {kind.name: kind for kind in (*PLUGIN_KINDS, COMMAND, EXPORTER)}


@plugin("command")
@click.command("features")
@click.argument("config", required=False)
@click.option("--kind", type=click.Choice(KIND_BY_NAME), default="feature", show_default=True)
def print_plugins(config: str | None, kind: str) -> None:
    """List the gate features or other plugins, including those that CONFIG's directories have."""
    rows = list_plugins(KIND_BY_NAME[kind], config)
    print_result(format_table([kind, "description", "file"], rows))
