import json
import runpy

import numpy as np
import pytest
from helpers import learn_programs, save_shard, write_file

from harness import HarnessError
from harness.plugins.show import show_feature

VOCAB_SIZE = 40
SINGLETON = 10
UNSEEN = np.arange(20, 28)
SCAN = "activations.scan=vocabulary.scan"


@pytest.fixture(autouse=True)
def activations(working_directory):
    """The feature fires on token 0, on SINGLETON, and on UNSEEN, which only test has."""
    tokens = np.random.default_rng(0).integers(5, size=(10, 30))
    tokens[[3, 9], 29] = SINGLETON
    tokens[4, 7] = SINGLETON + 1
    tokens[9, : len(UNSEEN) + 1] = [*UNSEEN, 30]
    save_shard("all.npz", tokens, np.isin(tokens, [0, SINGLETON, *UNSEEN])[..., None], width=1)
    write_file("vocabulary.json", json.dumps([str(index) for index in range(VOCAB_SIZE)]))
    write_file("programs.toml", '[activations]\npath = "all.npz"\nvocabulary = "vocabulary.json"\n')


def write_scan(**arrays):
    values = np.zeros((4, VOCAB_SIZE, 1))
    values[:, UNSEEN, 0] = UNSEEN
    values[:, [0, SINGLETON]] = 1
    values[:2, 30] = 1
    tokens = np.tile(np.arange(VOCAB_SIZE), (4, 1))
    with open("vocabulary.scan", "wb") as file:
        save_shard(file, tokens, values, **{"width": 1, "prefix_rows": 4} | arrays)


def test_single_observation_is_used_without_a_scan():
    [program] = learn_programs()
    assert program["clauses"][-1]["when"] == {"last": ["10"]}
    assert program["test_precision"] == 1 > program["test_recall"]
    [without_rare] = learn_programs("programs.rare_threshold=1")
    assert without_rare["test_recall"] < program["test_recall"]


def test_scan_adds_the_unseen_tokens_strongest_first():
    write_scan()
    [program] = learn_programs(SCAN, out="out")
    assert program["test_f1"] == 1
    assert program["clauses"][-1]["when"]["last"] == [str(i) for i in [*UNSEEN[::-1], SINGLETON]]
    assert program["lines"] == 4
    output = show_feature("out", 0)
    assert "{'27', '26', '25', '24', '23'}" in output
    assert "and 4 more rare tokens" in output
    predict_ids = runpy.run_path("out/programs.py")["predict_ids"]
    assert [predict_ids(0, [token]) for token in (20, 30)] == [1, 0]


def test_scan_follows_the_exclusions_and_the_threshold():
    write_scan()
    [program] = learn_programs(SCAN, "activations.exclude=[27]", "programs.rare_threshold=0.4")
    assert set(program["clauses"][-1]["when"]["last"]) == {str(i) for i in [10, *UNSEEN[:-1], 30]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"prefix_rows": 9}, "first 9 rows, and only 8 are train"),
        ({"prefix_rows": 0}, "is not from"),
        ({"width": 2}, "has 2 features"),
    ],
)
def test_unusable_scan_is_refused(arrays, message):
    write_scan(**arrays)
    with pytest.raises(HarnessError, match=message):
        learn_programs(SCAN)
