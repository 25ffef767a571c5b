"""The report sections that run a saved model on a sample of held-out text."""

import math

import numpy as np

from harness import Array, Batch, Model

from .page import Page, render_html

CALIBRATION_BIN_COUNT = 10
MAX_DISPLAYED_BITS = 99
OPAQUE_SURPRISE_RATIO = 1.5  # relative to the bits of a uniform prediction
MAX_DEPTH_OPACITY = 0.8


def add_calibration(
    page: Page, confidence: Array, is_correct: Array, subject: str, caption: str
) -> None:
    """confidence, is_correct: [n] for the most probable `subject` of each prediction."""
    bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    masks = [bins == number for number in np.unique(bins)]
    rows = [[confidence[mask].mean(), is_correct[mask].mean(), mask.sum()] for mask in masks]
    explanation = (
        f"How often the most probable {subject} is right, in {len(bins):,} held-out cases."
    )
    page.add_section("Calibration", caption + explanation)
    page.add_csv("calibration", ["probability", "share right", "positions"], rows)
    mean_confidences, accuracies, _ = np.transpose(rows)
    with page.add_chart("Calibration") as axes:
        axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
        axes.plot(mean_confidences, accuracies, "o-", label="this model")
        axes.set(xlabel=f"probability of the most probable {subject}", ylabel="accuracy")


def _find_dominant_depths(trust: Array) -> Array:
    """Return [n]: the depth with the largest share of each prediction, from `trust` [depth, n]."""
    root_trust = np.ones((1, trust.shape[1]))
    weights = np.vstack([root_trust, np.nan_to_num(trust)])
    remaining_after_deeper = np.cumprod(1 - weights[:0:-1], axis=0)[::-1]
    return (weights * np.vstack([remaining_after_deeper, root_trust])).argmax(axis=0)


def add_passage(page: Page, model: Model, batch: Batch, caption: str) -> None:
    vocabulary = batch.text.vocabulary
    bits = np.minimum(-model.compute_log_probs(batch) / math.log(2), MAX_DISPLAYED_BITS).tolist()
    depths = _find_dominant_depths(model.compute_trust(batch)).tolist()
    rows = list(zip(map(vocabulary.spell, batch.targets), bits, depths, strict=True))
    explanation = "Darker is more surprising, or a longer context. Hover to see the values."
    page.add_section("Passage", caption + explanation)
    page.add_csv("passage", ["token", "bits", "depth trusted"], rows)

    opaque_bits = OPAQUE_SURPRISE_RATIO * math.log2(vocabulary.size + 1)
    spans = []
    for token, token_bits, depth in rows:
        surprise_opacity = min(1, token_bits / opaque_bits)
        depth_opacity = MAX_DEPTH_OPACITY * depth / max(1, batch.depth)
        separator = "" if token == "\n" else vocabulary.get_unit().separator
        span = render_html(
            t'<span style="--surprise:{surprise_opacity:.2f};--depth:{depth_opacity:.2f}" '
            t'title="{token_bits:.1f} bits, depth {depth}">{token}</span>{separator}'
        )
        spans.append(span)
    page.add_html(
        t'<div><input type="radio" name="colour" id="by-surprise" checked>'
        t'<label for="by-surprise">by surprise</label> '
        t'<input type="radio" name="colour" id="by-depth">'
        t'<label for="by-depth">by depth trusted</label><pre id="passage">{spans}</pre></div>'
    )
