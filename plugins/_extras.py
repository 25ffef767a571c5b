"""Imports of the libraries that only an extra installs."""

from importlib import import_module
from typing import Any

from harness import HarnessError


def import_extra(module_name: str, extra_name: str) -> Any:
    """Import `module_name`, or raise HarnessError with the command that installs `extra_name`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise HarnessError(
            f"this command needs {module_name} ({error}). "
            f'In the checkout, run: pip install ".[{extra_name}]"'
        ) from error
