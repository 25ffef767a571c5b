"""Times the harness as its users run it, beside KenLM: `python -m benchmarks --help`."""

import gzip
import json
import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click

from harness import ROOT

from . import corpora, features, inputs, pipeline, programs, records, verdicts
from .kenlm_peer import prepare_kenlm
from .timing import (
    HARNESS,
    Command,
    Row,
    compare_costs,
    make_python_command,
    make_set_options,
    measure_commands,
    measure_once,
    write_config,
)

PARTS = [
    "headline",
    "pipeline",
    "pruning",
    "arpa",
    "search",
    "scaling",
    "billion",
    "sae",
    "daily",
    "corpora",
    "verdicts",
    "records",
    "features",
]
PUBLISHED = ROOT / "configs" / "published.toml"
KNESER_NEY = ROOT / "configs" / "kneser_ney.toml"
VERDICT_CORPORA = {
    "faust_latin1.txt": "latin-1",
    "pride_and_prejudice.txt": "utf-8",
    "ptb/ptb.train.txt": "utf-8",
    "wikitext-2/train.txt": "utf-8",
}
DISCOUNT = ["model.gate=discount", "model.baselines=[]"]
BILLION = 10**9
GCIDE_TRAIN_BYTES = 38_000_000


@dataclass
class BenchmarkSuite:
    """Each `measure_PART` method yields the tables of that part."""

    data_directory: Path
    gcide_path: Path
    repeats: int
    sizes: list[int]
    units: list[str]

    @cached_property
    def gcide(self) -> bytes:
        return gzip.decompress(self.gcide_path.read_bytes())

    def _measure_process(self, name: str, command: Command) -> Row:
        [cost] = measure_commands(command, repeats=self.repeats)
        return {"job": name, "seconds": cost.seconds, "MB": cost.megabytes}

    def _measure_cli(self, name: str, *arguments: str | Path) -> Row:
        return self._measure_process(name, [*HARNESS, *arguments])

    def _compare_run(self, name: str, config: str | Path, *overrides: str) -> Row:
        command = [*HARNESS, "run", config, *make_set_options(*overrides)]
        costs = measure_commands(command, prepare_kenlm(config, overrides), repeats=self.repeats)
        return {"job": name, **compare_costs(*costs)}

    def measure_headline(self) -> Iterator[list[Row]]:
        rows = [
            self._compare_run("Shakespeare, depth 8, published", PUBLISHED, "grid={}"),
            self._compare_run(
                "Shakespeare, depth 16, published", PUBLISHED, "grid={}", "model.depth=16"
            ),
            self._compare_run("Shakespeare, Kneser-Ney, order 9", KNESER_NEY, "grid={}"),
        ]
        novels = (self.data_directory / "novels_5m.txt").read_bytes()
        gcide_split = f"ranges = [[{GCIDE_TRAIN_BYTES}, {len(self.gcide)}]]"
        jobs = {
            "novels by words, depth 4": (novels, "word", 4, ""),
            "novels by characters, depth 8": (novels, "char", 8, ""),
            "GCIDE by words, depth 4": (self.gcide, "word", 4, ""),
            "GCIDE by bytes, depth 8": (self.gcide, "byte", 8, gcide_split),
        }
        for name, arguments in jobs.items():
            rows.append(self._compare_run(f"{name}, discount", write_config(*arguments), *DISCOUNT))
        yield rows

    def measure_pipeline(self) -> Iterator[list[Row]]:
        yield pipeline.compare_calls(self.gcide, self.sizes, self.repeats)

    def measure_pruning(self) -> Iterator[list[Row]]:
        yield list(pipeline.compare_pruning(self.data_directory))

    def measure_arpa(self) -> Iterator[list[Row]]:
        yield list(inputs.compare_arpa_loading(self.gcide, self.repeats))

    def measure_search(self) -> Iterator[list[Row]]:
        if "INFINI_GRAM_PYTHON" not in os.environ:
            raise click.UsageError("set INFINI_GRAM_PYTHON to a Python that has infini-gram")
        peer_python = Path(os.environ["INFINI_GRAM_PYTHON"])
        yield list(inputs.compare_search(self.gcide, peer_python, self.repeats))

    def measure_scaling(self) -> Iterator[list[Row]]:
        size = len(self.gcide) // 10
        alphabets = [bytes((byte + 31 * shift) % 256 for byte in range(256)) for shift in range(5)]
        corpora = {
            "GCIDE, 4 MB": self.gcide[:size],
            "one byte repeated, 4 MB": b"a" * size,
            "40 kB repeated 100 times": self.gcide[: size // 100] * 100,
            "2 MB repeated twice": self.gcide[: size // 2] * 2,
            "GCIDE, 40 MB": self.gcide,
            "GCIDE in five alphabets, 200 MB": b"".join(map(self.gcide.translate, alphabets)),
        }
        yield [
            self._measure_cli(name, "run", write_config(data, "byte"))
            for name, data in corpora.items()
        ]

    def measure_billion(self) -> Iterator[list[Row]]:
        """The text is copies of GCIDE, each with another permutation of its alphabet."""
        alphabet = bytes(sorted(set(self.gcide)))
        copies = []
        for seed in range(1 + BILLION // len(self.gcide)):
            permuted = list(alphabet)
            random.Random(seed).shuffle(permuted)
            copies.append(self.gcide.translate(bytes.maketrans(alphabet, bytes(permuted))))
        text = b"".join(copies)
        yield [
            self._measure_cli(f"{size:,} bytes", "run", write_config(text[:size], "byte"))
            for size in (BILLION // 10, BILLION)
        ]

    def measure_sae(self) -> Iterator[list[Row]]:
        shard_path = self.data_directory / "gpt2_layer6_activations.npz"
        vocabulary_path = self.data_directory / "gpt2_vocab.json"
        yield [programs.compare_greedy(shard_path)]

        config_text = f"[activations]\npath = '{shard_path}'\nvocabulary = '{vocabulary_path}'"
        Path("sae.toml").write_text(config_text)
        rows = [
            self._measure_cli(method, "programs", "sae.toml", f"--set=programs.method={method}")
            for method in ("greedy", "published", "exact", "context")
        ]
        python_command = make_python_command(
            "harness.plugins.programs", "api.fit_programs('sae.toml')"
        )
        rows.append(self._measure_process("context, from Python", python_command))
        measure_once([*HARNESS, "programs", "sae.toml", "--out=programs"])
        first_line, *_ = Path("programs/programs.jsonl").read_bytes().splitlines()
        feature = str(json.loads(first_line)["feature"])
        rows.append(self._measure_cli("show", "show", "programs", feature))
        rows.append(self._measure_cli("apply", "apply", "programs", "sae.toml"))
        rows.append(self._measure_cli("report", "report", "programs"))
        config = programs.write_synthetic_sae(firing_count=100_000_000)
        name = "greedy, on 100 M synthetic firings"
        rows.append(self._measure_cli(name, "programs", config, "--set=programs.method=greedy"))
        config = programs.write_synthetic_sae(firing_count=160_000_000)
        rows.append(self._measure_cli("context, on 10 M synthetic tokens", "programs", config))
        yield rows

    def measure_daily(self) -> Iterator[list[Row]]:
        cell: Command = [PUBLISHED, *make_set_options("grid={}", "fit={}")]
        deep_cell: Command = [PUBLISHED, *make_set_options("grid={}", "model.depth=16")]
        measure_once([*HARNESS, "run", *cell, "--out", "saved"])
        measure_once([*HARNESS, "run", *cell, "--set=model.depth=64", "--out", "deep"])
        novels_path = self.data_directory / "novels_5m.txt"
        Path("part.txt").write_bytes(novels_path.read_bytes()[:4_000_000])
        jobs: dict[str, Command] = {
            "run, the 16-cell published grid": ["run", PUBLISHED],
            "ablate --try": ["ablate", *cell, "--try", "branching"],
            "ablate": ["ablate", *cell],
            "ablate --try, mlp": ["ablate", *cell, "--try", "branching", "--set=model.gate=mlp"],
            "select": ["select", *cell],
            "table": ["table", "saved"],
            "report": ["report", "saved"],
            "compare": ["compare", "saved", "saved"],
            "score 5 M tokens": ["score", "saved", novels_path],
            "score --by token, 4 M tokens": ["score", "saved", "part.txt", "--by=token", "--json"],
            "generate 100,000 tokens": ["generate", "saved", "--length=100000"],
            "the same at depth 64": ["generate", "deep", "--length=100000"],
            "generate 500 tokens at depth 64": ["generate", "deep"],
            "fit and export agts, depth 16": ["export", "agts", *deep_cell, "--out=runs"],
        }
        yield [self._measure_cli(name, *arguments) for name, arguments in jobs.items()]

    def measure_corpora(self) -> Iterator[list[Row]]:
        yield corpora.compare_readers(self.gcide, self.repeats)

    def measure_verdicts(self) -> Iterator[list[Row]]:
        texts = {"GCIDE": self.gcide.decode("latin-1")}
        for name, encoding in VERDICT_CORPORA.items():
            texts[name] = (self.data_directory / name).read_text(encoding)
        yield [verdicts.count_verdicts(texts, gate) for gate in ("linear", "mlp", "tree")]

    def measure_records(self) -> Iterator[list[Row]]:
        yield records.measure_records()

    def measure_features(self) -> Iterator[list[Row]]:
        for unit in self.units:
            yield from features.measure_unit(self.gcide, unit, self.sizes, self.repeats)


def format_markdown(rows: list[Row]) -> str:
    header = list(rows[0])
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    for row in rows:
        cells = [f"{item:.3g}" if isinstance(item, float) else str(item) for item in row.values()]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--gcide",
    default="/usr/share/dictd/gcide.dict.dz",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
)
@click.option("--repeats", default=5, help="The maximum number of runs of each job.")
@click.option(
    "--size",
    "sizes",
    multiple=True,
    default=[1, 5, 40],
    help="For `pipeline` and `features`, in MB.",
)
@click.option(
    "--unit", "units", multiple=True, default=["char", "byte", "word"], help="For `features`."
)
def main(parts: list[str], gcide: Path, repeats: int, sizes: list[int], units: list[str]) -> None:
    """Print Markdown tables for PARTS, or for all. Needs HARNESS_DATA, KenLM and GNU time."""
    if missing_tools := [tool for tool in ("lmplz", "query", "time") if not shutil.which(tool)]:
        raise click.UsageError(f"not on PATH: {', '.join(missing_tools)}. See docs/benchmarks.md")
    if "HARNESS_DATA" not in os.environ:
        raise click.UsageError("set HARNESS_DATA to the directory of reference data")
    os.environ["HARNESS_DATA"] = os.path.abspath(os.environ["HARNESS_DATA"])
    suite = BenchmarkSuite(Path(os.environ["HARNESS_DATA"]), gcide, repeats, sizes, units)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for part in parts or PARTS:
            click.echo(f"## {part}\n")
            for table in getattr(suite, f"measure_{part}")():
                click.echo(format_markdown(table) + "\n")


if __name__ == "__main__":
    main()
