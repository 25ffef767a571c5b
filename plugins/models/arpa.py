"""The n-grams of an ARPA file. It is loaded, not fitted."""

from harness import plugin

from .._arpa.model import ArpaModel

model = plugin("model")(ArpaModel)
