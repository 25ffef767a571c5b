import bz2
import gzip
import lzma
import math
from compression import zstd
from pathlib import Path

import pytest
from helpers import MLP, fit_model, make_prose, write_file
from reference import ArpaModel

from harness import HarnessError
from harness.plugins.arpa import export_arpa, list_arpa_words

TEXT = "Zebra " + make_prose(500, 1) + "\n"

for_each_chain = pytest.mark.parametrize(
    "gate", ["linear", "discount", "kneser_ney", "witten_bell"]
)
for_each_unit = pytest.mark.parametrize("unit", ["word", "char", "byte"])


def export_and_tokenize(gate, unit):
    """Return TEXT as ARPA sentences, and the model's base-10 log-probability of each word."""
    language_model = fit_model(f"model.gate={gate}", f"corpus.unit={unit}")
    export_arpa(language_model, "model.arpa")
    text = language_model.encode(TEXT)
    if unit == "word":
        sentences = [[*line.split(), "</s>"] for line in TEXT.split("\n") if line.strip()]
    else:
        sentences = [[list_arpa_words(text.vocabulary)[token] for token in text.tokens[1:-1]]]
    return sentences, language_model.log_probs(text) / math.log(10)


@for_each_chain
@for_each_unit
def test_reference_reader_gives_the_model_probabilities(gate, unit):
    sentences, expected = export_and_tokenize(gate, unit)
    arpa_model = ArpaModel(Path("model.arpa").read_text("utf-8"))
    scores = [score for words in sentences for score in arpa_model.score_sentence(words)]
    assert scores == pytest.approx(expected, abs=1e-6)


@for_each_chain
@for_each_unit
def test_kenlm_gives_the_model_probabilities(gate, unit):
    kenlm = pytest.importorskip("kenlm", reason="docs/benchmarks.md explains how to build KenLM")
    sentences, expected = export_and_tokenize(gate, unit)
    kenlm_model = kenlm.Model("model.arpa")
    lines = [" ".join(words) for words in sentences]
    scores = [score for line in lines for score, *_ in kenlm_model.full_scores(line, eos=False)]
    assert scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("gate", ["kneser_ney", "witten_bell", "unigram", "discount"])
@for_each_unit
def test_shards_give_the_same_file_as_one_table(gate, unit, monkeypatch):
    for index in range(20):  # an n-gram that only ends documents is not a context
        write_file(f"texts/{index}.txt", make_prose(200 + index, index) + "XYZ"[index % 3])
    overrides = ["corpus.path=texts", f"model.gate={gate}", f"corpus.unit={unit}"]
    language_model = fit_model(*overrides, "model.features=['g','burstiness']")
    export_arpa(language_model, "whole.arpa", max_ngrams=10**9)  # pruning uses one table
    monkeypatch.setattr("harness.plugins._inference.ngram_lists.SLOTS_TIMES_DEPTH_PER_SHARD", 300)
    monkeypatch.setattr("harness.plugins._inference.ngram_lists.NGRAMS_PER_BLOCK", 5)
    monkeypatch.setattr("harness.plugins._inference.ngram_lists.count_all_contexts", None)
    export_arpa(language_model, "sharded.arpa")
    assert Path("sharded.arpa").read_bytes() == Path("whole.arpa").read_bytes()

    arpa_model = ArpaModel(Path("sharded.arpa").read_text("utf-8"))
    ngrams = read_ngrams("sharded.arpa")
    words = [ngram[0] for ngram in ngrams if len(ngram) == 1]
    for context in (ngram for ngram in ngrams if len(ngram) <= 3):
        probabilities = [10 ** arpa_model.score_ngram((*context, word)) for word in words]
        assert sum(probabilities) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("suffix", "module"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_suffix_selects_the_compression(suffix, module):
    language_model = fit_model()
    export_arpa(language_model, "model.arpa")
    export_arpa(language_model, f"model.arpa.{suffix}")
    content = module.decompress(Path(f"model.arpa.{suffix}").read_bytes())
    assert content == Path("model.arpa").read_bytes()


@pytest.mark.parametrize("depth", [0, 3])
@for_each_unit
def test_kenlm_agrees_on_the_output_of_tokenize(unit, depth, run_cli):
    kenlm = pytest.importorskip("kenlm", reason="docs/benchmarks.md explains how to build KenLM")
    write_file("corpus.txt", make_prose(6_000).replace("cat", "<unk>").replace("mat", "</s>"))
    text = "<s> The <unk> ate cafe\u0301\xa0food, </s>\non a </s> zebra\n"
    write_file("text.txt", text)
    language_model = fit_model(f"corpus.unit={unit}", f"model.depth={depth}")
    language_model.save("model.bin")
    export_arpa(language_model, "model.arpa")
    lines = run_cli("tokenize", "model.bin", "text.txt").stdout.splitlines()
    kenlm_model = kenlm.Model("model.arpa")
    total = sum(kenlm_model.score(line, eos=unit == "word") for line in lines)
    assert total * math.log(10) == pytest.approx(language_model.log_probs(text).sum(), abs=1e-3)


def test_only_backoff_chains_can_be_exported():
    with pytest.raises(HarnessError, match="ARPA needs a backoff chain, and mlp is not one"):
        export_arpa(fit_model(*MLP), "model.arpa")


def read_ngrams(path):
    lines = [line.split("\t") for line in Path(path).read_text("utf-8").splitlines()]
    return {tuple(fields[1].split(" ")) for fields in lines if len(fields) > 1}


@for_each_chain
@pytest.mark.parametrize("unit", ["word", "char"])
def test_pruned_model_is_normalised_and_has_the_requested_size(gate, unit):
    language_model = fit_model(f"model.gate={gate}", f"corpus.unit={unit}")
    export_arpa(language_model, "pruned.arpa", max_ngrams=150)
    ngrams = read_ngrams("pruned.arpa")
    assert len(ngrams) == 150
    for ngram in ngrams:
        assert len(ngram) == 1 or {ngram[1:], ngram[:-1]} <= ngrams

    arpa_model = ArpaModel(Path("pruned.arpa").read_text("utf-8"))
    words = [ngram[0] for ngram in ngrams if len(ngram) == 1]
    for context in ngrams:
        probabilities = [10 ** arpa_model.score_ngram((*context[-3:], word)) for word in words]
        assert sum(probabilities) == pytest.approx(1, abs=1e-5)


def test_pruning_costs_less_as_the_limit_rises(run_cli):
    kenlm = pytest.importorskip("kenlm", reason="docs/benchmarks.md explains how to build KenLM")
    language_model = fit_model("model.gate=discount")
    language_model.save("model.bin")
    words = " ".join(
        list_arpa_words(language_model.vocabulary)[token]
        for token in language_model.encode(make_prose(2_000, 1)).tokens[1:-1]
    )
    scores = []
    for limit in (language_model.vocabulary.size + 2, 60, 120, 240):
        run_cli("export", "arpa", "model.bin", f"--max-ngrams={limit}", "--out=pruned.arpa")
        scores.append(kenlm.Model("pruned.arpa").score(words, eos=False))
    assert scores == sorted(set(scores))


def test_limit_above_the_size_changes_nothing_and_one_below_the_vocabulary_is_refused():
    language_model = fit_model()
    export_arpa(language_model, "full.arpa")
    export_arpa(language_model, "limited.arpa", max_ngrams=len(read_ngrams("full.arpa")))
    assert Path("limited.arpa").read_bytes() == Path("full.arpa").read_bytes()
    with pytest.raises(HarnessError, match=r"--max-ngrams 5 is less than the \d+ unigrams"):
        export_arpa(language_model, "limited.arpa", max_ngrams=5)
