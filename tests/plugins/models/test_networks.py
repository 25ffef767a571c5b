import random
from functools import partial

import numpy as np
import pytest
from helpers import (
    FLOAT32_TOLERANCE,
    MLP,
    PRODUCT,
    TREE,
    compute_perplexity,
    fit_model,
    make_prose,
    write_file,
)

from harness import Batch, TrainingData
from harness.plugins._network.count_sources import ADAPTIVE_WINDOW
from harness.plugins._network.layers import Network
from harness.plugins._network.training import compute_learning_rate
from harness.plugins._network.whitening import DAMPING, Whitening


def test_whitening_decorrelates_inputs_and_transposes_gradients():
    generator = np.random.default_rng(0)
    sample = (3 + generator.normal(size=(8, 8)) @ generator.normal(size=(8, 500))).astype("f")
    [layer] = Network([8, 8]).layers
    whitening = Whitening(layer, sample)
    identity = np.append(np.eye(8), np.zeros(8)).astype("f")
    weights, biases = layer.get_arrays(whitening.convert_parameters(identity))
    outputs = weights @ sample + biases
    assert outputs.mean(axis=1) == pytest.approx(0, abs=1e-4)
    damped_covariance = np.cov(outputs, bias=True) + DAMPING * weights @ weights.T
    assert damped_covariance == pytest.approx(np.eye(8), abs=1e-3)

    direction, gradient = generator.normal(size=(2, 72)).astype("f")
    expected = gradient @ whitening.convert_parameters(direction)
    whitening.convert_gradient(gradient)
    assert gradient @ direction == pytest.approx(expected, rel=1e-3)


def test_learning_rate_warms_up_and_decays():
    rates = [compute_learning_rate(2.0, step, 1_000) for step in (3, 15, 501, 1_000)]
    assert rates == pytest.approx([0.2, 1.0, 1.0, 0.002])


@pytest.mark.parametrize("name", ["mixture", "product", "network"])
def test_gradient_matches_finite_differences(name):
    language_model = fit_model(*{"mixture": MLP, "product": PRODUCT, "network": TREE}[name])
    model = language_model.get_model()
    text = language_model.encode(make_prose(300, 1))
    batch = Batch(language_model.counts, text, text.find_target_positions(), 3)
    if name == "product":
        compute_loss = partial(model.compute_product_loss, model.build_candidates(batch))
    elif name == "network":
        training = TrainingData(language_model.counts, [batch], [])
        decisions, _ = fit_model(*TREE).get_model().collect_examples(training)
        network = decisions.make_network(model.options["hidden"])

        def compute_loss(*arguments):
            return -decisions.compute_log_probs(network, *arguments).sum(dtype=float)
    else:
        compute_loss = partial(model.compute_mixture_loss, model.compute_inputs(batch))
    noise = np.random.default_rng(0).normal(0, 0.1, len(model.state[name]))
    parameters = model.state[name] + noise.astype(np.float32)
    examples = np.arange(256)
    gradient = np.zeros_like(parameters)
    compute_loss(parameters, examples, gradient)

    step = 1e-3
    for indices in np.array_split(np.arange(len(parameters)), 24):
        direction = np.zeros_like(parameters)
        direction[indices] = gradient[indices] / (np.linalg.norm(gradient[indices]) or 1)
        upper_loss = compute_loss(parameters + step * direction, examples, None)
        lower_loss = compute_loss(parameters - step * direction, examples, None)
        slope = (upper_loss - lower_loss) / (2 * step)
        assert slope == pytest.approx(gradient @ direction, rel=0.03, abs=0.03)


def test_cross_fitting_keeps_the_product_stable():
    write_file("corpus.txt", "".join(random.Random(0).choices("abcdefgh", k=20_000)))
    gate = [*PRODUCT, "model.depth=6", "product.mixture_rate=0.05"]
    assert compute_perplexity(*gate) < 8.3
    assert compute_perplexity(*gate, "fit.recipe=leaky") > 8.5


def test_adaptive_counts_learn_from_the_scored_text_and_are_labelled(run_cli):
    generator = random.Random(0)
    phrases = ["".join(generator.choices("abcdefgh", k=25)) for _ in range(400)]
    write_file("corpus.txt", "".join(phrase * 4 for phrase in phrases))
    gate = ["model.gate=mlp", "mlp.rate=0.02"]
    assert compute_perplexity(*gate, "model.adaptive=true") < 0.6 * compute_perplexity(*gate)
    process = run_cli("run", "small.toml", "--set=model.gate=mlp", "--set=model.adaptive=true")
    assert "mlp (adaptive)" in process.stdout


@pytest.mark.parametrize("gate", [MLP, TREE], ids=["mlp", "tree"])
def test_adaptive_log_probs_are_independent_of_batch_offset(gate):
    language_model = fit_model(*gate, "model.adaptive=true")
    text = language_model.encode(make_prose(2 * ADAPTIVE_WINDOW + 100, 1))
    late_batch = Batch(language_model.counts, text, text.find_target_positions()[-200:], 3)
    actual = language_model.get_model().compute_log_probs(late_batch)
    assert actual == pytest.approx(language_model.log_probs(text)[-200:], abs=FLOAT32_TOLERANCE)
