import numpy as np
import pytest

from harness.plugins._inference.sampling import Sampler, sample_token


def compute_weights(probabilities, temperature, top_k):
    top_k = top_k if temperature else 1
    weights = probabilities.copy()
    if top_k:
        weights[np.argsort(-weights, stable=True)[top_k:]] = 0
    return (weights / weights.max()) ** (1 / (temperature or 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("temperature", [0, 0.001, 0.7, 1, 5])
@pytest.mark.parametrize("top_k", [0, 3, 100])
def test_sampling_inverts_the_cdf(seed, temperature, top_k):
    generator = np.random.default_rng(seed)
    symbol_count = int(generator.integers(2, 30))
    distribution = generator.integers(0, 4, symbol_count + 1) / 64  # with ties, zeros and <unk>
    distribution[generator.integers(symbol_count)] = 1 / 16
    sampler = Sampler(1 / (temperature or 1), top_k if temperature else 1, symbol_count, -1, -1)

    weights = compute_weights(distribution[:-1], temperature, top_k)
    for uniform_sample in generator.random(100):
        expected = np.searchsorted(weights.cumsum(), uniform_sample * weights.sum(), "right")
        assert sample_token(sampler, distribution, uniform_sample) == expected
    for uniform_sample in (0.0, np.nextafter(1, 0)):
        assert weights[sample_token(sampler, distribution, uniform_sample)] > 0
