"""The properties that every gate must have."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FLOAT32_TOLERANCE,
    GATE_MARKS,
    GATES,
    MLP,
    PRODUCT,
    TREE,
    TWO_FILES,
    compute_perplexity,
    fit_model,
    for_each_gate,
    get_figures,
    get_shared_model,
    make_prose,
    make_set_options,
    run_cell,
    write_feature,
    write_file,
)

from harness import HarnessError

# On random text, the largest perplexity relative to the optimum. Witten-Bell trusts noise more.
MAX_RANDOM_TEXT_RATIO = dict.fromkeys(GATES, 1.03) | {"witten_bell": 1.04, "kneser_ney": 1.04}


@for_each_gate
@pytest.mark.parametrize("unit", ["char", "word"])
def test_distributions_are_proper_and_causal(gate, unit):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    tolerance = 1e-9 if language_model.get_model().get_chain() else FLOAT32_TOLERANCE
    prefix = "Zz " + make_prose(400, 1) + "\n"
    prefix_length = language_model.encode(prefix).target_count
    text = language_model.encode(prefix + make_prose(300, 2))
    positions = text.find_target_positions()
    distributions = language_model.distributions(text)
    assert distributions.min() > 0
    assert distributions.sum(axis=1) == pytest.approx(1, abs=1e-9)
    target_probabilities = distributions[np.arange(len(positions)), text.tokens[positions]]
    assert np.log(target_probabilities) == pytest.approx(
        language_model.log_probs(text), abs=tolerance
    )

    other_tokens = text.tokens.copy()
    later_positions = positions[prefix_length:]
    other_tokens[later_positions] = (other_tokens[later_positions] + 1) % text.vocabulary.size
    other_distributions = language_model.distributions(replace(text, tokens=other_tokens))
    shared = slice(prefix_length + 1)
    assert other_distributions[shared] == pytest.approx(distributions[shared], abs=1e-12)
    for index in range(5, prefix_length, 17):  # with no text at all after the context
        batch = language_model.make_next_token_batch(text.tokens[: positions[index]])
        [distribution] = language_model.get_model().compute_distributions(batch)
        assert distribution == pytest.approx(distributions[index], abs=tolerance)


@for_each_gate
def test_heldout_text_does_not_change_the_fit(gate):
    def fit_state(heldout_text):
        write_file("heldout.txt", heldout_text)
        return fit_model(*gate, TWO_FILES).get_model().state

    np.testing.assert_equal(fit_state(make_prose(300, 1)), fit_state("QQQ #%! other symbols"))


@pytest.mark.parametrize("name", [pytest.param(name, marks=GATE_MARKS[name]) for name in GATES])
def test_perplexity_of_random_text_is_close_to_its_alphabet_size(name):
    alphabet = "ab c\nD"
    Path("corpus.txt").write_text("".join(random.Random(0).choices(alphabet, k=30_000)))
    result = run_cell(*GATES[name], "split.tail=0.3")
    for part in ("valid", "heldout"):
        assert 0.998 < result[part]["gate"]["ppl"] / len(alphabet) < MAX_RANDOM_TEXT_RATIO[name]


@for_each_gate
@pytest.mark.parametrize(
    ("text", "max_perplexity"),
    [("a" * 500, 1.5), ("one two\nthree\nfour five six\nseven\n", 100)],
    ids=["constant", "tiny"],
)
def test_degenerate_corpora_have_bounded_scores(gate, text, max_perplexity):
    write_file("corpus.txt", text)
    assert 1 <= compute_perplexity(*gate) < max_perplexity


@pytest.mark.parametrize(
    "gate",
    [[], MLP, PRODUCT, TREE, GATES["discount"]],
    ids=["linear", "mlp", "product", "tree", "discount"],
)
def test_user_feature_reaches_every_learned_gate(gate):
    write_feature("mine", "return contexts.mass % 2")
    first = compute_perplexity(*gate, "model.features=['r','mine']")
    write_feature("mine", "return contexts.mass % 3")
    assert compute_perplexity(*gate, "model.features=['r','mine']") != first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "discount", "adaptive product", "adaptive tree"])
def test_results_are_independent_of_the_thread_count(run_process, name):
    write_file("corpus.txt", make_prose(250_000 if name in ("linear", "discount") else 20_000))

    def run_with_threads(thread_count):
        environment = {"NUMBA_NUM_THREADS": thread_count, "OPENBLAS_NUM_THREADS": thread_count}
        options = make_set_options(GATES[name])
        return json.loads(
            run_process("run", "small.toml", "--json", *options, env=environment).stdout
        )

    assert get_figures(run_with_threads("1")) == get_figures(run_with_threads("3"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "gate",
    [
        [],
        [*MLP, "model.views=skips"],
        GATES["discount"],
        [*TREE, "tree.fit_trees=0", "model.features=[]", "fit.max_positions=40000"],
    ],
    ids=["linear", "mlp", "discount", "tree"],
)
def test_large_vocabulary_is_learned(gate):
    """Each of 250,000 ids occurs, and the text ends in a cycle of period 1,000."""
    generator = np.random.default_rng(0)
    cycle = np.tile(generator.choice(250_000, 1_000, replace=False), 100)
    np.save("ids.npy", np.append(np.setdiff1d(np.arange(250_000), cycle), cycle))
    assert compute_perplexity("corpus={path='ids.npy',unit='ids'}", *gate) < 1.2


def test_product_gate_refuses_a_large_vocabulary():
    np.save("ids.npy", np.arange(20_000))
    with pytest.raises(HarnessError, match="limit is 10,000"):
        run_cell("corpus={path='ids.npy',unit='ids'}", *PRODUCT)


@for_each_gate
def test_depth_zero_gives_a_proper_distribution(gate):
    distributions = fit_model(*gate, "model.depth=0").distributions("The cat")
    assert distributions.sum(axis=1) == pytest.approx(1, abs=1e-5)
