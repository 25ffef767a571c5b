import numpy as np
import pytest
from helpers import compute_perplexity, fit_model, make_prose, write_file
from reference import ReferenceCounts

import harness
from harness import Batch, LinearObjective


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize("train_length", [150, 2_000])
def test_backoff_chains_match_the_reference_with_both_backends(unit, train_length):
    language_model = fit_model(
        f"corpus.unit={unit}",
        f"split.ranges=[[{train_length},6000]]",
        "model.baselines=['kneser_ney','witten_bell']",
    )
    counts = language_model.counts
    reference = ReferenceCounts(counts.text.tokens.tolist(), language_model.vocabulary.size, 3)
    text = language_model.encode([make_prose(120, 1), "Zebra " + make_prose(60, 2)])
    tokens = text.tokens.tolist()
    theta = language_model.coefficients()["theta"]

    def compute_witten_bell(position):
        *_, context = [(), *reference.list_counted_contexts(tokens, position)]
        return reference.compute_witten_bell(context, tokens[position])

    formulas = {
        "gate": lambda position: reference.compute_linear_gate(theta, tokens, position),
        "kneser_ney": lambda position: reference.compute_kneser_ney(tokens, position),
        "witten_bell": compute_witten_bell,
    }
    batch = Batch(counts, text, text.find_target_positions(), 3)
    for name, formula in formulas.items():
        model = language_model.get_model(name)
        expected = np.log([formula(position) for position in batch.positions])
        assert model.compute_log_probs(batch) == pytest.approx(expected)
        assert language_model.get_backend(name).name == "automaton"
        assert language_model.log_probs(text, name) == pytest.approx(expected)


def test_both_backends_agree_below_the_float64_range():
    write_file("corpus.txt", "b" + "a" * 500)
    language_model = fit_model("model.depth=64", "model.features=[]")
    gate = language_model.get_model()
    gate.state["theta"] = np.array([25.0])
    text = language_model.encode("a" * 64 + "b")
    batch = Batch(language_model.counts, text, text.find_target_positions(), 64)
    root_probability = batch.table.forward.root[batch.targets[-1]]
    expected = pytest.approx(np.log(root_probability) - 64 * 25, rel=1e-6)
    assert gate.compute_log_probs(batch)[-1] == expected
    assert language_model.get_backend().name == "automaton"
    assert language_model.log_probs(text)[-1] == expected
    for improbable_text in ("a" * 64 + "b", ("a" * 15 + "b") * 5):
        total = language_model.log_probs(improbable_text).sum()
        assert total < np.log(np.finfo(float).tiny)
        assert language_model.score_texts([improbable_text, "a"])[0] == pytest.approx(total)


def test_gradient_matches_finite_differences():
    language_model = fit_model()
    text = language_model.encode(make_prose(300, 1))
    batch = Batch(language_model.counts, text, text.find_target_positions(), 3)
    objective = LinearObjective(language_model.components.features, [batch])
    theta = language_model.get_model().state["theta"] + 0.1  # away from the optimum
    _, gradient = objective.evaluate(theta)
    step = 1e-6
    for index, direction in enumerate(np.eye(len(theta))):
        upper_loss, _ = objective.evaluate(theta + step * direction)
        lower_loss, _ = objective.evaluate(theta - step * direction)
        assert (upper_loss - lower_loss) / (2 * step) == pytest.approx(gradient[index], abs=1e-8)


def test_default_fit_converges_without_the_validation_positions():
    [cell] = harness.load_cells("small.toml")
    components = harness.RunComponents(cell.config)
    experiment = harness.Experiment(harness.read_corpus(cell.config["corpus"], {}), 3)
    training = experiment.prepare_training(3, cell.config["fit"])
    components.fit_models(experiment, training)
    objective = LinearObjective(components.features, training.fit)
    _, gradient = objective.evaluate(components.models["gate"].state["theta"])
    assert np.abs(gradient).max() < 2e-3
    fit_positions = {index for batch in training.fit for index in batch.fold.list_indices()}
    valid_positions = {index for batch in training.valid for index in batch.fold.list_indices()}
    valid_positions.remove(0)
    assert valid_positions
    assert fit_positions.isdisjoint(valid_positions)


def test_depth_64_predicts_repeated_text():
    write_file("corpus.txt", make_prose(200) * 50 + "!")
    assert compute_perplexity("model.depth=64") < 1.5
