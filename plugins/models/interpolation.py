"""Mixes the gate with saved models and ARPA files. An [interpolation] table enables it."""

from harness import plugin

from .._interpolation.mixture import Interpolation

model = plugin("model")(Interpolation)
