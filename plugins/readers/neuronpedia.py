"""Recognises a Neuronpedia export, to explain why programs cannot be fitted to one."""

import gzip
import re
import zlib
from pathlib import Path

from harness import HarnessError, plugin

from .._activations.recording import Recording

INSPECTED_BYTES = 2**16
DISTINCTIVE_FIELD = re.compile(rb'"modelId":\s*"|"(values|activations)":\s*\[')


@plugin("reader")
class NeuronpediaReader:
    def accepts_file(self, path: Path) -> bool:
        if not path.name.removesuffix(".gz").endswith((".json", ".jsonl")):
            return False
        try:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                content = file.read(INSPECTED_BYTES)
        except EOFError, gzip.BadGzipFile, zlib.error:
            return False
        return bool(DISTINCTIVE_FIELD.search(content))

    def open_files(self, paths: list[Path]) -> Recording:
        raise HarnessError(
            f"{paths[0]} looks like a Neuronpedia export. Those keep only each feature's top "
            "examples, so token occurrences would be biased and F1 wrong. "
            "Record every position with `harness extract`"
        )
