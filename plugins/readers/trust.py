"""Reads a gate's config as if it were an SAE, whose features are "the gate trusts depth d"."""

from functools import partial
from pathlib import Path

import numpy as np

from harness import HarnessError, RunComponents, load_cells, plugin

from .._activations.recording import FiringChunk, Recording, Shard, TokenBlock

ROW_LENGTH = 128


@plugin("reader")
class TrustReader:
    """Fits the config's last cell, and records its trust over the held-out text.

    The value at a token is the trust in the context that ends with that token.
    """

    def accepts_file(self, path: Path) -> bool:
        return path.suffix == ".toml" and b"[corpus]" in path.read_bytes()

    def open_files(self, paths: list[Path]) -> Recording:
        path = paths[0]
        config = load_cells(path)[-1].config
        components = RunComponents(config)
        if "gate" not in components.models:
            raise HarnessError(f'{path} has model.gate = "none", so it has no trust to explain')
        corpus = components.read_corpus()
        experiment = components.recipe(corpus, components.depth)
        components.fit_models(experiment)

        text = corpus.heldout
        positions = text.find_target_positions()
        positions = positions[text.is_target(text.tokens[positions + 1])]
        positions = positions[: len(positions) // ROW_LENGTH * ROW_LENGTH]
        batches = experiment.counts.make_batches(text, positions + 1, components.depth)
        trust = np.hstack([components.models["gate"].compute_trust(batch) for batch in batches]).T
        indices, features = np.nonzero(~np.isnan(trust))
        chunk = FiringChunk(indices, features, trust[indices, features])
        depths = range(1, components.depth + 1)
        return Recording(
            blocks=[TokenBlock(path, text.tokens[positions].reshape(-1, ROW_LENGTH))],
            shards=[Shard(path, 0, read_chunks=partial(list, [chunk]))],
            feature_count=components.depth,
            vocabulary=text.vocabulary.list_spellings(),
            labels=tuple(f"the gate trusts depth {depth}" for depth in depths),
        )
