"""ARPA files as input, against the reference reader and against KenLM."""

import gzip
import itertools
import json
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import fit_model, make_prose, write_file
from reference import ArpaModel

from harness import HarnessError
from harness.plugins.arpa import export_arpa
from harness.plugins.model import LanguageModel

SMALL = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-1.5\t<unk>
-99\t<s>\t-0.3
-0.7\t</s>
-0.5\ta\t-0.2
-0.6\tb\t-99

\\2-grams:
-0.1\t<s> a\t-0.4
-0.2\ta b
-0.3\tb </s>

\\3-grams:
-0.05\t<s> a b

\\end\\
"""
# a b </s>; then b, a, an unknown word and </s>.
SMALL_TEXT = "a b\nb a c\n"
SMALL_SCORES = [-0.1, -0.05, -0.3, -0.9, -99.5, -1.7, -0.7]


def score_text(path, text):
    return LanguageModel.load(path).log_probs(text) / math.log(10)


def write_random_arpa(seed, has_all_prefixes, max_backoff):
    """Write a model whose n-grams need not have their suffixes, and return sentences to score."""
    generator = random.Random(seed)
    words = [*"abcd", *(f"w{index}" for index in range(20)), "<unk>"]
    orders = [[(word,) for word in [*words, "<s>", "</s>"]]]
    for _ in range(generator.randint(1, 4)):
        prefixes = [ngram for ngram in orders[-1] if ngram[-1] != "</s>"]
        ngrams = [(*prefix, word) for prefix in prefixes for word in [*words, "</s>"]]
        lower = set(orders[-1])
        ngrams = [item for item in ngrams if item[1:] in lower or generator.random() < 0.05]
        shares = [0.7 if set(ngram[:-1]) <= {*"abcd", "<s>"} else 0.01 for ngram in ngrams]
        orders.append(
            [item for item, share in zip(ngrams, shares, strict=True) if generator.random() < share]
        )
    if not has_all_prefixes:
        orders[1:-1] = [ngrams[::3] for ngrams in orders[1:-1]]
    lines = ["\\data\\", *(f"ngram {n}={len(ngrams)}" for n, ngrams in enumerate(orders, 1))]
    for order, ngrams in enumerate(orders, 1):
        lines += ["", f"\\{order}-grams:"]
        for ngram in generator.sample(ngrams, len(ngrams)):
            has_backoff = order < len(orders) and generator.random() < 0.8
            backoff = f"\t{generator.uniform(-1, max_backoff):.6g}" * has_backoff
            lines.append(f"{-(generator.random() ** 8) * 3:.6g}\t{' '.join(ngram)}{backoff}")
    Path("model.arpa").write_text("\n".join([*lines, "", "\\end\\", ""]))
    lengths = [generator.randint(1, 9) for _ in range(100)]
    return [generator.choices([*"abcd" * 5, "w1", "w2", "new"], k=length) for length in lengths]


@pytest.mark.parametrize("has_all_prefixes", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_scores_and_distributions_match_the_reference(seed, has_all_prefixes, monkeypatch):
    monkeypatch.setattr("harness.plugins._arpa.reader.BLOCK_BYTES", 300)
    sentences = write_random_arpa(seed, has_all_prefixes, max_backoff=0.2 * has_all_prefixes)
    reference = ArpaModel(Path("model.arpa").read_text(), has_all_prefixes)
    expected = [item for words in sentences for item in reference.score_sentence([*words, "</s>"])]
    text = "\n".join(map(" ".join, sentences))
    assert score_text("model.arpa", text) == pytest.approx(expected, abs=1e-5)

    language_model = LanguageModel.load("model.arpa")
    encoded = language_model.encode(text)
    targets = encoded.tokens[encoded.find_target_positions()]
    probabilities = language_model.distributions(encoded)[np.arange(len(targets)), targets]
    assert np.log10(probabilities) == pytest.approx(expected, abs=1e-5)
    export_arpa(language_model, "copy.arpa")
    assert score_text("copy.arpa", text) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_kenlm(seed):
    kenlm = pytest.importorskip("kenlm", reason="docs/benchmarks.md explains how to build KenLM")
    lines = list(map(" ".join, write_random_arpa(seed, has_all_prefixes=True, max_backoff=0)))
    kenlm_model = kenlm.Model("model.arpa")
    expected = [score for line in lines for score, *_ in kenlm_model.full_scores(line)]
    assert score_text("model.arpa", "\n".join(lines)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        SMALL,
        SMALL.replace("\n", "\r\n"),
        "\ufeff" + SMALL.rstrip(),
        "Written by a tool.\n\n" + SMALL.replace("\n", "\n\n"),
        SMALL.replace("\n\n", "\n").replace("\t", "  "),
        SMALL.replace("<unk>", "<UNK>"),
        SMALL.replace("ngram ", "ngram  ").replace("=", "=      "),
        SMALL.replace("-0.05", "-5E-02").replace("-0.2", "-.2").replace("-99\t<s>", "-inf\t<s>"),
        SMALL.replace("<s> a b", "<s> a b\t0"),
    ],
)
def test_every_spelling_of_a_file_gives_the_same_scores(content):
    Path("model.arpa").write_bytes(content.encode())
    Path("model.lm.gz").write_bytes(gzip.compress(content.encode()))
    for path in ("model.arpa", "model.lm.gz"):
        assert score_text(path, SMALL_TEXT) == pytest.approx(SMALL_SCORES, abs=1e-5)


def test_unusual_words_keep_their_scores():
    content = SMALL.replace("-1.5\t<unk>\n", "-2\tno\xa0break\n").replace(" a", " e\u0301")
    Path("model.arpa").write_text(content.replace("\ta", "\te\u0301"), "utf-8")
    expected = [*SMALL_SCORES[:5], -100.2, -0.7]
    assert score_text("model.arpa", SMALL_TEXT.replace("a", "é")) == pytest.approx(expected)


def test_file_of_unigrams_is_read():
    content = "\\data\\\nngram 1=2\n\n\\1-grams:\n-0.25\ta\n-0.5\t</s>\n\n\\end\\\n"
    Path("model.arpa").write_text(content)
    assert score_text("model.arpa", "a a") == pytest.approx([-0.25, -0.25, -0.5])
    export_arpa(LanguageModel.load("model.arpa"), "copy.arpa")
    assert score_text("copy.arpa", "a a") == pytest.approx([-0.25, -0.25, -0.5])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.2\ta b", "x\ta b", ":15: expected a log-probability, 2 word"),
        ("-0.2\ta b", "0.2\ta b", ":15: expected a log-probability"),
        ("-0.2\ta b", "-0.2\ta", ":15: expected"),
        ("-0.2\ta b", "-0.2\ta b c", ":15: expected"),
        ("-0.2\ta b", "-0.2\ta b\t-1\t-1", ":15: expected"),
        ("-0.2\ta b", "-0.2\ta c", ":15: a word is not among the 1-grams"),
        ("-0.2\ta b", "-0.2\t<s> a", ":15: this 2-gram is listed twice"),
        ("-0.6\tb", "-0.6\ta", ":10: 'a' is listed twice"),
        ("ngram 2=3", "ngram 2=2", ":18: the header counts 2 2-grams, not 3"),
        ("ngram 1=5", "ngram 1=4", ":13: the header counts 4 1-grams, not 5"),
        ("ngram 2=3", "ngram 2=99999999999999", "needs about"),
        ("ngram 2=3\n", "", ":3: the orders must be"),
        ("\\end\\\n", "", r":20: expected \\end"),
        ("\\2-grams:", "\\3-grams:", r":13: expected .* or \\2-grams:"),
        ("\\data\\", "iARPA\n\\data\\", ":1: .*compile-lm"),
        ("\\data\\", "", "is not a saved model or an ARPA file"),
    ],
)
def test_broken_file_is_reported_by_line(old, new, message):
    Path("model.arpa").write_text(SMALL.replace(old, new))
    with pytest.raises(HarnessError, match=message):
        LanguageModel.load("model.arpa")


def test_each_truncation_is_refused():
    for length, name in itertools.product(range(len(SMALL) - 1), ["model.arpa", "model.gz"]):
        data = (
            gzip.compress(SMALL.encode())[: length // 2]
            if "gz" in name
            else SMALL[:length].encode()
        )
        Path(name).write_bytes(data)
        with pytest.raises(HarnessError, match=name):
            LanguageModel.load(name)


def test_commands_take_an_arpa_file(run_cli):
    fitted = fit_model("corpus.unit=word")
    export_arpa(fitted, "model.arpa.gz")
    fitted.save("model.bin")
    write_file("text.txt", make_prose(500, 1) + " Zebra")
    run_cli("export", "automaton", "model.arpa.gz", "--out=converted.bin")

    def list_outputs(path):
        [row] = json.loads(run_cli("score", path, "text.txt", "--json").stdout)
        explanation = json.loads(run_cli("explain", path, "The cat", "--json").stdout)
        run_cli("explain", path, "The cat")
        return [
            pytest.approx([row["log_prob"], row["bits_per_byte"], row["unknown"]], rel=1e-5),
            explanation["predictions"][0]["token"],
            run_cli("generate", path, "--length=30", "--temperature=0").stdout,
            run_cli("tokenize", path, "text.txt").stdout,
        ]

    scores, *outputs = list_outputs("model.bin")
    for path in ("model.arpa.gz", "converted.bin"):
        actual_scores, *actual_outputs = list_outputs(path)
        assert (actual_scores.expected, actual_outputs) == (scores, outputs)
    for arguments in (
        ["find", "model.arpa.gz", "cat"],
        ["export", "prior", "converted.bin", "--out=p"],
    ):
        assert "an ARPA file lacks" in run_cli(*arguments, status=2).stderr
    copy = pickle.loads(pickle.dumps(LanguageModel.load("model.arpa.gz")))
    assert copy.score_text("The cat") == pytest.approx(fitted.score_text("The cat"), rel=1e-5)
