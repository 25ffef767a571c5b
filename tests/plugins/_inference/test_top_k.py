import numpy as np
import pytest

from harness.plugins._inference.top_k import list_top_k


@pytest.mark.parametrize("seed", range(30))
def test_top_k_matches_a_stable_sort(seed):
    generator = np.random.default_rng(seed)
    values = generator.integers(8 if seed % 2 else 1_000, size=generator.integers(1, 80)) / 8
    for k in (0, 1, 2, 7, len(values), len(values) + 1):
        assert list_top_k(values, k) == np.argsort(-values, stable=True)[:k].tolist()
