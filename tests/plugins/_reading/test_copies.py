import json
import random

import numpy as np
import pytest
from helpers import run_cell, write_file

import harness
from harness import HarnessError, Vocabulary
from harness.plugins._reading.matches import MatchIndex
from harness.plugins.model import LanguageModel
from harness.plugins.prior import export_prior

FILES = "corpus={train='train.jsonl',heldout='heldout.jsonl'}"
WORDS = [f"w{number}" for number in range(400)]


def make_documents(count, seed):
    """Return documents of ten lines, in which a word depends on the previous one."""
    generator = random.Random(seed)
    steps = generator.choices([1, 2, 3, 50, 121, 202, 333], k=200 * count)
    words = np.array(WORDS)[np.cumsum(steps) % len(WORDS)].reshape(count, 10, 20)
    return ["".join(" ".join(line) + "\n" for line in lines) for lines in words]


def edit_words(document):
    """Replace, insert or delete every 25th word."""
    words = document.split(" ")
    for number, index in enumerate(range(len(words) - 12, 0, -25)):
        words[index : index + 1] = [["w0"], ["w1", "w2"], []][number % 3]
    return " ".join(words)


def write_records(path, texts):
    write_file(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))


def get_perplexities(*overrides):
    result = run_cell(FILES, *overrides)
    return [result[part]["gate"]["ppl"] for part in ("valid", "heldout")]


@pytest.mark.parametrize("seed", range(6))
def test_matches_are_verbatim_and_cover_what_was_copied(seed):
    generator = np.random.default_rng(seed)
    vocabulary = Vocabulary("ids", list(range(1_000 if seed % 2 else 4)), is_open=False)
    source, before, after = generator.integers(vocabulary.size, size=(3, 2_000))
    start = int(generator.integers(1_000))
    document = np.concatenate([before, source[start : start + 600], after])
    train = vocabulary.encode([source, document])
    index = MatchIndex.build(train)
    for text in (train, vocabulary.encode([document[1_500:2_800]])):
        [[match_start, match_stop, source_start]] = index.find_matches(text)
        length = match_stop - match_start
        assert length >= 600
        expected = train.tokens[source_start : source_start + length]
        assert text.tokens[match_start:match_stop].tolist() == expected.tolist()


@pytest.mark.parametrize("unit", ["word", "char"])
@pytest.mark.parametrize("kind", ["documents", "edited", "one file", "copies of copies"])
def test_copies_in_train_change_neither_validation_nor_the_fit(kind, unit):
    documents = make_documents(100, seed=0)
    copies = (
        documents[:30]
        if kind in ("documents", "one file")
        else list(map(edit_words, documents[:30]))
    )
    if kind == "copies of copies":
        copies += copies[:15]
    all_documents = documents + copies
    random.Random(0).shuffle(all_documents)
    write_records("heldout.jsonl", make_documents(20, seed=1))
    overrides = [f"corpus.unit={unit}", f"model.depth={4 if unit == 'word' else 16}"]
    write_records("train.jsonl", documents)
    expected_valid, expected_heldout = get_perplexities(*overrides)
    write_records("train.jsonl", ["".join(all_documents)] if kind == "one file" else all_documents)
    valid_perplexity, heldout_perplexity = get_perplexities(*overrides)
    assert valid_perplexity > 0.94 * expected_valid  # an edited text that comes first is harder
    assert heldout_perplexity == pytest.approx(expected_heldout, rel=0.06)


@pytest.mark.parametrize("repeat_count", [2, 50])
def test_every_repetition_of_a_text_is_excluded_with_the_first(repeat_count):
    text = "".join(make_documents(20, seed=0))
    write_records("heldout.jsonl", make_documents(5, seed=1))
    overrides = [FILES, "corpus.unit=word", "model.gate=unigram", "model.baselines=[]"]
    write_records("train.jsonl", [text * repeat_count])
    [cell] = harness.load_cells("small.toml", overrides)
    corpus = harness.read_corpus(cell.config["corpus"], {})
    period = (len(corpus.train.tokens) - 1) // repeat_count
    for fold in harness.assign_folds(corpus.train, cell.config["fit"], 1, corpus.copies):
        masks = fold.mark_excluded(period * repeat_count).reshape(repeat_count, period)
        assert fold.ranges[fold.ranges < len(corpus.train.tokens) - 1].max() <= period
        assert (masks != masks[0]).sum(axis=1).max() <= 32


def test_short_repeated_records_go_to_one_fold():
    write_records("train.jsonl", [f"{word} {word}" for word in WORDS[:100] * 3])
    write_records("heldout.jsonl", ["w0 w1"])
    valid_score = run_cell(FILES, "corpus.unit=word")["valid"]["gate"]
    assert valid_score["unknown"] == 2 * valid_score["positions"] / 3


def test_exported_prior_does_not_see_the_copy_of_a_document():
    documents = make_documents(30, seed=0)
    write_records("heldout.jsonl", make_documents(10, seed=1))
    write_records("train.jsonl", documents * 2)
    language_model = LanguageModel.fit("small.toml", [FILES, "corpus.unit=word"])
    perplexities = export_prior(language_model, "prior")
    assert perplexities["train"] == pytest.approx(perplexities["heldout"], rel=0.15)


@pytest.mark.parametrize("unit", ["word", "char", "byte"])
@pytest.mark.parametrize("part", ["valid", "heldout"])
def test_file_inside_train_is_refused(part, unit):
    for seed, name in enumerate(["valid", "heldout"]):
        write_file(f"{name}.txt", "".join(make_documents(5, seed)))
    inner_lines = "".join(make_documents(5, int(part == "heldout"))).splitlines(keepends=True)
    write_file("all.txt", "".join([*make_documents(20, seed=2), *inner_lines[::-1]]))
    files = "corpus={train='all.txt',valid='valid.txt',heldout='heldout.txt'}"
    with pytest.raises(HarnessError, match=f"every {part} document is a copy.*{part}.txt"):
        run_cell(files, f"corpus.unit={unit}")


@pytest.mark.parametrize("unit", ["word", "char"])
def test_nearly_copied_documents_are_not_scored(unit, caplog):
    train = make_documents(30, seed=0)
    first, second = make_documents(2, seed=1)
    write_records("train.jsonl", ["".join(train)])
    write_records("heldout.jsonl", [first, second])
    expected = run_cell(FILES, f"corpus.unit={unit}")
    write_records("heldout.jsonl", ["", first, edit_words(train[3]), "", train[8], second])
    result = run_cell(FILES, f"corpus.unit={unit}")
    assert [name[-2:] for name in result["duplicate_files"]] == [":3", ":5"]
    assert result["heldout"] == expected["heldout"]
    assert "excluded 2 document(s)" in caplog.text


@pytest.mark.parametrize("unit", ["word", "char"])
def test_overlap_is_the_share_of_heldout_tokens_that_train_has(unit, run_cli):
    train = make_documents(30, seed=0)
    new_documents = make_documents(3, seed=1)
    write_records("train.jsonl", train)
    write_records("heldout.jsonl", ["".join(new_documents)])
    assert run_cell(FILES, f"corpus.unit={unit}")["heldout_overlap"] < 0.02
    write_records("heldout.jsonl", ["".join([*new_documents, train[5]])])
    assert run_cell(FILES, f"corpus.unit={unit}")["heldout_overlap"] == pytest.approx(
        0.25, abs=0.02
    )
    assert "matches with train: 2" in run_cli("run", "small.toml", f"--set={FILES}").stdout


def test_split_of_a_repetitive_text_is_scored_with_its_overlap():
    [result] = harness.run({"corpus": {"text": "abcde" * 1_000}})
    assert result["heldout_overlap"] == 1
    assert result["heldout"]["gate"]["ppl"] < 1.05
