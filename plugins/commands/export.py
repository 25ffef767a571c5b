"""`harness export`, whose subcommands are the exporter plugins."""

import click

from harness import PluginGroup, PluginKind, plugin

EXPORTER = PluginKind[click.Command]("exporter", "plugins/commands/exporters", click.Command)


@plugin("command")
@click.group("export", cls=PluginGroup, kind=EXPORTER)
def export_model() -> None:
    """Write a model in a format that other tools read."""
