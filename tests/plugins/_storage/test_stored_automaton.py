from pathlib import Path

import numpy as np
import pytest
from helpers import MLP, STORED, fit_model, make_prose

from harness import HarnessError
from harness.plugins._inference.automaton import BackoffAutomaton
from harness.plugins._storage.array_file import ArrayFile, write_array_file
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel

TEXT = "Zebra " + make_prose(300, 1)


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize("model", [None, "kneser_ney"])
def test_exported_automaton_is_used_without_being_built(unit, model, run_cli, monkeypatch):
    options = [f"--set=corpus.unit={unit}", *([f"--model={model}"] if model else [])]
    run_cli("export", "automaton", "small.toml", "--out=fast.bin", *options)
    fitted = fit_model(f"corpus.unit={unit}")
    expected_log_probs = fitted.log_probs(TEXT, model)
    expected_tokens = generate(fitted, length=40, model=model).tolist()

    monkeypatch.setattr("harness.plugins.model.build_automaton", None)
    monkeypatch.setattr("harness.plugins._inference.backends.get_memory_limit", lambda: 0)
    loaded = LanguageModel.load("fast.bin")
    assert loaded.get_backend(model).name == "automaton"
    assert loaded.get_backend("witten_bell").name == "trie"
    assert loaded.log_probs(TEXT, model) == pytest.approx(expected_log_probs)
    assert generate(loaded, length=40, model=model).tolist() == expected_tokens
    assert LanguageModel.load("fast.bin", backend="trie").get_backend(model).name == "trie"


def test_only_a_backoff_chain_has_an_automaton():
    with pytest.raises(HarnessError, match="mlp is not one"):
        fit_model(*MLP).save("fast.bin", automata=["gate"])
    assert not Path("fast.bin").exists()


@pytest.mark.parametrize("version", [1, 1_000])
def test_stored_automaton_agrees_with_its_trie(version, monkeypatch):
    """If this fails for version 1 after a change to the automaton, raise AUTOMATON_VERSION."""
    if version > 1:
        monkeypatch.setattr("harness.plugins._storage.stored_automaton.AUTOMATON_VERSION", version)
    path = STORED / "automaton_1.bin"
    assert ArrayFile(path).arrays["automaton 1 gate entry_table"].any()  # some rows are hashed
    expected = LanguageModel.load(path, backend="trie").log_probs(TEXT)
    assert LanguageModel.load(path).log_probs(TEXT) == pytest.approx(expected)


@pytest.mark.parametrize("field", BackoffAutomaton._fields[1:])
def test_forged_automaton_is_refused_or_stays_in_bounds(field):
    """CI runs this with NUMBA_BOUNDSCHECK=1, where an out-of-bounds access raises IndexError."""
    file = ArrayFile(STORED / "automaton_1.bin")
    name = f"automaton 1 gate {field}"
    array = file.arrays[name]

    def use_array(forged_array):
        with open("forged.bin", "wb") as output:
            write_array_file(output, file.header, file.arrays | {name: forged_array})
        language_model = LanguageModel.load("forged.bin")
        language_model.log_probs(TEXT)
        generate(language_model, length=50, top_k=3)

    too_large = array + (np.inf if array.dtype.kind == "f" else 10**6)
    for invalid_array in (array[:-1], array.astype(np.float32), too_large, array - 10**6):
        with pytest.raises(HarnessError, match=r"forged\.bin is corrupt"):
            use_array(invalid_array)
    try:
        use_array(np.random.default_rng(0).permutation(array))
    except HarnessError as error:
        assert "forged.bin is corrupt" in str(error)
