"""Times whole processes."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import ROOT

type Command = Sequence[str | Path]
type Row = dict[str, object]  # by column heading

HARNESS: Command = [sys.executable, "-c", "import harness; harness.main()"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}  # added for each process
SECONDS_PER_REPEAT = 8  # no further round starts after this times the repeat count
SCRATCH_DIRECTORY = "runs"  # deleted before each process


class Cost(NamedTuple):
    seconds: float
    megabytes: int


def measure_once(command: Command) -> Cost:
    """GNU time reports the peak memory, because a child's own would start from this process's."""
    shutil.rmtree(SCRATCH_DIRECTORY, ignore_errors=True)
    start_time = time.perf_counter()
    process = subprocess.run(
        ["time", "-f", "%M", *command],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | ENVIRONMENT,
    )
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{process.stderr}")
    if "compiling loops" in process.stderr:
        return measure_once(command)
    kilobytes = int(process.stderr.split()[-1])
    return Cost(seconds, kilobytes // 1000)


def measure_commands(*commands: Command, repeats: int) -> list[Cost]:
    """Return each command's median time and peak memory. They alternate, to share any noise."""
    rounds: list[list[Cost]] = []
    deadline = time.monotonic() + SECONDS_PER_REPEAT * repeats
    while len(rounds) < repeats and time.monotonic() < deadline:
        rounds.append([measure_once(command) for command in commands])
    return [
        Cost(median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
        for costs in zip(*rounds, strict=True)
    ]


def measure_functions(*functions: Callable[[], object], repeats: int) -> list[float]:
    """Return each function's median seconds in this process, after one untimed call."""

    def time_call(function: Callable[[], object]) -> float:
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    _, *rounds = ([time_call(function) for function in functions] for _ in range(repeats + 1))
    return [median(times) for times in zip(*rounds, strict=True)]


def compare_costs(cost: Cost, kenlm_cost: Cost) -> Row:
    return {
        "seconds": cost.seconds,
        "KenLM seconds": kenlm_cost.seconds,
        "speed-up": f"{kenlm_cost.seconds / cost.seconds:.1f}x",
        "MB": cost.megabytes,
        "KenLM MB": kenlm_cost.megabytes,
    }


def make_set_options(*overrides: str) -> list[str]:
    return [f"--set={override}" for override in overrides]


def make_python_command(module_name: str, call: str) -> Command:
    """Return a process that evaluates `call`, in which `api` is the module `module_name`."""
    imports = f"import {module_name} as api; from harness.plugins.model import LanguageModel"
    return [sys.executable, "-c", f"{imports}; {call}"]


def write_config(data: bytes, unit: str, depth: int = 8, split: str = "") -> str:
    Path("corpus.txt").write_bytes(data)
    corpus = f'path = "corpus.txt"\nunit = "{unit}"\nencoding = "latin-1"'
    Path("run.toml").write_text(f"[corpus]\n{corpus}\n[split]\n{split}\n[model]\ndepth = {depth}")
    return "run.toml"
