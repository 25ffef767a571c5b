"""Validation and the fit must see what held-out text would show."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import GATES, TREE, TWO_FILES, fit_model, for_each_gate, run_cell, write_file

import harness

WORDS = ["corpus.unit=word", "model.depth=2", "model.baselines=['unigram','kneser_ney']"]


def make_words(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices("abcdefghijklmnop", k=8)) for _ in range(count)]


def join_lines(words):
    return "".join(" ".join(words[index : index + 10]) + "\n" for index in range(0, len(words), 10))


def write_records(path, texts):
    write_file(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))


def prepare_training(*overrides):
    [cell] = harness.load_cells("small.toml", overrides)
    corpus = harness.read_corpus(cell.config["corpus"], cell.config["split"])
    return corpus, harness.Experiment(corpus, 2).prepare_training(2, cell.config["fit"])


def get_perplexities(result, role="gate"):
    return [result[part][role]["ppl"] for part in ("valid", "heldout")]


@for_each_gate
@pytest.mark.parametrize("vocabulary", ["open", "closed"])
def test_order_of_ids_does_not_matter(gate, vocabulary):
    """Each word is new, and has the next id: a closed vocabulary is in alphabetical order."""
    words = sorted(make_words(600))
    write_file("corpus.txt", join_lines(words))
    write_file("words.txt", "\n".join(words))
    option = "corpus.word_list=words.txt" if vocabulary == "open" else "corpus.vocabulary=closed"
    perplexities = get_perplexities(run_cell(*gate, *WORDS, option))
    assert perplexities[0] > perplexities[1] / 2
    assert min(perplexities) > 20  # a fold has 30 words that the rest does not have
    if vocabulary == "open":
        write_file("words.txt", "\n".join(random.Random(0).sample(words, len(words))))
        assert get_perplexities(run_cell(*gate, *WORDS, option)) == pytest.approx(perplexities, 0.1)


def test_tree_is_the_same_for_any_order_of_ids():
    words = make_words(300)
    write_file("corpus.txt", join_lines(random.Random(0).choices(words, k=1_500)))
    results = []
    for seed in range(2):
        write_file("words.txt", "\n".join(random.Random(seed).sample(words, len(words))))
        result = run_cell(*TREE, *WORDS, "model.adaptive=true", "corpus.word_list=words.txt")
        results.append(get_perplexities(result))
    assert results[0] == pytest.approx(results[1], rel=1e-4)


@pytest.mark.parametrize("min_count", [1, 3])
def test_word_is_unknown_in_a_fold_unless_the_rest_has_enough_of_it(min_count):
    generator = random.Random(0)
    write_file("corpus.txt", join_lines(generator.choices(make_words(500), k=1_500)))
    corpus, training = prepare_training(*WORDS, f"corpus.min_count={min_count}")
    train = corpus.train
    unknown_id = train.vocabulary.unknown_id
    for batch in [*training.fit, *training.valid]:
        outside_tokens = train.tokens[~batch.fold.mark_excluded(len(train.tokens))].tolist()
        original_targets = train.tokens[batch.fold.list_indices()][batch.positions].tolist()
        expected = [
            token if outside_tokens.count(token) >= min_count else unknown_id
            for token in original_targets
        ]
        assert batch.targets.tolist() == expected


def test_tree_gains_as_much_on_validation_as_on_text_with_new_words():
    generator = random.Random(0)
    common_words = make_words(50)
    words = [
        new_word if generator.random() < 0.25 else generator.choice(common_words)
        for new_word in make_words(12_000, seed=1)
    ]
    write_file("corpus.txt", join_lines(words))
    result = run_cell(*TREE, *WORDS, "split.tail=0.2")
    for part in ("valid", "heldout"):
        score = result[part]["gate"]
        assert score["unknown"] / score["positions"] == pytest.approx(0.25 * 10 / 11, abs=0.03)
        assert score["ppl"] < result[part]["unigram"]["ppl"]
    valid_perplexity, heldout_perplexity = get_perplexities(result)
    assert valid_perplexity == pytest.approx(heldout_perplexity, rel=0.1)


def test_folds_are_whole_documents_if_there_are_many():
    generator = random.Random(0)
    documents = [generator.choices(make_words(20, seed), k=200 + 30 * seed) for seed in range(14)]
    write_records("corpus.jsonl", map(join_lines, documents))
    corpus, training = prepare_training(*WORDS, "corpus.path=corpus.jsonl")
    edges = {*corpus.train.document_starts.tolist(), len(corpus.train.tokens)}
    batches = [*training.fit, *training.valid]
    assert all(edges >= set(batch.fold.ranges.ravel().tolist()) for batch in batches)
    assert sum(map(len, batches)) == corpus.train.target_count


@pytest.mark.parametrize(
    ("overrides", "range_count"),
    [
        ([], 1),
        (["split={ratio=0.05,chunks=4}"], 4),
        (["fit.min_blocks=3"], 3),
        (["fit.block=50"], 6),
    ],
)
def test_fold_has_as_many_ranges_as_the_heldout_text(overrides, range_count):
    corpus, training = prepare_training(*overrides)
    batches = [*training.fit, *training.valid]
    assert {len(batch.fold.ranges) for batch in batches} == {range_count}
    assert sum(map(len, batches)) == corpus.train.target_count


@pytest.mark.parametrize("name", ["tree", "mlp"])
def test_network_gate_is_right_at_the_start_of_a_text(name):
    generator = random.Random(0)
    write_file("corpus.txt", "".join(generator.choices("HT", k=2_000)))
    language_model = fit_model(f"model.gate={name}", "model.depth=8")
    assert language_model.next_distribution("")[:2] == pytest.approx([0.5, 0.5], abs=0.15)
    for prefix in ("H", "T", "HT", "TTH"):  # so little text is overfitted, at any offset
        assert language_model.next_distribution(prefix)[:2].min() > 0.02


@pytest.mark.parametrize("name", ["adaptive tree", pytest.param("mlp", marks=pytest.mark.slow)])
def test_states_agree_with_whole_texts_in_a_long_paragraph(name):
    generator = random.Random(0)
    paragraphs = [f"{word} " * 30 + "\n\n" for word in generator.choices(["ab", "ac", "b"], k=100)]
    write_file("corpus.txt", "".join(paragraphs))
    write_file("heldout.txt", "ab ac b")
    language_model = fit_model(*GATES[name], TWO_FILES, "model.views=['openings','column']")
    text = "ac " + "ab " * 100_000
    expected = language_model.log_probs(text + "ac")[-1]
    distribution = language_model.next_distribution(text + "a")
    actual = np.log(distribution[language_model.vocabulary.ids["c"]])
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("unit", ["char", "word"])
def test_discount_starts_from_kneser_ney(unit, monkeypatch):
    monkeypatch.setattr("harness.plugins.models.discount.PRIOR_PRECISION", 1e9)
    Path("corpus.txt").write_text("\n".join(harness.python_docs.values())[:60_000], "utf-8")
    result = run_cell("model.gate=discount", f"corpus.unit={unit}")
    assert get_perplexities(result) == pytest.approx(
        get_perplexities(result, "kneser_ney"), rel=0.02
    )
