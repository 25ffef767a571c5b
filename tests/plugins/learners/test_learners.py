import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import (
    BOS,
    PROGRAM_METHODS,
    TOKEN_STRINGS,
    learn_programs,
    save_shard,
    spell_tokens,
    write_activations,
    write_file,
)

from harness.plugins._activations.source import format_predict_body
from harness.plugins._activations.table import SkippedSpellings
from harness.plugins.show import show_feature

for_each_method = pytest.mark.parametrize("method", PROGRAM_METHODS)


@pytest.fixture(autouse=True)
def activations(working_directory):
    return write_activations()


def assert_source_gives_test_f1(programs, rows, is_firing, spellings):
    """Execute each program on `rows`. is_firing: [feature_count, rows.size]."""
    spelled_rows = [[spellings[token] for token in row] for row in rows.tolist()]
    prefixes = [row[:length] for row in spelled_rows for length in range(1, len(row) + 1)]
    is_scored = np.array([prefix[-1] != "<bos>" for prefix in prefixes])
    for program in programs:
        namespace = {}
        exec(program["source"], namespace)
        predictions = np.fromiter(map(namespace["predict"], prefixes), int)[is_scored]
        truth = is_firing[program["feature"]][is_scored]
        expected = 2 * (predictions * truth).sum() / max(1, predictions.sum() + truth.sum())
        assert program["test_f1"] == expected
        assert program["size"] == len(program["f1_after_each_pick"]) == len(program["clauses"])


@for_each_method
def test_source_gives_the_reported_f1(activations, method):
    tokens, is_firing = activations
    programs = learn_programs(f"programs.method={method}", out="out")
    test_firings = is_firing[80:].reshape(-1, is_firing.shape[-1]).T
    assert_source_gives_test_f1(programs, tokens[80:], test_firings, spell_tokens(TOKEN_STRINGS))
    module = runpy.run_path("out/programs.py")
    assert [module["PROGRAMS"][9]([token]) for token in ("\ufffd#8", "\ufffd#9")] == [0, 1]
    assert [module["predict_ids"](9, np.array([token])) for token in (8, 9)] == [0, 1]
    lines = Path("out/programs.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == programs
    for program in programs:
        assert [0, *program["f1_after_each_pick"]][-1] == program["train_f1"]


@pytest.mark.slow
@for_each_method
def test_gpt2_source_gives_the_reported_f1(data_directory, method):
    shard_path = data_directory / "gpt2_layer6_activations.npz"
    vocabulary_path = data_directory / "gpt2_vocab.json"
    programs = learn_programs(
        f"activations={{path='{shard_path}',vocabulary='{vocabulary_path}',rows=400}}",
        f"programs.method={method}",
        "split.tail=0.02",
    )
    with np.load(shard_path) as shard:
        rows = shard["tokens"][392:400]
        indptr = shard["indptr"][392 * 127 : 400 * 127 + 1]
        features = shard["feature"][indptr[0] : indptr[-1]]
    is_firing = np.zeros((2048, rows.size), bool)
    is_firing[features, np.repeat(np.arange(rows.size), np.diff(indptr))] = True
    spellings = spell_tokens(json.loads(vocabulary_path.read_bytes()))
    assert_source_gives_test_f1(programs, rows, is_firing, spellings)


@for_each_method
def test_test_rows_do_not_change_a_program(activations, method):
    tokens, is_firing = activations
    expected = [program["source"] for program in learn_programs(f"programs.method={method}")]
    tokens[80:] = tokens[:20]
    is_firing[80:] = ~is_firing[:20]
    save_shard("all.npz", tokens, is_firing)
    actual = [program["source"] for program in learn_programs(f"programs.method={method}")]
    assert actual == expected


def test_context_learner_beats_fire_sets_on_contextual_features():
    greedy = learn_programs("programs.method=greedy")
    context = learn_programs()
    for feature in (BOS, BOS + 1):
        assert context[feature]["test_f1"] > greedy[feature]["test_f1"]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_context_learner_respects_max_tokens(max_tokens):
    programs = learn_programs(f"programs.max_tokens={max_tokens}")
    assert max(program["size"] for program in programs) == max_tokens
    programs = learn_programs(f"programs.max_clauses={max_tokens}")
    assert max(program["size"] for program in programs) == max_tokens


def list_prefixes(rows):
    """Return each row's prefixes that do not end with BOS, and the mask of those."""
    prefixes = [row[:length] for row in rows.tolist() for length in range(1, len(row) + 1)]
    return [prefix for prefix in prefixes if prefix[-1] != BOS], (rows != BOS).ravel()


def test_module_gives_the_reported_f1_and_correlation(activations):
    tokens, is_firing = activations
    values = is_firing * (1 + tokens[..., None] % 3 + np.arange(17))
    save_shard("all.npz", tokens, values)
    programs = learn_programs(out="out")
    module = runpy.run_path("out/programs.py")
    prefixes, is_scored = list_prefixes(tokens[80:])
    for program in programs[:15]:
        feature = program["feature"]
        truth = values[80:, :, feature].ravel()[is_scored]
        predictions = np.array([module["predict_ids"](feature, ids) for ids in prefixes])
        strengths = [module["predict_strength"](feature, ids) for ids in prefixes]
        hit_count = (predictions * (truth > 0)).sum()
        assert program["test_f1"] == 2 * hit_count / (predictions.sum() + (truth > 0).sum())
        assert program["test_correlation"] == pytest.approx(np.corrcoef(strengths, truth)[0, 1])


def test_support_and_gain_match_a_direct_evaluation(activations):
    tokens, is_firing = activations
    prefixes, is_scored = list_prefixes(tokens[:80])
    spellings = spell_tokens(TOKEN_STRINGS)
    texts = [[spellings[token] for token in prefix] for prefix in prefixes]

    def predict_all(clauses):
        namespace = {}
        body = format_predict_body(clauses, SkippedSpellings(["<bos>"], []))
        exec("def predict(input_tokens):\n    " + "\n    ".join(body), namespace)
        return np.array(list(map(namespace["predict"], texts)), bool)

    programs = learn_programs()[12:15]
    assert not all(clause["fires"] for item in programs for clause in item["clauses"])
    for program in programs:
        truth = is_firing[:80, :, program["feature"]].ravel()[is_scored]
        clauses = program["clauses"]
        keys = [(clause["fires"], clause["gain"]) for clause in clauses]
        assert keys == sorted(keys, reverse=True)
        is_covered = predict_all([clause for clause in clauses if clause["fires"]])
        for index, clause in enumerate(clauses):
            so_far = predict_all(clauses[: index + 1])
            expected_f1 = 2 * (so_far & truth).sum() / (so_far.sum() + truth.sum())
            assert program["f1_after_each_pick"][index] == pytest.approx(expected_f1)
            holds = predict_all([clause | {"fires": True}]) & is_covered
            assert (clause["support"], clause["firings"]) == (holds.sum(), truth[holds].sum())
            others = predict_all([other for other in clauses if other is not clause])
            other_f1 = 2 * (others & truth).sum() / (others.sum() + truth.sum())
            assert 0 < clause["gain"] == pytest.approx(program["train_f1"] - other_f1)


def test_dead_feature_never_fires_in_the_module():
    learn_programs(out="out")
    module = runpy.run_path("out/programs.py")
    assert module["predict_ids"](16, [3]) == module["predict_strength"](16, [3]) == 0
    assert 16 not in module["PROGRAMS"]
    with pytest.raises(KeyError, match="0 to 16"):
        module["predict_ids"](17, [3])


def test_stem_is_shown_with_its_words():
    strings = [" subject", " Subjects", " subjected", " subtle", " a", " b"]
    write_file("vocabulary.json", json.dumps(strings))
    tokens = np.tile([0, 0, 0, 1, 1, 2, 3, 4, 5], (10, 1))
    save_shard("all.npz", tokens, tokens[..., None] < 3)
    learn_programs(out="out")
    assert "# 'subject', 'subjects', 'subjected'; gain" in show_feature("out", 0)


def test_position_and_repetition_restart_after_a_separator(activations):
    tokens, _ = activations
    is_first = np.roll(tokens, 1, axis=1) == BOS
    is_first[:, 0] = True
    is_doubled = ~is_first & (tokens == np.roll(tokens, 1, axis=1))
    save_shard("all.npz", tokens, np.stack([is_first, is_doubled], axis=-1))
    assert [program["test_f1"] for program in learn_programs()] == [1, 1]


@pytest.mark.parametrize("max_tokens", [1, 2, 4])
def test_exact_learner_matches_brute_force(max_tokens):
    generator = np.random.default_rng(max_tokens)
    tokens = generator.zipf(1.5, (10, 12)) % 8
    is_firing = generator.random((10, 12, 150)) < generator.random((8, 150))[tokens]
    save_shard("all.npz", tokens, is_firing)
    sizes = range(max_tokens + 1)
    token_sets = [item for size in sizes for item in itertools.combinations(range(8), size)]
    for program in learn_programs("programs.method=exact", f"programs.max_tokens={max_tokens}"):
        train_firings = is_firing[:8, :, program["feature"]]
        masks = [tokens[:8] == token for token in range(8)]
        stats = [(train_firings[mask].sum(), mask.sum()) for mask in masks]
        scores = [reference.compute_f1(stats, item, train_firings.sum()) for item in token_sets]
        assert program["train_f1"] == max(scores)


@pytest.mark.parametrize(
    ("method", "max_tokens", "expected"),
    [
        ("greedy", 1, [0]),
        ("greedy", 3, [0, 1, 3]),
        ("published", 1, [0, 1]),
        ("published", 3, [0, 1]),
    ],
)
def test_published_learner_adds_spellings_and_drops_rare_words(method, max_tokens, expected):
    tokens = np.tile([0] * 500 + [1] * 20 + [3] + [4] * 9, (5, 1))
    save_shard("all.npz", tokens, tokens[..., None] != 4)
    [program] = learn_programs(f"programs={{method='{method}',max_tokens={max_tokens}}}")
    assert program["tokens"] == expected
