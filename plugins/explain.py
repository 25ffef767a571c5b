"""For one context: each depth's counts, feature values and trust, and the resulting prediction."""

import math
from typing import Any

from harness import HarnessError

from ._inference.top_k import list_top_k
from .model import LanguageModel


def _find_token(language_model: LanguageModel, spelling: str) -> int:
    spellings = language_model.vocabulary.list_spellings()
    if spelling not in spellings:
        raise HarnessError(f"--token {spelling!r} is not one token of the model's vocabulary")
    return spellings.index(spelling)


def explain_prediction(
    language_model: LanguageModel,
    context: Any,
    top: int = 10,
    model: str | None = None,
    token: str | None = None,
) -> dict[str, Any]:
    """Return what `harness explain --json` prints. `top` limits each list of tokens.

    A gate may explain one next token further: `token`, or by default the most probable one.
    """
    selected_model = language_model.get_model(model)
    vocabulary = language_model.vocabulary
    spell = vocabulary.spell
    tokens = language_model.encode_prompt(context)
    batch = language_model.make_next_token_batch(tokens)
    [distribution] = selected_model.compute_distributions(batch)
    trust_by_depth = selected_model.compute_trust(batch)[:, 0].tolist()
    columns = language_model.components.features.compute_columns(batch)
    counts = batch.table.forward

    depths = []
    for depth, row in enumerate(batch.table.rows[1:, 0].tolist(), 1):
        if row < 0:
            break
        entries = slice(counts.csr.offsets[row], counts.csr.offsets[row + 1])
        next_tokens = counts.csr.tokens[entries]
        next_counts = counts.csr.counts[entries]
        top_indices = list_top_k(next_counts, top)
        trust = trust_by_depth[depth - 1]
        description = {
            "depth": depth,
            "context": vocabulary.get_unit().decode_excerpt(
                vocabulary.list_symbols(tokens[-depth:])
            ),
            "mass": int(counts.mass[row]),
            "types": int(counts.types[row]),
            "trust": None if math.isnan(trust) else trust,
            "counts": [[spell(next_tokens[i]), int(next_counts[i])] for i in top_indices],
            "features": {name: float(column[row - 1]) for name, column in columns.items()},
        }
        depths.append(description)

    predictions = [
        {"token": spell(token_id), "probability": float(distribution[token_id])}
        for token_id in list_top_k(distribution, top)
    ]
    explained_token = _find_token(language_model, token) if token else int(distribution.argmax())
    explanation = {"label": selected_model.label, "depths": depths, "predictions": predictions}
    return explanation | selected_model.explain_token(batch, explained_token)
