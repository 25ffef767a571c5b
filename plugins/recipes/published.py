"""The published recipe: count 95% of train, and take 100 Adam steps on the rest."""

import math
import random
from dataclasses import replace

import numpy as np

from harness import (
    Array,
    Batch,
    Config,
    ContextSelector,
    ContextTable,
    Corpus,
    Experiment,
    HarnessError,
    IndexedCorpus,
    LevelCounter,
    LinearObjective,
    Model,
    Optimum,
    RunComponents,
    Scores,
    Text,
    TrainingData,
    build_context_table,
    compute_trust_profile,
    plugin,
    sum_trust,
)

COUNTED_SHARE = 0.95
MIN_TRAIN_TOKENS = 21  # so that the uncounted part has a position with a context
FIT_POSITIONS = 50_000
SAMPLE_SEED = 1337
PROFILE_POSITIONS = 10_000
MIN_PROBABILITY = 1e-12

# Adam (Kingma and Ba, 2015), with the published settings.
STEP_COUNT = 100
LEARNING_RATE = 0.05
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8


def _estimate_unsmoothed_root(counts: Array) -> Array:
    return counts / counts.sum()


class PublishedCounts(IndexedCorpus):
    """With a closed vocabulary, the root is the unigram frequencies, which can be zero."""

    def count_contexts(
        self, selector: ContextSelector, counter: LevelCounter | None = None
    ) -> ContextTable:
        if self.text.vocabulary.is_open:
            return super().count_contexts(selector, counter)
        return build_context_table(counter or self.counter, selector, _estimate_unsmoothed_root)


def _select_positions(batch: Batch, is_selected: Array) -> Batch:
    """Return a part of `batch` that shares its contexts and feature columns."""

    def build_table(_part: Batch) -> ContextTable:
        return replace(batch.table, rows=batch.table.rows.compress(is_selected, axis=1))

    return replace(batch, positions=batch.positions[is_selected], build_table=build_table)


def _optimize_with_adam(objective: LinearObjective) -> Optimum:
    """Take full-batch steps from zero on the raw features. They stop before convergence."""
    theta = np.zeros(objective.parameter_count)
    first_moment = np.zeros_like(theta)
    second_moment = np.zeros_like(theta)
    for step in range(1, STEP_COUNT + 1):
        _, gradient = objective.evaluate(theta, MIN_PROBABILITY)
        first_moment = BETA_1 * first_moment + (1 - BETA_1) * gradient
        second_moment = BETA_2 * second_moment + (1 - BETA_2) * gradient**2
        corrected_first = first_moment / (1 - BETA_1**step)
        corrected_second = second_moment / (1 - BETA_2**step)
        theta -= LEARNING_RATE * corrected_first / (np.sqrt(corrected_second) + EPSILON)
    return Optimum(theta, STEP_COUNT, has_converged=False)


@plugin("recipe")
class PublishedRecipe(Experiment):
    counts_type = PublishedCounts

    def __init__(self, corpus: Corpus, max_depth: int) -> None:
        super().__init__(corpus, max_depth)
        train = corpus.train
        if train.target_count < MIN_TRAIN_TOKENS or corpus.heldout.target_count <= max_depth:
            raise HarnessError(
                "the corpus is too short for the published recipe, which needs "
                f"{MIN_TRAIN_TOKENS} train and {max_depth + 1} held-out tokens"
            )
        split_index = train.find_target_positions()[int(COUNTED_SHARE * train.target_count)]
        self._counted_text = train.take_prefix(split_index)
        self._valid_text = train.take_suffix(split_index)
        self._valid_positions = self._valid_text.find_target_positions()[1:]

        fit_positions = self._valid_positions
        if len(fit_positions) > FIT_POSITIONS:
            indices = random.Random(SAMPLE_SEED).sample(range(len(fit_positions)), FIT_POSITIONS)
            fit_positions = fit_positions[indices]
        self._is_fit_position = np.zeros(len(self._valid_text.tokens), bool)
        self._is_fit_position[fit_positions] = True

    def select_counted_text(self) -> Text:
        return self._counted_text

    def prepare_training(self, depth: int, fit_config: Config) -> TrainingData:
        valid = self.counts.make_batches(self._valid_text, self._valid_positions, depth)
        fit = [_select_positions(batch, self._is_fit_position[batch.positions]) for batch in valid]
        return TrainingData(self.counts, fit, self.prepare_valid(depth) or valid)

    def prepare_heldout(self, depth: int) -> list[Batch]:
        """The first `depth` positions are not scored."""
        heldout = self.corpus.heldout
        return self.counts.make_batches(heldout, heldout.find_target_positions()[depth:], depth)

    def fit_model(self, model: Model, training: TrainingData) -> None:
        model.fit(training._replace(optimize=_optimize_with_adam))

    @classmethod
    def compute_losses(cls, log_probs: Array) -> Array:
        return np.minimum(-log_probs, -math.log(MIN_PROBABILITY))

    def score_batches(self, components: RunComponents, batches: list[Batch]) -> Scores:
        """The trust profile covers only the first PROFILE_POSITIONS positions."""
        scores = super().score_batches(components, batches)
        if "gate" not in components.models:
            return scores
        trust_sums = []
        remaining_count = PROFILE_POSITIONS
        for batch in batches:
            if remaining_count > 0:
                trust = components.models["gate"].compute_trust(batch)
                trust_sums.append(sum_trust(trust[:, :remaining_count]))
            remaining_count -= len(batch)
        return scores._replace(trust_profile=compute_trust_profile(trust_sums))
