import math

import numpy as np
import pytest
from helpers import fit_model, make_prose, run_cell, write_file
from reference import ReferenceCounts

from harness import Batch, TrainingData
from harness.plugins.explain import explain_prediction

DISCOUNT = ["model.gate=discount", "model.features=l"]


def discount_counts(counts, small_discount, large_discount):
    kept = {y: n - (small_discount if n == 1 else 2 * large_discount) for y, n in counts.items()}
    return {token: count / sum(kept.values()) for token, count in kept.items()}


def test_probabilities_follow_the_formula_and_the_coefficients():
    language_model = fit_model(*DISCOUNT)
    vocab_size = language_model.vocabulary.size
    reference = ReferenceCounts(language_model.counts.text.tokens.tolist(), vocab_size, 3, ())
    value_theta = language_model.coefficients()["value_theta"]
    text = language_model.encode("Zz " + make_prose(60, 1))
    tokens = text.tokens.tolist()
    expected = []
    for position in text.find_target_positions():
        probability = 1 / vocab_size
        for context in [(), *reference.list_counted_contexts(tokens, position)]:
            counts = reference.next_counts[context]
            continuations = {y: len(items) for y, items in reference.predecessors[context].items()}
            small, large, *_ = language_model.get_model().state["discounts"][len(context)]
            own_counts = (counts if len(context) == 3 else continuations).values()
            removed = sum(small if count == 1 else large for count in own_counts)
            columns = {
                "kneser_ney_trust": math.log((sum(own_counts) - removed) / removed),
                "kneser_ney_discount_1": math.log(small / (1 - small)),
                "kneser_ney_discount_2": math.log(large / (2 - large)),
                "l": len(context) / 3,
                "ln_mass": math.log(sum(counts.values())),
                "ln_types": math.log(len(counts)),
                "ln_continuation_mass": math.log(sum(continuations.values())),
                "singleton_types": list(counts.values()).count(1) / len(counts),
                "continuation_singleton_types": list(continuations.values()).count(1) / len(counts),
                "has_one_type": len(counts) == 1,
                "at_depth_0": len(context) == 0,
                "at_depth_1": len(context) == 1,
                "at_max_depth": len(context) == 3,
                "bias": 1,
            }
            logits = [
                sum(theta[name] * columns[name] for name in theta) for theta in value_theta.values()
            ]
            trust, share, *discounts = (1 / (1 + math.exp(-logit)) for logit in logits)
            by_count = discount_counts(counts, *discounts[:2]).get(tokens[position], 0)
            by_type = discount_counts(continuations, *discounts[2:]).get(tokens[position], 0)
            mixture = share * by_count + (1 - share) * by_type
            probability = trust * mixture + (1 - trust) * probability
        expected.append(math.log(probability))
    assert language_model.log_probs(text) == pytest.approx(expected, abs=1e-6)


def test_gradient_matches_finite_differences():
    write_file("corpus.txt", make_prose(400))  # so that some counts are 1
    language_model = fit_model(*DISCOUNT)
    text = language_model.encode(make_prose(300, 1))
    batch = Batch(language_model.counts, text, text.find_target_positions(), 3)
    training = TrainingData(language_model.counts, [batch], [])
    objective = language_model.get_model().make_objective(training)
    point = np.random.default_rng(0).normal(0, 0.3, math.prod(objective.shape))
    _, gradient = objective.evaluate(point)
    slopes = [
        (objective.evaluate(point + step)[0] - objective.evaluate(point - step)[0]) / 2e-5
        for step in 1e-5 * np.eye(len(point))
    ]
    assert gradient == pytest.approx(slopes, abs=1e-7)


def test_gate_beats_kneser_ney_on_prose():
    corpus = ["corpus={builtin='python-docs'}", "split={ratio=0.1,chunks=20}"]
    result = run_cell(*corpus, "model.gate=discount", "model.depth=6")
    assert result["versus_baselines"]["kneser_ney"]["high"] < 0
    assert not [note for note in result["notes"] if note.startswith("discount")]


def test_explain_gives_the_values_at_each_depth():
    explanation = explain_prediction(fit_model(*DISCOUNT), "The cat")
    values = explanation["gate_values"]
    assert values["trust"][1:] == pytest.approx([item["trust"] for item in explanation["depths"]])
    assert max(values["discount_1"]) < 1
