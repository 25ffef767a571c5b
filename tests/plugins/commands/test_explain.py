import json

import pytest
from helpers import fit_model, write_file

from harness.plugins.model import LanguageModel


@pytest.fixture(autouse=True)
def saved_model(working_directory):
    write_file("corpus.txt", "abac" * 10 + "abab")
    write_file("heldout.txt", "abc")
    corpus = "corpus={train='corpus.txt',heldout='heldout.txt'}"
    overrides = [corpus, "model.depth=2", "model.gate=witten_bell", "model.features=l"]
    fit_model(*overrides).save("model.bin")


def test_json_has_the_counts_trust_and_predictions(run_cli):
    explanation = json.loads(run_cli("explain", "model.bin", "cba", "--top=2", "--json").stdout)
    assert explanation["depths"] == [
        {
            "depth": 1,
            "context": "a",
            "mass": 22,
            "types": 2,
            "trust": pytest.approx(22 / 24),
            "counts": [["b", 12], ["c", 10]],
            "features": {"l": 0.5},
        },
        {
            "depth": 2,
            "context": "ba",
            "mass": 11,
            "types": 2,
            "trust": pytest.approx(11 / 13),
            "counts": [["c", 10], ["b", 1]],
            "features": {"l": 1.0},
        },
    ]
    distribution = LanguageModel.load("model.bin").next_distribution("cba")
    assert explanation["predictions"] == [
        {"token": "c", "probability": pytest.approx(distribution[2])},
        {"token": "b", "probability": pytest.approx(distribution[1])},
    ]


def test_table_has_a_row_for_each_counted_depth(run_cli):
    lines = run_cli("explain", "model.bin", "zba").stdout.splitlines()
    assert lines[2].split() == ["2", "'ba'", "11", "2", "0.846", "'c'", "10", "'b'", "1"]
    assert run_cli("explain", "model.bin", "z").stdout.splitlines()[1] == ""
