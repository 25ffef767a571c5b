"""Fire sets: add the token that raises F1 the most, until none raises it."""

from collections.abc import Iterable

from harness import Config, plugin

from .._activations.program import Program
from .._activations.table import ActivationTable
from ._fire_sets import make_fire_set_programs, select_greedy_sets


@plugin("learner")
def learn_greedy_sets(table: ActivationTable, settings: Config) -> Iterable[Program | None]:
    return make_fire_set_programs(table, select_greedy_sets(table, settings["max_tokens"]))
