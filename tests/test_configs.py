"""The shipped configs, on a slice of their data. These tests need HARNESS_DATA."""

import re
from pathlib import Path

import pytest
from helpers import ROOT

import harness
from harness.plugins.programs import fit_programs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("data_directory")]

SLICE_LENGTH = 100_000  # characters of train; other parts have a fifth of that
CONFIG_NAMES = sorted(path.stem for path in ROOT.glob("configs/*.toml"))
SHORT_TRAINING = {"neural": ["neural.steps=300", "neural.rate=0.005"]}


def write_slices(config, data_directory):
    """Make `config` read the start of each of its files."""
    corpus = config["corpus"]
    for key in corpus.keys() & {"path", "train", "valid", "heldout"}:
        source = data_directory / Path(corpus[key]).relative_to(ROOT / "configs")
        length = SLICE_LENGTH if key in ("path", "train") else SLICE_LENGTH // 5
        Path(source.name).write_text(source.read_text("utf-8")[:length], "utf-8")
        corpus[key] = source.name
    for key in [key for key in corpus if key.endswith(("url", "sha256"))]:
        del corpus[key]
    if "ranges" in config.get("split", {}):
        config["split"] = {"ratio": 0.05}


@pytest.mark.parametrize("name", [name for name in CONFIG_NAMES if name != "trust_programs"])
def test_config_beats_the_unigram_on_a_slice(name, data_directory):
    if name == "neural":
        pytest.importorskip("torch", reason='pip install ".[neural]"')
    config = harness.read_config(ROOT / "configs" / f"{name}.toml", SHORT_TRAINING.get(name, []))
    write_slices(config, data_directory)
    config["model"]["baselines"].append("unigram")
    for result in harness.run(config):
        perplexities = {role: score["ppl"] for role, score in result["heldout"].items()}
        assert max(perplexities, key=perplexities.get) == "unigram"
        if result["config"]["model"]["gate"] in ("mlp", "product", "tree"):
            assert perplexities["gate"] < 0.98 * perplexities["kneser_ney"]


def test_trust_programs_predict_the_gate():
    assert fit_programs(ROOT / "configs" / "trust_programs.toml")["mean_test_f1"] > 0.5


def test_first_figure_of_the_readme_is_that_of_penn_treebank():
    figure = re.search(r"Penn Treebank.*?\*\*([\d.]+)\*\*", (ROOT / "README.md").read_text("utf-8"))
    [result] = harness.run(ROOT / "configs" / "ptb.toml")
    assert result["heldout"]["gate"]["ppl"] == pytest.approx(float(figure[1]), rel=0.01)
