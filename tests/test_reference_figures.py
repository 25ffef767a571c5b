"""Published and independently measured figures. These tests need HARNESS_DATA."""

import pytest
from helpers import ROOT, compute_perplexity

import harness
from harness.plugins.ablate import ablate
from harness.plugins.agts import export_agts
from harness.plugins.arpa import export_arpa
from harness.plugins.model import LanguageModel
from harness.plugins.prior import export_prior
from harness.plugins.programs import fit_programs
from harness.plugins.validate import read_catalog, read_sidecar

PUBLISHED = ROOT / "configs" / "published.toml"
KNESER_NEY = ROOT / "configs" / "kneser_ney.toml"

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("data_directory")]


def test_published_table_is_reproduced(read_expected):
    results = {}
    for result in harness.run(PUBLISHED):
        model_config = result["config"]["model"]
        results[model_config["depth"], *model_config["features"]] = result
    rows = read_expected("published_gate.jsonl")
    assert len(rows) == 11
    for row in rows:
        result = results[row["depth"], *row["features"]]
        perplexities = {name: score["ppl"] for name, score in result["heldout"].items()}
        expected_profile = row["mean_weight_by_depth_first_10000_positions"]
        assert perplexities == pytest.approx(row["heldout"], abs=0.0005)
        assert result["heldout"]["gate"]["positions"] == row["positions"]
        assert result["valid"]["gate"]["ppl"] == pytest.approx(row["valid_gate"], abs=0.0005)
        assert result["theta"] == pytest.approx(row["theta"], abs=0.002)
        assert result["profile"] == pytest.approx(expected_profile, abs=0.001)


def test_default_fit_has_its_documented_perplexity_and_a_prior_without_leaks():
    [result] = harness.run(PUBLISHED, ["grid={}", "fit={}"], "out")
    assert result["heldout"]["gate"]["ppl"] == pytest.approx(3.752, abs=0.0005)
    perplexities = export_prior(LanguageModel.load("out"), "prior")
    assert perplexities["train"] == pytest.approx(result["valid"]["gate"]["ppl"], rel=0.02)
    assert perplexities["heldout"] == pytest.approx(result["heldout"]["gate"]["ppl"])


def test_kneser_ney_matches_kenlm_by_characters():
    perplexities = [result["heldout"]["kneser_ney"]["ppl"] for result in harness.run(KNESER_NEY)]
    assert perplexities == pytest.approx([4.0929, 3.8736, 3.8971, 3.8958], abs=0.002)


@pytest.mark.parametrize(("depth", "expected"), [(2, [413.716, 267.599]), (4, [412.938, 267.155])])
def test_kneser_ney_matches_kenlm_by_words(depth, expected):
    [result] = harness.run(KNESER_NEY, ["corpus.unit=word", f"model.depth={depth}"])
    score = result["heldout"]["kneser_ney"]
    assert [score["ppl"], score["ppl_known"]] == pytest.approx(expected, rel=1e-4)
    assert (score["positions"], score["unknown"]) == (11813, 738)


def test_penn_treebank_kneser_ney_matches_the_literature_and_kenlm(data_directory):
    kenlm = pytest.importorskip("kenlm", reason="docs/benchmarks.md explains how to build KenLM")
    [result] = harness.run(ROOT / "configs" / "ptb_kneser_ney.toml", out="out")
    score = result["heldout"]["kneser_ney"]
    assert score["ppl"] == pytest.approx(141.19, abs=0.005)
    assert result["valid"]["kneser_ney"]["ppl"] == pytest.approx(148.0, abs=0.05)
    export_arpa(LanguageModel.load("out"), "model.arpa")
    lines = (data_directory / "ptb" / "ptb.test.txt").read_text().splitlines()
    log10_total = sum(map(kenlm.Model("model.arpa").score, lines))
    assert 10 ** (-log10_total / 82_430) == pytest.approx(141.19, abs=0.005)


def test_discount_gate_is_below_kneser_ney_on_penn_treebank():
    [result] = harness.run(ROOT / "configs" / "ptb_kneser_ney.toml", ["model.gate=discount"])
    assert result["heldout"]["gate"]["ppl"] <= 140.3


def test_wikitext2_has_the_standard_token_count():
    [result] = harness.run(ROOT / "configs" / "wikitext2_kneser_ney.toml")
    assert result["heldout"]["kneser_ney"]["positions"] == 245_569
    assert result["heldout"]["kneser_ney"]["ppl"] == pytest.approx(220.1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "expected"), [("fast", 3.545), ("best", 3.341), ("adaptive", 3.239)]
)
def test_network_gates_have_their_documented_perplexities(name, expected):
    [result] = harness.run(ROOT / "configs" / f"{name}.toml")
    assert result["heldout"]["gate"]["ppl"] == pytest.approx(expected, abs=0.01)  # varies by CPU


def test_suffix_stats_helps():
    [row] = ablate(PUBLISHED, ["model.features=['r','g','h','l']"], ["suffix_stats"])["rows"]
    assert (row["change"], row["verdict"]) == ("added", "helps")


def test_published_sidecar_sizes_are_reproduced():
    export_agts(LanguageModel.fit(PUBLISHED, ["grid={}", "model.depth=16"]), "out")
    scale, offsets, entries = read_sidecar("out/targets.agts")
    assert (scale, len(offsets) - 1, len(entries)) == (1_000_000, 1_738_923, 27_822_768)
    catalog = read_catalog("out/substrings.bin")
    first_tokens = catalog.tokens[catalog.starts]  # these ascend over the prefix nodes
    prefix_node_count = 1 + (first_tokens[1:] < first_tokens[:-1]).argmax()
    assert prefix_node_count == 1_528_495


def test_latin1_book_needs_its_encoding_named(data_directory):
    corpus = f"corpus.path={data_directory / 'faust_latin1.txt'}"
    with pytest.raises(harness.HarnessError, match=r"faust_latin1\.txt.*`encoding` key"):
        compute_perplexity(corpus)
    assert compute_perplexity(corpus, "corpus.encoding=latin-1") < 20


def test_gpt2_programs_have_their_reference_scores(data_directory, read_expected):
    activations = {
        "path": data_directory / "gpt2_layer6_activations.npz",
        "vocabulary": data_directory / "gpt2_vocab.json",
    }

    def fit_with(method):
        return fit_programs({"activations": activations, "programs": {"method": method}})

    greedy = fit_with("greedy")
    assert greedy["mean_test_f1"] == pytest.approx(0.61235, abs=5e-6)
    assert (len(greedy["programs"]), greedy["dead"]) == (1873, 175)
    greedy_programs = {program["feature"]: program for program in greedy["programs"]}
    for row in read_expected("greedy_fire_sets.jsonl"):
        program = greedy_programs[row["feature"]]
        assert program["tokens"] == row["tokens"]
        assert program["test_f1"] == pytest.approx(row["test_f1"], abs=1e-6)
    for program in fit_with("exact")["programs"]:
        assert program["train_f1"] >= greedy_programs[program["feature"]]["train_f1"]
    context = fit_with("context")
    assert context["mean_test_f1"] == pytest.approx(0.733, abs=0.0005)
    assert context["median_lines"] == 11
