"""The import directions of docs/architecture.md."""

import ast
import re
from importlib.util import resolve_name

import pytest
from helpers import ROOT

import harness
from harness.plugins.plugin_list import PLUGIN_KINDS

SOURCE_PATHS = [ROOT / "harness.py", *ROOT.glob("features/*.py"), *ROOT.glob("plugins/**/*.py")]


def get_layer(module_name):
    """Return "engine", "features", "api", "internal", or the directory of a kind of plugin."""
    match module_name.split(".")[1:]:
        case ["features", *_]:
            return "features"
        case ["plugins", name, *_] if name.startswith("_") or name == "layout":  # views import it
            return "internal"
        case ["plugins", name, *_]:
            return name if (ROOT / "plugins" / name).is_dir() else "api"
    return "engine"


def get_allowed_layers(layer):
    if layer in ("engine", "features"):
        return {"engine", layer}
    if layer == "commands":
        return {"engine", "internal", "api", layer}
    return {"engine", "internal", layer}


def list_imports(path, module_name):
    package_name, _, _ = module_name.rpartition(".")
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base_name = resolve_name("." * node.level + (node.module or ""), package_name)
            yield from (f"{base_name}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCE_PATHS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_imports_go_one_way(path):
    module_name = ".".join(["harness", *path.relative_to(ROOT).with_suffix("").parts])
    layer = get_layer(module_name)
    for imported_name in list_imports(path, module_name):
        top_name, _, _ = imported_name.partition(".")
        _, _, last_name = imported_name.rpartition(".")
        if top_name == "harness":
            assert get_layer(imported_name) in get_allowed_layers(layer), imported_name
            assert not re.match("_[^_]", last_name), imported_name
            if layer == "features" and get_layer(imported_name) == "engine":
                assert last_name in harness.__all__, imported_name
        if top_name == "click":
            assert layer in ("engine", "commands")


def test_engine_names_no_plugin():
    registry = harness.Registry()
    kinds = [kind for kind in PLUGIN_KINDS if kind is not harness.OUTPUT]  # "model" is also a table
    plugin_names = {name for kind in kinds for name in registry.find_plugins(kind)}
    plugin_names |= {"adaptive"}
    plugin_names -= {"column"}  # a view, and a noun in error messages
    nodes = ast.walk(ast.parse((ROOT / "harness.py").read_bytes()))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert {"dask", "oracle", "url", "word"} <= plugin_names
    assert not plugin_names & strings


def test_every_public_name_is_documented():
    documented_names = re.findall(r"`@?(\w+)", (ROOT / "docs" / "plugins.md").read_text("utf-8"))
    assert not set(harness.__all__) - set(documented_names)
