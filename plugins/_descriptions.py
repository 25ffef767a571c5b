"""What a plugin is for: the first line of its docstring."""

import ast
import inspect
from typing import Any

from harness import FEATURE, Config, Plugin, make_registry


def describe_plugin(loaded: Plugin[Any]) -> str:
    module_docstring = ast.get_docstring(ast.parse(loaded.sources[loaded.path]))
    docstring = module_docstring or inspect.getdoc(loaded.value) or ""
    first_line, _, _ = docstring.partition("\n")
    return first_line


def describe_features(config: Config) -> dict[str, str]:
    """Return the description of each feature that the resolved `config` enables, by its name."""
    registry = make_registry(config)
    names = [name.partition(".")[0] for name in config["model"]["features"]]
    return {name: describe_plugin(registry.load(FEATURE, name)) for name in names}
