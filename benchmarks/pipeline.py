"""The calls that a pipeline makes, by words, beside KenLM's Python module on the same model."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from .timing import ENVIRONMENT, HARNESS, Row, measure_functions, measure_once, write_config

SENTENCE_COUNT = 20_000
CALL_REPEATS = 25  # a pass over the sentences takes only milliseconds
DEPTH = 4
LOAD_ARGUMENTS = {
    "building the automaton": "'saved'",
    "from `export automaton`": "'automaton.bin'",
    "with `trie`": "'saved', backend='trie'",
}
PRUNED_CORPORA = {
    "Penn Treebank": ("ptb/ptb.train.txt", "ptb/ptb.test.txt"),
    "novels": ("novels_5m.txt", None),
}
HELDOUT_SHARE = 0.05
TIMED_PROGRAM = (
    "import time; {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
)


def _load_model(path: str) -> Any:
    return import_module("harness.plugins.model").LanguageModel.load(path)


def _list_call_pairs(sentences: list[str]) -> dict[str, tuple[Callable[[], Any], ...]]:
    """Return this project's loop and KenLM's, by job."""
    kenlm = import_module("kenlm")
    model = _load_model("saved")
    kenlm_model = kenlm.Model("model.arpa")
    word_lists = [sentence.split() for sentence in sentences]

    def advance_states() -> None:
        start_state = model.get_start_state()
        for words in word_lists:
            state = start_state
            for word in words:
                _, state = model.advance_state(state, word)

    def advance_kenlm_states() -> None:
        state = kenlm.State()
        next_state = kenlm.State()
        for words in word_lists:
            kenlm_model.BeginSentenceWrite(state)
            for word in words:
                kenlm_model.BaseScore(state, word, next_state)
                state, next_state = next_state, state

    def score_with_kenlm() -> list[float]:
        return [kenlm_model.score(sentence) for sentence in sentences]

    return {
        "`score_texts`, microseconds per sentence": (
            lambda: model.score_texts(sentences),
            score_with_kenlm,
        ),
        "`score_text`, microseconds per sentence": (
            lambda: [model.score_text(sentence) for sentence in sentences],
            score_with_kenlm,
        ),
        "`advance_state`, microseconds per word": (advance_states, advance_kenlm_states),
    }


def _make_row(job: str, megabytes: int, value: float, kenlm_value: float) -> Row:
    speedup = f"{kenlm_value / value:.2f}x"
    return {"job": job, "MB": megabytes, "harness": value, "KenLM": kenlm_value, "speed": speedup}


def _measure_first_score(imports: str, call: str) -> tuple[float, float]:
    """Return the seconds of a whole process, and of `call` within it."""
    command = [sys.executable, "-c", TIMED_PROGRAM.format(imports, call)]
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, check=True, env=os.environ | ENVIRONMENT)
    return time.perf_counter() - start_time, float(process.stdout)


def _compare_first_scores(megabytes: int, repeats: int) -> Iterator[Row]:
    imports = "from harness.plugins.model import LanguageModel"
    programs = [
        (imports, f"LanguageModel.load({arguments}).score_text('a')")
        for arguments in LOAD_ARGUMENTS.values()
    ]
    programs.append(("import kenlm", "kenlm.Model('model.arpa').score('a')"))
    _, *rounds = (  # the first round may compile
        [_measure_first_score(*program) for program in programs] for _ in range(repeats + 1)
    )
    for index, scope in enumerate(["whole process", "after imports"]):
        *seconds, kenlm_seconds = (
            median(times[index] for times in runs) for runs in zip(*rounds, strict=True)
        )
        for name, value in zip(LOAD_ARGUMENTS, seconds, strict=True):
            job = f"load and first score {name}, {scope}, seconds"
            yield _make_row(job, megabytes, value, kenlm_seconds)


def compare_calls(text: bytes, sizes: Sequence[int], repeats: int) -> list[Row]:
    """Fit the discount gate on the first `sizes` MB of `text`, and score its last lines."""
    lines = [line for line in text.decode("latin-1").split("\n") if line.strip()]
    sentences = lines[-SENTENCE_COUNT:]
    word_count = sum(len(sentence.split()) for sentence in sentences)
    rows = []
    for megabytes in sizes:
        training_text = text[: min(megabytes * 1_000_000, text.rindex(sentences[0].encode()))]
        config = write_config(training_text, "word", DEPTH)
        measure_once([*HARNESS, "run", config, "--set=model.gate=discount", "--out=saved"])
        measure_once([*HARNESS, "export", "arpa", "saved", "--out=model.arpa"])
        measure_once([*HARNESS, "export", "automaton", "saved", "--out=automaton.bin"])
        for job, functions in _list_call_pairs(sentences).items():
            count = word_count if job.endswith("word") else len(sentences)
            times = measure_functions(*functions, repeats=CALL_REPEATS)
            rows.append(_make_row(job, megabytes, *(1e6 * item / count for item in times)))
        rows += _compare_first_scores(megabytes, repeats)
    return sorted(rows, key=lambda row: str(row["job"]))


def _run_shell(script: str) -> str:
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout


def _query_perplexities(arpa_path: str) -> list[float]:
    """Return KenLM's perplexity with unknown words, and without."""
    lines = _run_shell(f"query -v summary {arpa_path} <heldout.txt").splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("Perplexity")]


def _write_split(data_directory: Path, train_name: str, heldout_name: str | None) -> None:
    """Write `train.txt` and `heldout.txt`, in which `<unk>`, which lmplz refuses, is a word."""

    def read_lines(name: str) -> list[str]:
        text = (data_directory / name).read_text("utf-8").replace("<unk>", "UNK")
        return [line + "\n" for line in text.split("\n") if line.strip()]

    lines = read_lines(train_name)
    train_count = len(lines) if heldout_name else int((1 - HELDOUT_SHARE) * len(lines))
    Path("train.txt").write_text("".join(lines[:train_count]), "utf-8")
    heldout_lines = read_lines(heldout_name) if heldout_name else lines[train_count:]
    Path("heldout.txt").write_text("".join(heldout_lines), "utf-8")


def compare_pruning(data_directory: Path) -> Iterator[Row]:
    """Prune the discount gate to the size of `lmplz --prune 0 1 1`, and score both with `query`."""
    corpus = 'train = "train.txt"\nheldout = "heldout.txt"\nunit = "word"'
    Path("prune.toml").write_text(
        f'[corpus]\n{corpus}\n[model]\ndepth = {DEPTH}\ngate = "discount"'
    )
    for name, file_names in PRUNED_CORPORA.items():
        _write_split(data_directory, *file_names)
        _run_shell(f"lmplz -o {DEPTH + 1} -S 1G -T . --prune 0 1 1 <train.txt >kenlm.arpa")
        count_lines = _run_shell("grep '^ngram ' kenlm.arpa").splitlines()
        ngram_count = sum(int(line.partition("=")[2]) for line in count_lines)
        options = [f"--max-ngrams={ngram_count}", "--out=pruned.arpa"]
        measure_once([*HARNESS, "export", "arpa", "prune.toml", *options])
        pairs = zip(*map(_query_perplexities, ("pruned.arpa", "kenlm.arpa")), strict=True)
        for words, (ppl, kenlm_ppl) in zip(("all", "known"), pairs, strict=True):
            yield {
                "corpus": name,
                "n-grams": f"{ngram_count:,}",
                "words": words,
                "pruned gate": f"{ppl:.1f}",
                "KenLM": f"{kenlm_ppl:.1f}",
                "lower by": f"{1 - ppl / kenlm_ppl:.1%}",
            }
