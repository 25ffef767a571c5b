import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from helpers import MLP, TREE, TWO_FILES, write_feature, write_file

import harness
from harness import plugin
from harness.plugins._ablation.trials import resolve_validation_config, shrink_config
from harness.plugins._ablation.verdicts import SeedSpread, estimate_change, estimate_seed_spread
from harness.plugins._tree.examples import Examples
from harness.plugins.ablate import ablate

NOISE = "return np.sin(contexts.tokens @ [1, 131, 17161] * 12.9898 + {seed}) * 43758.5 % 1"


def test_ablate_covers_every_feature_and_skips_a_broken_unused_one(run_cli):
    write_feature("broken", "return 1 / 0")
    features = "--set=model.features=['r','suffix_stats']"
    process = run_cli("ablate", "small.toml", features, "--columns", "--json")
    changes = {row["name"]: row["change"] for row in json.loads(process.stdout)["rows"]}
    for name in ("r", "suffix_stats", "suffix_stats.suffix_kl_gain"):
        assert changes[name] == "left out"
    assert changes["branching"] == "added"
    assert "broken" not in changes
    assert "broken.py" in process.stderr
    assert "broken.py" in run_cli("ablate", "small.toml", "--try", "broken", status=2).stderr


def test_verdicts_depend_only_on_validation():
    write_file("corpus.txt", topics["specialnames"])

    def compute_rows(heldout_text):
        write_file("heldout.txt", heldout_text)
        return ablate("small.toml", [TWO_FILES, "model.features=r"], ["r", "l"])["rows"]

    rows = compute_rows("one text")
    assert compute_rows("and quite another") == rows
    [removal] = (row for row in rows if row["name"] == "r")
    assert removal["verdict"] == "helps"
    assert 0 < removal["low"] < removal["delta"] < removal["high"]


def test_views_can_be_ablated():
    rows = ablate("small.toml", [*MLP, "model.views=skips"], ["skips.2_3", "word"])["rows"]
    trials = {(row["name"], row["kind"], row["change"]) for row in rows}
    assert trials == {("skips.2_3", "view", "left out"), ("word", "view", "added")}


@pytest.mark.slow
def test_noise_rarely_gets_a_verdict():
    names = [f"noise{seed}" for seed in range(60)]
    for seed, name in enumerate(names):
        write_feature(name, NOISE.format(seed=seed))
    rows = ablate("small.toml", ["corpus={builtin='python-docs'}"], names)["rows"]
    assert sum(row["verdict"] != "can't tell" for row in rows) <= 1


def test_only_random_training_is_repeated():
    assert ablate("small.toml", only=["r"])["seeds"] == [0]
    record = ablate("small.toml", [*MLP, "fit.seed=4"], ["r"])
    assert record["seeds"] == [4, 5, 6]
    assert record["rows"][0]["high"] - record["rows"][0]["delta"] > record["seed_deviation"] > 0


def test_constant_feature_does_not_change_a_network():
    write_feature("zero", "return np.zeros(len(contexts))")
    [row] = ablate("small.toml", MLP, ["zero"])["rows"]
    assert (row["delta"], row["verdict"]) == (0, "can't tell")


def test_functions_can_be_tried():
    def parity(contexts):
        return contexts.mass % 2

    @plugin("view")
    def halves(text):
        return text.tokens // 2

    rows = ablate("small.toml", MLP, [parity, halves])["rows"]
    assert {(row["name"], row["kind"]) for row in rows} == {
        ("parity", "feature"),
        ("halves", "view"),
    }


def test_intervals_cover_the_spread_between_seeds():
    """Each fit shifts all losses alike, which a bootstrap over the text cannot see."""
    generator = np.random.default_rng(0)
    losses = generator.exponential(size=500)
    verdicts = []
    for _ in range(300):
        base, changed = losses + generator.normal(0, 0.01, (2, 3, 1))
        change = estimate_change(base, changed, estimate_seed_spread([base, changed]))
        verdicts.append(change.get_verdict(is_addition=True) != "can't tell")
    assert 0.015 < np.mean(verdicts) < 0.08


def test_intervals_widen_with_the_number_of_rows():
    base, changed = np.random.default_rng(0).exponential(size=(2, 1, 5_000))
    single, joint = (estimate_change(base, changed, SeedSpread(0, 1), count) for count in (1, 10))
    t_ratio = 2.940 / 2.010  # the two-sided 0.5% and 5% points of t with 49 degrees of freedom
    assert (joint.high - joint.low) / (single.high - single.low) == pytest.approx(t_ratio, rel=0.03)


def test_masked_fits_equal_ordinary_fits_of_the_quick_config():
    source = "import harness\n@harness.plugin('view')\ndef view(text): return text.tokens / 9"
    write_file("plugins/value.py", source)
    for name in ("first", "second"):  # their columns have one name
        write_feature(
            name, f"return {{'same': contexts.mass % {len(name)}, 'n{name}': contexts.types}}"
        )
    overrides = [
        "model={gate='tree', depth=3, adaptive=true, features=['r','l'], views=['skips','topic']}",
        "tree={ensemble=2, epochs=1}",
    ]
    names = ["r", "first", "second", "skips.2_3", "topic", "value", "word", "triggers", "match"]
    quick = ablate("small.toml", overrides, names, seeds=2)
    assert quick["quick"]["tree.ensemble"] == 1
    assert quick["quick"]["tree.hidden"] == [32, 16]
    overrides += [f"{key}={value}" for key, value in quick["quick"].items()]
    full = ablate("small.toml", overrides, names, seeds=2, full=True)
    assert full["quick"] == {}
    assert quick["valid"] == pytest.approx(full["valid"])
    assert quick["rows"] == [pytest.approx(row, abs=1e-5) for row in full["rows"]]


@pytest.mark.parametrize(("token_count", "expected"), [(5_000, 4), (400_000, 2), (900_000, 1)])
def test_each_quick_fit_tree_is_built_from_most_of_train(token_count, expected):
    config = {"corpus": {"text": "a", "unit": "word"}, "model": {"gate": "tree"}}
    quick_config, _ = shrink_config(resolve_validation_config(config), token_count)
    assert quick_config["tree"]["fit_trees"] == expected


def test_quick_fits_are_labelled_and_the_base_fits_are_reused(run_cli, monkeypatch):
    seeds = []
    train_network = Examples.train_network

    def record_seed(self, options, seed):
        seeds.append(seed)
        return train_network(self, options, seed)

    def try_view(*options):
        seeds.clear()
        arguments = ["--set=model.gate=tree", "--set=model.features=mine", "--try=match", *options]
        return run_cli("ablate", "small.toml", *arguments).stdout

    monkeypatch.setattr(Examples, "train_network", record_seed)
    write_feature("mine", "import os\nreturn contexts.mass % int(os.environ['MODULUS'])")
    monkeypatch.setenv("MODULUS", "2")
    output = try_view()
    assert "quick fits" in output
    assert "match (adaptive)" in output
    assert len(seeds) == 6
    assert try_view() == output
    assert len(seeds) == 3
    monkeypatch.setenv("MODULUS", "3")
    assert try_view() != output
    assert len(seeds) == 6
    assert "quick fits" not in try_view("--full", "--seeds=2")


def test_static_model_is_made_adaptive_only_by_name():
    def list_names(*overrides):
        config = harness.read_config("small.toml", [*TREE, "fit.max_positions=500", *overrides])
        return {row["name"] for row in ablate(config, seeds=2)["rows"]}

    assert list_names("model.adaptive=true") - list_names() == {"match"}
