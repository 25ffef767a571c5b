"""Lays the wheel out as one package, whose `__init__.py` is `harness.py`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHIPPED_PATTERNS = (
    "features/*.py",
    "plugins/**/*.py",
    "plugins/*.toml",
    "configs/*.toml",
    "py.typed",
)


class SinglePackageHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # copies would hide the checkout's files
            return
        root = Path(self.root)
        paths = [path for pattern in SHIPPED_PATTERNS for path in root.glob(pattern)]
        names = [path.relative_to(root).as_posix() for path in paths]
        build_data["force_include"] = {name: f"harness/{name}" for name in names}
        build_data["force_include"]["harness.py"] = "harness/__init__.py"
