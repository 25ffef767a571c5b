import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import HarnessError
from harness.plugins.extract import extract_activations

pytestmark = pytest.mark.slow

pytest.importorskip("sae_lens", reason='pip install ".[extract]"')

MODEL = "openai-community/gpt2"
ROW_LENGTH = 127


def read_firings(path, row_count, first_row=0):
    with np.load(path) as shard:
        counts = np.diff(shard["indptr"][: row_count * ROW_LENGTH + 1])
        positions = np.repeat(np.arange(len(counts)), counts) + first_row * ROW_LENGTH
        return set(zip(positions.tolist(), shard["feature"].tolist(), strict=False))


def test_extract_gives_the_recorded_firings_and_resumes(data_directory, run_cli):
    arguments = [
        *("extract", data_directory / "tinyshakespeare.txt", "--sae", data_directory / "sae"),
        *(f"--model={MODEL}", "--out=shards", "--rows=16", "--shard-rows=8"),
    ]
    run_cli(*arguments)
    first_shard, second_shard = sorted(Path("shards").glob("*.npz"))
    modification_time = first_shard.stat().st_mtime_ns
    second_shard.unlink()
    run_cli(*arguments)
    assert first_shard.stat().st_mtime_ns == modification_time

    actual = read_firings(first_shard, 8) | read_firings(second_shard, 8, first_row=8)
    expected = read_firings(data_directory / "gpt2_layer6_activations.npz", 16)
    assert len(actual & expected) >= 0.999 * max(len(actual), len(expected))
    assert "context" in run_cli("programs", "shards/programs.toml").stdout


def test_extract_does_not_resume_after_the_sae_config_changes(data_directory):
    shutil.copytree(data_directory / "sae", "sae", copy_function=shutil.copyfile)

    def extract(**options):
        extract_activations(["corpus.txt"], "sae", "out", MODEL, shard_rows=1, **options)

    extract(rows=2)
    Path("out/shard-00000.npz").unlink()
    config = json.loads(Path("sae/cfg.json").read_bytes())
    Path("sae/cfg.json").write_text(json.dumps(config | {"k": 2}))
    with pytest.raises(HarnessError, match=r"sae_config.*--force"):
        extract(rows=2)
    extract(rows=1, force=True)
    [shard] = Path("out").glob("*.npz")
    assert len(read_firings(shard, 1)) == 2 * ROW_LENGTH


def test_lone_surrogate_is_reported_by_line():
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "\\ud83d"}\n')
    with pytest.raises(HarnessError, match=r"a\.jsonl:2 has the lone surrogate"):
        extract_activations(["a.jsonl"], "sae", "out", MODEL)
