from pathlib import Path

import numpy as np
import pytest
from helpers import run_cell, write_file
from reference import ArpaModel

from harness.plugins.validate import read_sidecar


@pytest.fixture
def result(working_directory):
    return run_cell(out="run")


def test_arpa_goes_to_a_file_or_to_standard_output(run_cli, result):
    run_cli("export", "arpa", "run", "--out=model.arpa")
    output = run_cli("export", "arpa", "small.toml", "--out=-").stdout
    assert output == Path("model.arpa").read_text("utf-8")
    assert ArpaModel(output).order == 4
    run_cli("export", "arpa", "run", "--out=model.arpa", "--model=witten_bell")
    assert Path("model.arpa").read_text("utf-8") != output


def test_agts_prints_its_size_and_validates(run_cli, result):
    output = run_cli("export", "agts", "run", "--out=out", "--top-k=1", "--scale=50").stdout
    row_count = len(read_sidecar("out/targets.agts").offsets) - 1
    assert output == f"{row_count:,} substrings, {row_count:,} entries\n"
    validation = run_cli("validate", "out/targets.agts", "--catalog=out/substrings.bin").stdout
    assert validation == f"valid: {output.strip()}, scale 50\n"


def test_prior_prints_the_heldout_perplexity_of_the_run(run_cli, result):
    output = run_cli("export", "prior", "run", "--out=out").stdout
    assert f"heldout.npy: perplexity {result['heldout']['gate']['ppl']:.4f}\n" in output
    assert np.load("out/heldout.npy").shape == (300, 26)


@pytest.mark.parametrize(
    ("exporter", "out", "path"),
    [("arpa", "notes", "notes"), ("agts", "d", "d/vocabulary.json"), ("prior", "d", "d/train.npy")],
)
def test_foreign_file_needs_force(run_cli, result, exporter, out, path):
    write_file(path, "mine")
    assert "--force" in run_cli("export", exporter, "run", "--out", out, status=2).stderr
    assert Path(path).read_bytes() == b"mine"
    run_cli("export", exporter, "run", "--out", out, "--force")
    assert Path(path).read_bytes() != b"mine"


def test_inputs_are_never_replaced(run_cli, result):
    model_path = Path("run/cells", result["key"], "model.bin")
    for source, out in ((model_path, model_path), ("run", "corpus.txt"), ("small.toml",) * 2):
        content = Path(out).read_bytes()
        process = run_cli("export", "arpa", source, "--out", out, "--force", status=2)
        assert "is an input" in process.stderr
        assert Path(out).read_bytes() == content
