"""Lists the available plugins of one kind."""

from pathlib import Path
from typing import Any, NamedTuple

from harness import (
    FEATURE,
    MODEL,
    OUTPUT,
    RECIPE,
    UNIT,
    VIEW,
    ConfigSource,
    HarnessError,
    PluginKind,
    make_registry,
    read_config,
)

from ._activations.program import LEARNER
from ._activations.recording import READER
from ._descriptions import describe_plugin
from ._reading.corpus import SOURCE
from ._reading.documents import DECOMPRESSOR, FORMAT
from ._runs.scheduler import SCHEDULER
from ._storage.annotator import ANNOTATOR
from ._tree.source import TREE_SOURCE

PLUGIN_KINDS: list[PluginKind[Any]] = [
    FEATURE,
    VIEW,
    MODEL,
    TREE_SOURCE,
    RECIPE,
    OUTPUT,
    LEARNER,
    READER,
    UNIT,
    FORMAT,
    ANNOTATOR,
    DECOMPRESSOR,
    SOURCE,
    SCHEDULER,
]


class PluginSummary(NamedTuple):
    name: str
    description: str
    path: Path


def list_plugins(kind: PluginKind[Any], config: ConfigSource | None = None) -> list[PluginSummary]:
    """Import each plugin of `kind`. One that fails has the error as its description."""
    registry = make_registry(read_config(config) if config else {})
    summaries = []
    for name, path in sorted(registry.find_plugins(kind).items()):
        try:
            description = describe_plugin(registry.load(kind, name))
        except HarnessError as error:
            description, _, _ = f"BROKEN: {error}".partition("\n")
        summaries.append(PluginSummary(name, description, path))
    return summaries
