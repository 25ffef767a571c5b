import math
import random
import re
import sys
from pathlib import Path

import pytest
from helpers import TWO_FILES, compute_perplexity, fit_model, make_prose, run_cell, write_file

from harness import BOUNDARY, Vocabulary
from harness.plugins.corpora.units import _word_codes

SPACES = list(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
TEXT = make_prose(6_000)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("keeps_blank_lines", [False, True])
def test_words_are_split_as_python_splits_them(seed, keeps_blank_lines, monkeypatch):
    if seed % 3:
        monkeypatch.setattr(_word_codes, "CHUNK_LENGTH", 5 * seed)
        monkeypatch.setattr(_word_codes, "KEYS_PER_STEP", seed)
    generator = random.Random(seed)
    alphabet = list("aaabb  \n")
    if seed % 2:
        alphabet += ["é", "文", "😀", "\u200b", "\u3001", *SPACES]
    lengths = generator.choices([0, 1, 9, 3000], k=3)
    documents = ["".join(generator.choices(alphabet, k=length)) for length in lengths]
    expected = [None]
    expected_starts = set()
    for document in documents:
        expected_starts.add(len(expected) - 1)
        *lines, last_line = document.split("\n")
        sentences = [line.split() for line in lines if keeps_blank_lines or line.strip()]
        for words in sentences + [last_line.split()] * bool(last_line.strip()):
            expected += ["<s>", *words, "\n", None]
    symbols = sorted(set(expected) - {"<s>", None})
    options = {"keep_blank_lines": keeps_blank_lines}
    vocabulary = Vocabulary("word", symbols, is_open=False, unit_options=options)
    text = vocabulary.encode(documents)
    actual = [vocabulary.spell(token) if token >= 0 else None for token in text.tokens.tolist()]
    assert actual == expected
    assert text.document_starts.tolist() == sorted(expected_starts)
    for document in documents:
        starts = [match.start() for match in re.finditer(r"\S+", document)]
        assert _word_codes.find_word_offsets(document).tolist() == [*starts, len(document)]


@pytest.mark.parametrize("split", ["{}", "{ratio=0.2,chunks=3}"])
def test_spacing_does_not_move_the_split(split):
    overrides = ["corpus.unit=word", f"split={split}"]
    Path("spaced.txt").write_text("\n " + TEXT.replace("\n", " \t\n\xa0\n") + "\n\n", "utf-8")
    expected = run_cell(*overrides)["heldout"]["gate"]
    assert compute_perplexity(*overrides, "corpus.path=spaced.txt") == expected["ppl"]
    assert expected["unknown"] == 0  # no word was cut in two


def test_each_non_blank_line_is_a_sentence_with_an_end():
    write_file("heldout.txt", "The cat\n\n  \nzebra sat")
    result = run_cell("corpus={train='corpus.txt',heldout='heldout.txt',unit='word'}")
    score = result["heldout"]["gate"]
    assert (score["positions"], score["unknown"]) == (6, 1)
    assert score["ppl_known"] < score["ppl"]


def test_blank_lines_can_be_kept_as_empty_sentences():
    write_file("heldout.txt", "The cat\n\n  \nzebra sat")
    result = run_cell(TWO_FILES, "corpus.unit=word", "corpus.keep_blank_lines=true")
    assert result["heldout"]["gate"]["positions"] == 8


def test_markers_around_a_line_are_not_words():
    write_file("heldout.txt", "The cat sat\nWhy?\n")
    expected = compute_perplexity(TWO_FILES, "corpus.unit=word")
    write_file("corpus.txt", "".join(f"<s> {line} </s>\n" for line in TEXT.split("\n") if line))
    write_file("heldout.txt", "<s> The cat sat\nWhy? </s>\n")
    assert compute_perplexity(TWO_FILES, "corpus.unit=word") == expected


def test_markers_inside_a_line_are_words():
    language_model = fit_model("corpus.unit=word")
    assert len(language_model.log_probs("The <s> cat </s> sat")) == 6


def test_literal_unk_is_the_unknown_word():
    write_file("corpus.txt", TEXT.replace("cat", "<unk>"))
    language_model = fit_model("corpus.unit=word")
    log_probs = language_model.log_probs("The <unk> sat")
    assert "<unk>" not in language_model.vocabulary.symbols
    assert log_probs.tolist() == language_model.log_probs("The zebra sat").tolist()
    assert math.exp(log_probs[1]) > 0.3  # it has the counts of "cat"


def test_min_count_and_word_list_fix_the_vocabulary():
    write_file("corpus.txt", "once twice twice\n" + TEXT)
    all_words = fit_model("corpus.unit=word").vocabulary.symbols
    frequent = fit_model("corpus.unit=word", "corpus.min_count=2")
    assert set(all_words) - set(frequent.vocabulary.symbols) == {"once"}

    write_file("words.txt", "The\ncat\n<unk>\nzebra\n")
    listed = fit_model("corpus.unit=word", "corpus.word_list=words.txt")
    assert listed.vocabulary.list_spellings() == ["The", "cat", "zebra", "\n", "<unk>"]
    distribution = listed.next_distribution("The")
    assert distribution.min() > 0
    assert distribution.sum() == pytest.approx(1)


def test_documents_start_before_their_first_sentence():
    vocabulary = Vocabulary("word", ["a", "\n"], is_open=True)
    text = vocabulary.encode(["a\na a\n", "a"])
    assert text.document_starts.tolist() == [0, 9]
    assert text.tokens[[0, 4, 9]].tolist() == [BOUNDARY] * 3
