"""Intervals for a change in perplexity, over the choice of both the text and the seed."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from harness import BOOTSTRAP_BLOCKS, Array, format_settings, resample_perplexity

FAMILY_ERROR_RATE = 0.05  # the probability that any of the rows gets a verdict by chance
NEGLIGIBLE_RELATIVE_CHANGE = 1e-4
SIMULATION_DRAWS = 100_000

type SeedLosses = Sequence[Array]  # for each seed, the loss at each validation position


class SeedSpread(NamedTuple):
    """The standard deviation of perplexity between seeds."""

    deviation: float
    degrees_of_freedom: int


class Change(NamedTuple):
    """The perplexity after a change, and the interval of its difference from the one before."""

    ppl: float
    delta: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return NEGLIGIBLE_RELATIVE_CHANGE * self.ppl

    def get_verdict(self, is_addition: bool) -> str:
        if self.low <= self.margin and self.high >= -self.margin:
            return "can't tell"
        return "helps" if (self.delta < 0) == is_addition else "hurts"


def compute_perplexities(losses: SeedLosses) -> Array:
    return np.exp([seed_losses.mean(dtype=float) for seed_losses in losses])


def estimate_seed_spread(configs: Sequence[SeedLosses]) -> SeedSpread:
    """Pool the variance between seeds over `configs`. With one seed, it is zero."""
    if len(configs[0]) == 1:
        return SeedSpread(0.0, 1)
    variances = [compute_perplexities(losses).var(ddof=1) for losses in configs]
    return SeedSpread(math.sqrt(np.mean(variances)), len(configs) * (len(configs[0]) - 1))


@cache
def _draw_student_t(degrees_of_freedom: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_t(degrees_of_freedom, SIMULATION_DRAWS)


def estimate_change(
    base: SeedLosses, changed: SeedLosses, spread: SeedSpread, row_count: int = 1
) -> Change:
    """Compare the mean perplexities, with Bonferroni's correction for `row_count` rows.

    The error is the sum of two Student's t variables (the Behrens-Fisher distribution): one for
    the blocks of text, scaled by a paired bootstrap, and one for the seeds.
    """
    perplexity = float(compute_perplexities(changed).mean())
    delta = perplexity - float(compute_perplexities(base).mean())
    base_resamples = resample_perplexity(np.mean(base, axis=0, dtype=float))
    changed_resamples = resample_perplexity(np.mean(changed, axis=0, dtype=float))
    text_error = (changed_resamples - base_resamples).std()
    seed_error = spread.deviation * math.sqrt(2 / len(base))

    block_count = min(BOOTSTRAP_BLOCKS, len(base[0]))
    errors = text_error * _draw_student_t(max(1, block_count - 1), seed=0)
    errors += seed_error * _draw_student_t(spread.degrees_of_freedom, seed=1)
    half_width = float(np.quantile(np.abs(errors), 1 - FAMILY_ERROR_RATE / row_count))
    return Change(perplexity, delta, delta - half_width, delta + half_width)


def describe_quick_fits(record: dict[str, Any]) -> list[str]:
    """Return sentences about the size of the fits of an ablation or a selection, if reduced."""
    if not record.get("quick"):
        return []
    settings = format_settings(record["quick"])
    return [f"These are quick fits ({settings}).", "--full fits the config's own size."]


def format_row_name(row: dict[str, Any], base_label: str) -> str:
    """Return the name of an ablation's row, with its label if the change adds one."""
    label = row.get("label", base_label)
    return f"{row['name']} ({label})" if label and label != base_label else row["name"]
