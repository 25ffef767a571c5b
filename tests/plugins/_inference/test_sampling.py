import numpy as np
import pytest

from harness.plugins._inference.sampling import Sampler, SparseDistribution, sample_token


def compute_weights(probabilities, temperature, top_k):
    top_k = top_k if temperature else 1
    weights = probabilities.copy()
    if top_k:
        weights[np.argsort(-weights, stable=True)[top_k:]] = 0
    return (weights / weights.max()) ** (1 / (temperature or 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("temperature", [0, 0.001, 0.7, 1, 5])
@pytest.mark.parametrize("top_k", [0, 3, 100])
def test_sparse_sampling_inverts_the_dense_cdf(seed, temperature, top_k):
    generator = np.random.default_rng(seed)
    symbol_count = int(generator.integers(2, 30))
    root = generator.integers(0, 4, symbol_count + 1) / 64  # has ties, zeros and an unknown token
    root[generator.integers(symbol_count)] = 1 / 16
    tokens = np.flatnonzero(generator.random(len(root)) < seed / 9).astype(np.int32)
    dense = root / 4
    dense[tokens] += generator.integers(0, 3, len(tokens)) / 128
    distribution = SparseDistribution(tokens, dense[tokens], 1 / 4)
    sampler = Sampler.build(root[:-1], temperature, top_k, -1, len(root))

    weights = compute_weights(dense[:-1], temperature, top_k)
    for uniform_sample in generator.random(100):
        expected = np.searchsorted(weights.cumsum(), uniform_sample * weights.sum(), "right")
        assert sample_token(sampler, distribution, uniform_sample) == expected
    for uniform_sample in (0.0, np.nextafter(1, 0)):
        assert weights[sample_token(sampler, distribution, uniform_sample)] > 0
