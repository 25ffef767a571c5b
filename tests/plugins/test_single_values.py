"""Where a function takes several paths or names, one string is not a list of its characters."""

from helpers import write_file

import harness
from harness.plugins.ablate import ablate
from harness.plugins.model import LanguageModel
from harness.plugins.score import score_files
from harness.plugins.survey import replace_corpus
from harness.plugins.tokenize import tokenize_files

CONFIG = {"corpus": {"path": "corpus.txt"}, "model": {"depth": 2}}


def test_one_override_and_one_trial():
    [cell] = harness.run(CONFIG, "model.depth=1")
    assert cell["config"]["model"]["depth"] == 1
    assert [row["name"] for row in ablate(CONFIG, only="branching")["rows"]] == ["branching"]


def test_one_path(working_directory):
    path = str(working_directory / "corpus.txt")
    assert replace_corpus({}, path)["corpus"]["path"] == [path]
    harness.run(CONFIG, out="run")
    model = LanguageModel.load("run", plugin_directories=str(working_directory))
    assert score_files(model, path) == score_files(model, [path])
    assert list(tokenize_files(model, path)) == list(tokenize_files(model, [path]))
    write_file("texts.jsonl", '{"text": "a text"}\n')
    score_files(model, "texts.jsonl", out="scored.jsonl")
    assert (working_directory / "scored.jsonl").is_file()
