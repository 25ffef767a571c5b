from pydoc_data.topics import topics

import numpy as np
import pytest
from helpers import fit_model, for_each_gate, get_shared_model, write_file

from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel


@pytest.mark.parametrize("unit", ["char", "byte", "word"])
def test_generation_is_seeded_and_equal_for_both_backends(unit, run_cli):
    fit_model(f"corpus.unit={unit}").save("model.bin")
    language_model = LanguageModel.load("model.bin", backend="automaton")
    options = {"length": 60, "temperature": 0.8, "top_k": 4}
    tokens = generate(language_model, "The", **options).tolist()
    assert len(tokens) == 60
    assert generate(language_model, "The", seed=1, **options).tolist() != tokens

    arguments = ["--prompt=The", "--length=60", "--temperature=0.8", "--top-k=4"]
    prompt = "The " if unit == "word" else "The"
    output = run_cli("generate", "model.bin", *arguments).stdout
    assert output == prompt + language_model.decode(tokens) + "\n"

    trie_model = LanguageModel.load("model.bin", backend="trie")
    assert generate(trie_model, "The", **options).tolist() == tokens


@for_each_gate
@pytest.mark.parametrize("unit", ["char", "word"])
def test_each_token_inverts_the_cdf_of_its_distribution(gate, unit):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    tokens = generate(language_model, length=30, seed=4)
    for index, uniform_sample in enumerate(np.random.default_rng(4).random(30)):
        distribution = language_model.next_distribution(language_model.decode(tokens[:index]))
        cdf = distribution[:-1].cumsum()
        assert tokens[index] == np.searchsorted(cdf, uniform_sample * cdf[-1])


def test_samples_follow_the_distribution():
    language_model = fit_model()
    weights = language_model.next_distribution("the ")[:-1] ** 2
    weights[np.argsort(weights)[:-3]] = 0
    samples = [generate(language_model, "the ", 1, seed, 0.5, 3)[0] for seed in range(2_000)]
    frequencies = np.bincount(samples, minlength=len(weights)) / len(samples)
    assert frequencies == pytest.approx(weights / weights.sum(), abs=0.03)
    assert generate(language_model, "the ", 1, temperature=0)[0] == weights.argmax()


@pytest.mark.parametrize("gate", ["linear", "discount", "kneser_ney"])
@pytest.mark.parametrize("max_length", [1, 4])
@pytest.mark.parametrize("unit", ["char", "word"])
def test_automaton_of_the_shorter_contexts_gives_the_same_text(gate, max_length, unit, monkeypatch):
    write_file("corpus.txt", topics["assignment"])
    overrides = [f"model.gate={gate}", "model.depth=9", f"corpus.unit={unit}"]
    expected = generate(LanguageModel.fit("small.toml", overrides, "automaton"), length=100)
    monkeypatch.setattr("harness.plugins.generate.MAX_PRECOMPUTED_LENGTH", max_length)
    assert generate(fit_model(*overrides), length=100).tolist() == expected.tolist()
