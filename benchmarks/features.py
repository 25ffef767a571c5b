"""Each language-model job at each size, through the command line and through Python."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import log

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

KNESER_NEY = ["model.gate=none", "model.baselines=kneser_ney"]
PRODUCT = ["model.gate=product", "fit.max_positions=100000", "product.epochs=1"]
NEURAL = ["model.gate=none", "model.baselines=neural", "neural.steps=500"]
LOAD = "LanguageModel.load('saved')"
MAX_PRIOR_MEGABYTES = 5
MEASURES = ("CLI s", "Python s", "peak MB")


class Job(NamedTuple):
    arguments: list[str]
    module_name: str
    call: str
    kenlm_command: Command | None = None


def _make_run_job(overrides: Sequence[str] = (), kenlm_command: Command | None = None) -> Job:
    arguments = ["run", "run.toml", *make_set_options(*overrides)]
    return Job(arguments, "harness", f"api.run('run.toml', {overrides}, 'runs')", kenlm_command)


def _make_api_job(name: str, arguments: list[str], call: str) -> Job:
    return Job([name, *arguments], f"harness.plugins.{name}", f"api.{call}")


def _make_export_job(name: str) -> Job:
    call = f"api.export_{name}({LOAD}, 'runs/out')"
    return Job(["export", name, "saved", "--out=runs/out"], f"harness.plugins.{name}", call)


def _list_jobs(unit: str, megabytes: int) -> dict[str, Job]:
    """Return the jobs that accept this input."""
    kenlm_command = prepare_kenlm("run.toml")
    jobs = {
        "run": _make_run_job(kenlm_command=kenlm_command),
        "run, discount": _make_run_job(
            ["model.gate=discount", "model.baselines=[]"], kenlm_command
        ),
        "run, Kneser-Ney": _make_run_job(KNESER_NEY, kenlm_command),
        "Kneser-Ney to ARPA": Job(
            ["export", "arpa", "run.toml", *make_set_options(*KNESER_NEY), "--out=runs/out"],
            "harness.plugins.arpa",
            f"api.export_arpa(LanguageModel.fit('run.toml', {KNESER_NEY}), 'runs/out')",
            prepare_kenlm("run.toml", query=False),
        ),
        "run, mlp": _make_run_job(["model.gate=mlp", "model.views=word"]),
        "ablate --try": _make_api_job(
            "ablate",
            ["run.toml", "--try=branching"],
            "ablate('run.toml', only=['branching'], out='runs')",
        ),
        "report": _make_api_job("report", ["saved"], "write_report('saved')"),
        "score": _make_api_job(
            "score", ["saved", "text.txt"], f"score_files({LOAD}, ['text.txt'])"
        ),
        "generate": _make_api_job("generate", ["saved"], f"generate({LOAD})"),
        "explain": _make_api_job(
            "explain", ["saved", "of the"], f"explain_prediction({LOAD}, 'of the')"
        ),
        "export arpa": _make_export_job("arpa"),
        "export automaton": Job(
            ["export", "automaton", "saved", "--out=runs/out"],
            "harness",
            f"{LOAD}.save('runs/out', automata=['gate'])",
        ),
    }
    if unit != "word":
        jobs["run, product"] = _make_run_job(PRODUCT)
        jobs["run, neural"] = _make_run_job(NEURAL)
        jobs["export agts"] = _make_export_job("agts")
    if unit != "word" and megabytes <= MAX_PRIOR_MEGABYTES:
        jobs["export prior"] = _make_export_job("prior")
    return jobs


def _prepare_inputs(text: bytes, unit: str, megabytes: int) -> None:
    write_config(text[: megabytes * 1_000_000], unit, depth=4 if unit == "word" else 8)
    scored_text = text[-megabytes * 100_000 :]
    if unit != "byte":
        scored_text = scored_text.decode("latin-1").encode()
    Path("text.txt").write_bytes(scored_text)
    measure_once([*HARNESS, "run", "run.toml", "--out=saved"])


def measure_unit(text: bytes, unit: str, sizes: Sequence[int], repeats: int) -> Iterator[list[Row]]:
    """Yield a table of the jobs on the first `sizes` MB of `text`, and one against KenLM."""
    headings = [f"{measure}, {size} MB" for measure in MEASURES for size in sizes]
    job_rows: dict[str, Row] = {}
    kenlm_rows = []
    for megabytes in sizes:
        _prepare_inputs(text, unit, megabytes)
        for name, job in _list_jobs(unit, megabytes).items():
            log.warning("%d MB by %s: %s", megabytes, unit, name)
            commands = [[*HARNESS, *job.arguments], make_python_command(job.module_name, job.call)]
            if job.kenlm_command:
                commands.append(job.kenlm_command)
            cli_cost, python_cost, *kenlm_costs = measure_commands(*commands, repeats=repeats)
            row = job_rows.setdefault(name, {f"by {unit}": name} | dict.fromkeys(headings, "n/a"))
            values = (cli_cost.seconds, python_cost.seconds, cli_cost.megabytes)
            for measure, value in zip(MEASURES, values, strict=True):
                row[f"{measure}, {megabytes} MB"] = value
            for kenlm_cost in kenlm_costs:
                labels: Row = {f"by {unit}": name, "input MB": megabytes}
                kenlm_rows.append(labels | compare_costs(cli_cost, kenlm_cost))
    yield list(job_rows.values())
    yield kenlm_rows
