"""Reads and checks AGTS sidecars and substring catalogs."""

from pathlib import Path

import numpy as np

from harness import HarnessError

from ._storage.catalog import read_catalog
from ._storage.sidecar import Sidecar, read_sidecar

__all__ = ["read_catalog", "read_sidecar", "validate_sidecar"]


def validate_sidecar(path: str | Path, catalog: str | Path | None = None) -> Sidecar:
    """Read a sidecar, and check that it has a row for each substring of `catalog`."""
    sidecar = read_sidecar(path)
    has_entries = np.diff(sidecar.offsets) > 0
    if catalog and not np.array_equal(read_catalog(catalog).lengths > 0, has_entries):
        raise HarnessError(f"the rows of {path} do not match the substrings of {catalog}")
    return sidecar
