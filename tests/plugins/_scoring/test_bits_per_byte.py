import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import TREE, TWO_FILES, fit_model, make_prose, run_cell, write_file

import harness
from harness.plugins._scoring.spelling import SpellingModel
from harness.plugins.compare import compare_runs
from harness.plugins.model import LanguageModel
from harness.plugins.runs import list_runs
from harness.plugins.score import score_files
from harness.plugins.table import tabulate_runs

LETTERS = "abcdefghijklmnop"
HELDOUT = "The  cat 文字 sat\n\n  qqj <unk> café\n"


def write_zipf_words():
    generator = random.Random(0)
    words = ["".join(generator.choices(LETTERS, k=6)) for _ in range(3_000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    for name, line_count in (("corpus.txt", 600), ("heldout.txt", 200)):
        lines = [" ".join(generator.choices(words, weights, k=10)) for _ in range(line_count)]
        write_file(name, "\n".join(lines) + "\n")


def test_spelling_model_is_a_distribution_over_words():
    model = SpellingModel(["ab", "ba", "a", "bb", "aab"] * 3)
    words = ["".join(item) for n in range(13) for item in itertools.product("ab", repeat=n)]
    losses = model.compute_losses(words)
    assert 0.7 < np.exp(-losses).sum() < 1
    assert model.compute_losses(words[5:6]) == pytest.approx(losses[5])


@pytest.mark.parametrize(
    ("unit", "counted_text"),
    [("char", HELDOUT), ("byte", HELDOUT), ("word", "The cat 文字 sat\nqqj <unk> café\n")],
)
def test_run_and_score_count_the_bytes_that_the_unit_reads(unit, counted_text):
    Path("heldout.txt").write_text(HELDOUT, "utf-8")
    score = run_cell(TWO_FILES, f"corpus.unit={unit}", out="run")["heldout"]["gate"]
    [row] = score_files(LanguageModel.load("run"), ["heldout.txt"])
    assert score["byte_count"] == row["byte_count"] == len(counted_text.encode())
    assert score["bits_per_byte"] == pytest.approx(row["bits_per_byte"])
    if unit != "word":
        known_text = make_prose(6_000) if unit == "char" else make_prose(6_000).encode()
        scored_text = HELDOUT if unit == "char" else HELDOUT.encode()
        unknown = [item for item in scored_text if item not in known_text]
        unknown_bytes = len("".join(unknown).encode()) if unit == "char" else len(unknown)
        expected_bits = score["bits"] * score["positions"] + 8 * unknown_bytes
        assert score["bits_per_byte"] * score["byte_count"] == pytest.approx(expected_bits)


def test_literal_unk_has_no_spelling():
    write_file("text.txt", "The <unk> sat\n")
    [row] = score_files(fit_model("corpus.unit=word"), ["text.txt"])
    assert row["bits_per_byte"] == pytest.approx(-row["log_prob"] / math.log(2) / 14)


def test_token_ids_have_no_figure():
    np.save("ids.npy", np.random.default_rng(0).integers(9, size=500))
    result = run_cell("corpus={path='ids.npy',unit='ids'}", out="run")
    [row] = score_files(LanguageModel.load("run"), ["ids.npy"])
    for score in (result["valid"]["gate"], result["heldout"]["gate"], row):
        assert (score["bits_per_byte"], score["byte_count"]) == (None, None)


def test_junk_has_more_bits_per_byte_than_text_though_its_perplexity_is_lower():
    write_zipf_words()
    fit_model(TWO_FILES, "corpus.unit=word", "corpus.min_count=10").save("model.bin")
    language_model = LanguageModel.load("model.bin")
    texts = [Path("heldout.txt").read_text().split("\n")[0], "xq zzv qqj " * 3 + "xq"]
    write_file("texts.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    write_file("texts.txt", "\n".join(texts))
    score_files(language_model, ["texts.jsonl"], out="scored.jsonl")
    records = list(map(json.loads, Path("scored.jsonl").read_text().splitlines()))
    assert records[1]["ppl"] < records[0]["ppl"]
    assert records[1]["bits_per_byte"] > 2 * records[0]["bits_per_byte"]
    assert records[1]["unknown"] == 10
    for name, by in (("texts.jsonl", "record"), ("texts.txt", "line")):
        for row, record in zip(score_files(language_model, [name], by), records, strict=True):
            assert row["bits_per_byte"] == pytest.approx(record["bits_per_byte"])


def test_saved_model_spells_with_the_words_that_min_count_omits():
    write_zipf_words()
    result = run_cell(TWO_FILES, "corpus.unit=word", "corpus.min_count=3", out="run")
    [row] = score_files(LanguageModel.load("run"), ["heldout.txt"])
    assert row["bits_per_byte"] == pytest.approx(result["heldout"]["gate"]["bits_per_byte"])


@pytest.mark.parametrize("gate", [[], ["model.gate=discount"], [*TREE, "model.adaptive=true"]])
@pytest.mark.parametrize("min_count", [1, 2])
def test_no_model_is_below_the_entropy_of_random_words(gate, min_count):
    generator = random.Random(0)
    lines = [
        " ".join("".join(generator.choices(LETTERS, k=5)) for _ in range(10)) for _ in range(300)
    ]
    write_file("corpus.txt", "\n".join(lines))
    result = run_cell(*gate, "corpus.unit=word", f"corpus.min_count={min_count}")
    entropy = 5 * math.log2(len(LETTERS)) / 6
    for part in ("valid", "heldout"):
        assert min(score["bits_per_byte"] for score in result[part].values()) > entropy


def test_cells_with_other_tokens_are_ranked_and_paired_by_bits_per_byte(run_cli):
    write_zipf_words()
    overrides = [TWO_FILES, "corpus.unit=word", "grid={'corpus.min_count'=[2,1000]}"]
    first, second = harness.run("small.toml", overrides, out="run")
    assert second["valid"]["gate"]["ppl"] < first["valid"]["gate"]["ppl"]
    rates = [result["heldout"]["gate"]["bits_per_byte"] for result in (first, second)]
    for change in (second["versus"], compare_runs("run")[1]):
        assert change["measure"] == "bits_per_byte"
        assert change["delta"] == pytest.approx(rates[1] - rates[0])
        assert 0 < change["low"] < change["delta"] < change["high"]
    assert [record["heldout_bits_per_byte"] for record in tabulate_runs("run")] == rates
    assert f"{first['heldout']['gate']['ppl']:.4f}" in list_runs("run")[0]["result"]
    pytest.importorskip("matplotlib", reason='pip install ".[report]"')
    run_cli("report", "run")
    page = Path("run/report.html").read_text("utf-8")
    assert "Held-out bits per byte" in page
    assert "Cell 1, the best on validation" in page


def test_difference_on_known_tokens_is_paired_too():
    write_zipf_words()
    overrides = [TWO_FILES, "corpus.unit=word", "grid={'model.depth'=[1,2]}"]
    first, second = harness.run("small.toml", overrides, out="run")
    scores = second["heldout"]
    known = second["versus_baselines"]["kneser_ney"]["known"]
    assert known["positions"] == scores["gate"]["positions"] - scores["gate"]["unknown"]
    assert known["delta"] == pytest.approx(
        scores["gate"]["ppl_known"] - scores["kneser_ney"]["ppl_known"]
    )
    expected = scores["gate"]["ppl_known"] - first["heldout"]["gate"]["ppl_known"]
    for change in (second["versus"], compare_runs("run")[1]):
        assert change["known"]["delta"] == pytest.approx(expected, abs=1e-3)
