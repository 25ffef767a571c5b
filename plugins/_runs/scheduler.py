"""The kind of plugin that runs work on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from harness import CellOutcome, Corpus, HarnessError, PluginKind, Registry

from .cells import CellJob


class Scheduler(Protocol):
    """Runs work on other processes. It is constructed with the `--scheduler` address."""

    def __init__(self, address: str, /) -> None: ...

    def run_cells(self, corpus: Corpus, jobs: list[CellJob], /) -> list[CellOutcome]: ...

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T], /) -> Iterator[R]: ...


SCHEDULER = PluginKind[type[Scheduler]]("scheduler", "plugins/schedulers", Scheduler)


def connect_scheduler(address: str, registry: Registry) -> Scheduler:
    """Return the scheduler plugin with the highest precedence, for `address`."""
    names = list(registry.find_plugins(SCHEDULER))
    if not names:
        raise HarnessError(f"--scheduler {address}: no scheduler plugin is installed")
    return registry.load(SCHEDULER, names[0]).value(address)
