import json

import pytest
from helpers import copy_stored_files, learn_programs, run_cell, write_activations

from harness.plugins.compare import compare_runs
from harness.plugins.runs import list_runs


def test_stored_runs_can_be_listed_and_compared(run_cli):
    for depth in (1, 3):
        run_cli("run", "small.toml", "--set", f"model.depth={depth}")
    records = [run["record"] for run in json.loads(run_cli("runs", "--json").stdout)]
    first, second = json.loads(run_cli("compare", *records, "--json").stdout)
    assert second["differs"] == {"model.depth": 3}
    assert second["delta"] == pytest.approx(second["ppl"] - first["ppl"], abs=1e-5)


def test_runs_on_different_text_have_no_paired_change():
    run_cell(out="first")
    run_cell("split.tail=0.1", out="second")
    assert "delta" not in compare_runs("first", "second")[1]


def test_released_run_directories_can_be_listed_and_compared():
    copy_stored_files()
    assert [run["kind"] for run in list_runs(".")] == ["run", "programs", "programs"]
    first, second = compare_runs("run-1")
    assert second["delta"] == pytest.approx(second["ppl"] - first["ppl"], abs=1e-5)


def test_program_runs_are_paired_only_on_the_same_test_rows(run_cli):
    write_activations()
    learn_programs("programs.method=greedy", out="greedy")
    learn_programs(out="context")
    learn_programs("split.tail=0.5", out="other")
    first, second, third = compare_runs("greedy", "context", "other")
    assert second["delta"] == pytest.approx(second["mean_test_f1"] - first["mean_test_f1"])
    assert second["low"] < second["delta"] < second["high"]
    assert "delta" not in third
    assert "not comparable" in run_cli("compare", "greedy", "other").stdout
