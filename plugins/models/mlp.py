"""A small network that mixes the n-gram, continuation and view counts, with learned discounts."""

from harness import Config, plugin

from ._mixture import MIXTURE_SETTINGS, Mixture


@plugin("model")
class MlpGate(Mixture):
    settings = MIXTURE_SETTINGS

    def get_mixture_options(self) -> Config:
        return self.components.config["mlp"]
