import hashlib
import json
from pathlib import Path

import pytest
from helpers import (
    PROGRAM_METHODS,
    TOKEN_STRINGS,
    copy_stored_files,
    learn_programs,
    save_shard,
    write_activations,
    write_file,
)

from harness import HarnessError
from harness.plugins.show import list_token_features, show_feature


def parse_examples(output):
    """Return the example lines under each heading."""
    sections = [section.split("\n  ") for section in output.split("\n\n")[-3:]]
    return {heading.partition(":")[0]: lines for heading, *lines in sections}


def replace_stored_programs(directory, change):
    """Edit the programs of a run, and update its record so that the checksum matches."""
    path = Path(directory, "programs.jsonl")
    programs = [change(json.loads(line)) for line in path.read_bytes().splitlines()]
    path.write_text("".join(json.dumps(program) + "\n" for program in programs))
    record = json.loads(Path(directory, "results.json").read_bytes())
    record["programs_sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    write_file(f"{directory}/results.json", json.dumps(record))


@pytest.mark.parametrize("method", PROGRAM_METHODS)
def test_example_counts_match_every_stored_score(method):
    write_activations()
    for program in learn_programs(f"programs.method={method}", out="out"):
        examples = parse_examples(show_feature("out", program["feature"], count=9_999))
        hit_count = sum(program[f"{s}_recall"] * program[f"{s}_firings"] for s in ("train", "test"))
        firing_count = program["train_firings"] + program["test_firings"]
        assert len(examples["hits"]) == round(hit_count)
        assert len(examples["misses"]) == firing_count - round(hit_count)


def test_command_prints_the_program_and_its_examples(run_cli, run_process):
    write_activations()
    learn_programs(out="out")
    output = run_cli("show", "out", 3).stdout
    assert "def predict" in output
    assert ["[[ The]]" in line for line in parse_examples(output)["hits"]] == [True] * 5
    assert "dead" in run_cli("show", "out", 16, status=2).stderr
    legacy_output = run_process("show", "out", 9, env={"PYTHONIOENCODING": "cp1252"}).stdout
    assert "\\ufffd#9" in legacy_output


@pytest.mark.parametrize("replaced", ["firings", "tokens", "vocabulary"])
def test_replaced_activations_are_refused(replaced):
    tokens, is_firing = write_activations()
    learn_programs(out="out")
    if replaced == "firings":
        write_activations(seed=1)
    elif replaced == "tokens":
        tokens[(tokens == 4) & ~is_firing[..., 3]] = 3
        save_shard("all.npz", tokens, is_firing)
    else:
        write_file("vocabulary.json", json.dumps([*TOKEN_STRINGS[-2::-1], "<bos>"]))
    with pytest.raises(HarnessError, match="changed after this run"):
        show_feature("out", 3)


@pytest.mark.parametrize("directory", ["programs-context-1", "programs-greedy-1"])
def test_released_programs_are_shown_with_examples(directory):
    copy_stored_files()
    for feature in range(7):
        assert parse_examples(show_feature(directory, feature))["hits"]


@pytest.mark.parametrize(
    "template",
    [
        "{call}\n{source}",
        "def predict(input_tokens):\n    {call}\n    return 0\n",
        "def predict(input_tokens):\n    fire = {{{call}}}\n    return 0\n",
        "def predict(input_tokens):\n    if last == {call}:\n        return 1\n",
    ],
)
def test_stored_source_is_never_executed(template, run_cli):
    pytest.importorskip("matplotlib", reason='pip install ".[report]"')
    copy_stored_files()

    def inject_call(program):
        source = template.format(call="open('executed', 'w')", source=program["source"])
        return program | {"source": source}

    replace_stored_programs("programs-context-1", inject_call)
    assert "not in the clause language" in show_feature("programs-context-1", 0)
    run_cli("report", "programs-context-1")
    assert not Path("executed").exists()


def test_examples_have_their_split_and_value():
    tokens, is_firing = write_activations()
    save_shard("all.npz", tokens, 2.5 * is_firing)
    learn_programs(out="out")
    examples = parse_examples(show_feature("out", 3, count=9_999))
    assert {tuple(line.split()[:2]) for line in examples["hits"]} == {
        ("train", "2.5"),
        ("test", "2.5"),
    }


def test_features_of_a_token_are_listed(run_cli):
    tokens, is_firing = write_activations()
    learn_programs(out="out")
    first, *_ = list_token_features("out", " The")
    expected = (3, is_firing[..., 3][tokens == 3].sum(), (tokens == 3).sum())
    assert (first["feature"], first["firings"], first["occurrences"]) == expected
    assert run_cli("show", "out", "--token", " The").stdout.split("\n")[1].startswith("3 ")
    assert "Did you mean ' The'" in run_cli("show", "out", "--token=The", status=2).stderr
