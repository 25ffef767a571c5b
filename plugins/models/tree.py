"""Predicts a token as its path in a clustered binary tree, with one small network for all nodes."""

from harness import plugin

from .._tree.gate import TreeGate

gate = plugin("model")(TreeGate)
