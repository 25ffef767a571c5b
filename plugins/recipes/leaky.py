"""A diagnostic that fits on positions that are in their own counts, unlike cross-fitting."""

from dataclasses import replace

from harness import Config, Experiment, TrainingData, plugin


@plugin("recipe")
class LeakyRecipe(Experiment):
    def prepare_training(self, depth: int, fit_config: Config) -> TrainingData:
        training = super().prepare_training(depth, fit_config)
        return training._replace(fit=[replace(batch, fold=None) for batch in training.fit])
