"""Phrase search and overlap, against plain searches of the text."""

import json
import random

import numpy as np
import pytest
from helpers import copy_stored_files, fit_model, make_prose, write_file

from harness import HarnessError
from harness.plugins.model import LanguageModel
from harness.plugins.score import score_files


def make_tokens(generator, length):
    tokens = generator.choices("ab\n", [6, 3, 1], k=length)
    return [
        token
        for token, previous in zip(tokens, "\n" + "".join(tokens), strict=False)
        if token + previous != "\n\n"
    ]


def list_offsets(tokens, phrase):
    return [index for index in range(len(tokens)) if tokens[index : index + len(phrase)] == phrase]


@pytest.mark.parametrize("unit", ["char", "byte", "word"])
@pytest.mark.parametrize("depth", [0, 2, 8])
def test_counts_offsets_and_longest_matches_equal_a_plain_search(unit, depth):
    generator = random.Random(depth)
    join = (" " if unit == "word" else "").join
    documents = [[*make_tokens(generator, 300), "a", "\n"] for _ in range(4)]
    records = [
        json.dumps({"text": join(tokens)}) for tokens in [*documents[:2], [], *documents[2:]]
    ]
    write_file("train.jsonl", "\n".join(records))
    write_file("heldout.txt", "c")
    corpus = f"corpus={{train='train.jsonl',heldout='heldout.txt',unit='{unit}'}}"
    fit_model(corpus, f"model.depth={depth}").save("model.bin")
    language_model = LanguageModel.load("model.bin")
    joined = [token for tokens in documents for token in tokens]
    for _ in range(150):
        start = generator.randrange(len(joined) - 1)
        phrase = joined[start : start + generator.choice([2, 3, 5, 9, 14, 40])]
        phrase = phrase[phrase[0] == "\n" :] + generator.choice([[], [], ["b"], ["z"]])
        expected = [
            (record, offset)
            for record, tokens in zip([1, 2, 4, 5], documents, strict=True)
            for offset in list_offsets(tokens, phrase)
        ]
        assert language_model.count_phrase(join(phrase)) == len(expected)
        matches = language_model.find_phrase(join(phrase), limit=20)
        assert [(match["record"], match["offset"]) for match in matches] == expected[:20]

    texts = [[*make_tokens(generator, 60), "b", "\n"] for _ in range(20)]
    texts += [["b", *documents[1][100:170], "b", "\n"]]
    write_file("texts.jsonl", "\n".join(json.dumps({"text": join(tokens)}) for tokens in texts))
    rows = score_files(language_model, ["texts.jsonl"], "record", overlap=True)
    train = "|".join(map("".join, documents))
    for row, text in zip(rows, map("".join, texts), strict=True):
        ranges = [(start, stop) for stop in range(len(text) + 1) for start in range(stop)]
        longest = max(stop - start for start, stop in ranges if text[start:stop] in train)
        assert row["longest_match"] == longest


def test_find_shows_the_document_and_the_surrounding_text(run_cli):
    write_file("texts/one.txt", make_prose(3_000) + " a rare zebra grazed " + make_prose(900, 1))
    write_file("texts/two.txt", make_prose(3_000, 2))
    run_cli("run", "small.toml", "--set=corpus.path=texts", "--out=out")
    result = json.loads(run_cli("find", "out", "rare zebra", "--json").stdout)
    [match] = result["matches"]
    assert (result["count"], match["offset"], match["record"]) == (1, 3_003, None)
    assert match["document"].endswith("one.txt")
    assert "a rare zebra grazed" in match["text"]
    assert run_cli("find", "out", "unicorn").stdout == "0 matches\n"
    assert "no tokens" in run_cli("find", "out", "", status=2).stderr


def test_words_that_the_model_dropped_are_refused():
    write_file("corpus.txt", "zebra <unk> " + make_prose(3_000))
    language_model = fit_model("corpus.unit=word", "corpus.min_count=2")
    assert language_model.count_phrase("unicorn") == 0
    with pytest.raises(HarnessError, match="'zebra'"):
        language_model.count_phrase("zebra")


def test_older_model_is_searched_without_file_names():
    copy_stored_files()
    language_model = LanguageModel.load("linear-1.bin")
    phrase = language_model.decode(language_model.counts.text.tokens[1:30])
    [match] = language_model.find_phrase(phrase, limit=1)
    assert (match["document"], match["offset"]) == ("train:1", 0)


def test_overlap_is_that_of_the_run(run_cli):
    generator = np.random.default_rng(0)
    train, fresh = ("".join(generator.choice(list("abcdefgh "), 4_000)) for _ in range(2))
    write_file("corpus.txt", train)
    write_file("heldout.txt", fresh[:700] + train[1_000:1_300])
    write_file(
        "texts.jsonl", "\n".join(json.dumps({"text": text}) for text in (train[:500], "", fresh))
    )
    corpus = "--set=corpus={train='corpus.txt',heldout='heldout.txt'}"
    [cell] = json.loads(run_cli("run", "small.toml", corpus, "--out=out", "--json").stdout)
    [row] = json.loads(run_cli("score", "out", "heldout.txt", "--overlap", "--json").stdout)
    assert row["overlap"] == cell["heldout_overlap"] == pytest.approx(0.3, abs=0.003)
    assert 300 <= row["longest_match"] <= 303
    output = run_cli("score", "out", "texts.jsonl", "--overlap", "--out=-").stdout
    assert [json.loads(line)["overlap"] for line in output.splitlines()] == [1, None, 0]
