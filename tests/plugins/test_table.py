import csv
import io
import json
import statistics

import pytest
from helpers import MLP, copy_stored_files, run_cell

import harness
from harness.plugins.table import format_records, tabulate_runs


def test_records_have_real_names_and_only_the_keys_that_differ():
    first = run_cell(out="a")
    run_cell(*MLP, "model.depth=2", out="b")
    records = tabulate_runs("a", "b")
    assert [record["model"] for record in records] == ["linear", "mlp"]
    assert {key for key in records[0] if "." in key} == {"model.depth"}
    assert records[0]["valid_ppl"] == first["valid"]["gate"]["ppl"]
    assert records[0]["heldout_ppl"] == first["heldout"]["gate"]["ppl"]
    names = [record["model"] for record in tabulate_runs("a", baselines=True)]
    assert names == ["linear", "unigram", "witten_bell", "kneser_ney"]


def test_seeds_become_a_mean_and_a_deviation(run_cli):
    options = [f"--set={override}" for override in [*MLP, "grid={fit.seed=[0,1,2]}"]]
    output = run_cli("run", "small.toml", *options, "--out=out").stdout
    results = harness.run("small.toml", [*MLP, "grid={fit.seed=[0,1,2]}"])
    perplexities = [result["heldout"]["gate"]["ppl"] for result in results]
    mean = statistics.mean(perplexities)
    deviation = statistics.stdev(perplexities)
    assert f"{mean:.3f} +- {deviation:.3f}" in output
    [record] = json.loads(run_cli("table", "out", "--json").stdout)
    assert (record["heldout_ppl"], record["heldout_sd"]) == pytest.approx((mean, deviation))
    assert record["seeds"] == 3


def test_released_run_is_tabulated():
    copy_stored_files()
    assert [record["model.features"] for record in tabulate_runs("run-1")] == ["r", "r h"]


def test_users_text_stays_text():
    records = [{"run": "=a|b_c\n\\input{x} & <i>5%", "valid_ppl": 1.23456, "x.rate": 1e-05}]
    assert format_records(records, "markdown").splitlines()[2] == (
        r"| =a\|b_c \\input{x} \& \<i\>5% | 1.235 | 1e-05 |"
    )
    assert format_records(records, "latex").splitlines()[4] == (
        r"=a\textbar{}b\_c \textbackslash{}input\{x\} \& \textless{}i\textgreater{}5\% "
        r"& 1.235 & 1e-05 \\"
    )
    _, row = csv.reader(io.StringIO(format_records(records, "csv")))
    assert row == ["'" + records[0]["run"], "1.23456", "1e-05"]
