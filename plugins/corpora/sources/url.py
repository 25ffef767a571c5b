"""Finds a corpus file that is named by a URL and a checksum, and downloads it if necessary."""

import os
import re
from pathlib import Path
lazy import http.client
lazy import urllib.request

from harness import (
    NOTICE,
    HarnessError,
    compute_sha256,
    get_user_cache_directory,
    log,
    plugin,
    write_bytes,
)

TIMEOUT_SECONDS = 30


@plugin("source")
def fetch_corpus_file(path: Path, url: str, sha256: str) -> Path:
    """Look at `path`, in $HARNESS_DATA and in the cache; then download into the cache."""
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise HarnessError(f"{url} needs its sha256 key, a checksum of 64 hex digits")
    data_directory = Path(os.environ.get("HARNESS_DATA", path.parent))
    data_paths = (data_directory / path.parent.name / path.name, data_directory / path.name)
    cached_path = get_user_cache_directory() / sha256 / path.name
    for candidate in (path, *data_paths, cached_path):
        if candidate.is_file():
            return candidate

    log.log(NOTICE, "downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            data = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HarnessError(
            f"{path} does not exist, and {url} cannot be downloaded ({error}). "
            f"Set $HARNESS_DATA to a directory that contains {path.name}"
        ) from error
    checksum = compute_sha256(data)
    if checksum != sha256:
        raise HarnessError(f"{url}: its checksum, {checksum}, is not {sha256}")
    write_bytes(cached_path, data)
    return cached_path
