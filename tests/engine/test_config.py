import pytest
from helpers import ROOT, compute_perplexity, make_prose, write_file

import harness
from harness import HarnessError, load_cells

NEURAL_CONFIG = ROOT / "configs" / "neural.toml"


def list_values(cells, table, key):
    return [cell.config[table][key] for cell in cells]


def test_paths_are_relative_to_the_config_and_overrides_to_the_working_directory():
    write_file("deep/corpus.txt", make_prose(3_000))
    write_file("deep/c.toml", '\ufeff[corpus]\npath = "corpus.txt"\n[grid]\nmodel.depth = [1, 2]\n')
    results = harness.run("deep/c.toml")
    assert [result["heldout"]["gate"]["positions"] for result in results] == [150, 150]
    [result] = harness.run("deep/c.toml", ["corpus.path=corpus.txt", "model.depth=3"])
    assert result["heldout"]["gate"]["ppl"] == compute_perplexity()


def test_override_applies_to_each_table_of_a_whole_table_axis():
    cells = load_cells(NEURAL_CONFIG, ["neural.steps=50"])
    assert list_values(cells, "neural", "steps") == [50] * 4
    assert list_values(cells, "neural", "sidecar") == [0, 0.2, 1, 0]


def test_override_merges_the_tables_that_it_makes_equal():
    cells = load_cells(NEURAL_CONFIG, ["neural.sidecar=0.5"])
    assert list_values(cells, "neural", "sidecar") == [0.5, 0.5]
    assert list_values(cells, "neural", "residual") == [False, True]


@pytest.mark.parametrize("override", ["model.depth=5", 'model."depth"=5', "model={depth=5}"])
@pytest.mark.parametrize("axis", ['"model.depth" = [1, 2]', "model = [{depth=1}, {depth=2}]"])
def test_override_takes_precedence_over_the_grid(override, axis):
    write_file("grid.toml", f'[corpus]\npath = "corpus.txt"\n[grid]\n{axis}\n')
    assert list_values(load_cells("grid.toml", [override]), "model", "depth") == [5]


def test_table_override_keeps_the_axes_of_keys_that_it_does_not_set():
    cells = load_cells("small.toml", ["grid={'fit.seed'=[1,2]}", "fit={block=10}"])
    assert list_values(cells, "fit", "seed") == [1, 2]


def test_override_applies_to_a_table_axis_that_is_set_later():
    cells = load_cells("small.toml", ["fit.seed=7", "grid.fit=[{block=10},{block=20}]"])
    assert list_values(cells, "fit", "seed") == [7, 7]


def test_key_axis_takes_precedence_over_a_table_axis_in_any_order():
    cells = load_cells("small.toml", ["grid={'fit.seed'=[1,2],fit=[{block=10}]}"])
    assert list_values(cells, "fit", "seed") == [1, 2]
    assert list_values(cells, "fit", "block") == [10, 10]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dept=3", "Did you mean 'model.depth'"),
        ("fit.depth=3", "Did you mean 'model.depth'"),
        ("modle.depth=3", "Did you mean 'model'"),
        ("model.features=['entropy_dleta']", "Did you mean 'entropy_delta'"),
        ("model.features=suffix_stats.kl_gain", "Did you mean 'suffix_stats.suffix_kl_gain'"),
        ("model.baselines=kneserney", "Did you mean 'kneser_ney'"),
        ("model.baselines=none", "unknown model 'none'"),
        ("model.gate=liner", "Did you mean 'linear'"),
        ("mlp.epoch=1", "Did you mean 'mlp.epochs'"),
        ("fit.recipe=publish", "Did you mean 'published'"),
        ("corpus.unit=words", "Did you mean 'word'"),
        ("model.depth=65", "model.depth must be from 0 to 64"),
        ("model.depth=true", "model.depth must be of type int"),
        ("model.adaptive=1", "model.adaptive must be of type bool"),
        ("model.views=word", "linear gate does not support model.views"),
        ("model.adaptive=true", "linear gate does not support model.adaptive"),
        ("model.features=[r]", "not TOML"),
        ("depth=3", "must be a table"),
        ("grid.model.depth=3", "must be a list"),
        (f"grid.fit.seed={list(range(1001))}", "1,001 cells"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_config_raises_a_clear_error(override, message):
    with pytest.raises(HarnessError, match=message):
        harness.run("small.toml", [override])
