"""A corrupt file gives a clear error, or a result that is provably right."""

import random
from pathlib import Path

import numpy as np
import pytest
from helpers import fit_model, save_delphi_shard, save_shard, write_file

from harness import HarnessError
from harness.plugins._storage.array_file import ArrayFile, write_array_file
from harness.plugins.agts import export_agts
from harness.plugins.arpa import export_arpa
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel
from harness.plugins.programs import fit_programs
from harness.plugins.validate import read_catalog, read_sidecar

TRIE_ARRAYS = ["symbols", "order", "shared", "following"]


def iterate_accepted_results(name, read):
    """Corrupt the file 150 times. Yield each result of `read`; each error must name the file."""
    path = Path(name)
    original = path.read_bytes()
    generator = random.Random(0)
    for _ in range(150):
        start = int(len(original) * generator.random() ** generator.choice([1, 4]))
        stop = generator.choice([start, start + 1, start + 4, len(original)])
        replacement = generator.randbytes(generator.choice([0, 1, 4]))
        path.write_bytes(original[:start] + replacement + original[stop:])
        try:
            result = read()
        except HarnessError as error:
            assert path.name in str(error)
        else:
            yield result


def write_with_valid_checksums(file, name, array):
    with open("forged.bin", "wb") as output:
        write_array_file(output, file.header, file.arrays | {name: array})


def test_corrupt_model_is_refused_or_unchanged():
    fit_model().save("model.bin")

    def predict():
        return LanguageModel.load("model.bin").log_probs("The cat sat on a café").tolist()

    expected = predict()
    assert all(result == expected for result in iterate_accepted_results("model.bin", predict))


@pytest.mark.parametrize("name", [*TRIE_ARRAYS, "gate/theta", "kneser_ney/discounts"])
@pytest.mark.parametrize(
    "change",
    [lambda array: array[:-1], lambda array: array + (np.nan if array.dtype.kind == "f" else 99)],
    ids=["shorter", "out of range"],
)
def test_model_with_valid_checksums_but_invalid_arrays_is_refused(name, change):
    fit_model("model.baselines=kneser_ney").save("model.bin")
    file = ArrayFile(Path("model.bin"))
    write_with_valid_checksums(file, name, change(file.arrays[name]))
    with pytest.raises(HarnessError, match=r"forged\.bin"):
        LanguageModel.load("forged.bin").log_probs("The cat")


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize("name", TRIE_ARRAYS)
def test_kernels_stay_in_bounds_on_an_unsorted_trie(name, unit, monkeypatch):
    """CI runs this with NUMBA_BOUNDSCHECK=1, where an out-of-bounds access raises IndexError."""
    fit_model(f"corpus.unit={unit}", "model.baselines=kneser_ney").save("model.bin")
    monkeypatch.setattr(
        "harness.plugins._storage.probe.PROBE_TOLERANCE", 1e9
    )  # as if the probe were forged too
    file = ArrayFile(Path("model.bin"))
    generator = np.random.default_rng(0)
    accepted_count = 0
    for change_count in [1, 1, 3, 3, 10, 30, 100, 300, 1000]:
        array = file.arrays[name].copy()
        array[generator.integers(1, len(array), change_count)] = generator.choice(
            array, change_count
        )
        write_with_valid_checksums(file, name, array)
        try:
            language_model = LanguageModel.load("forged.bin")
            for role in language_model.components.models:
                language_model.log_probs("The cat sat", role)
                generate(language_model, length=20, model=role)
                export_arpa(language_model, "forged.arpa", role)
            accepted_count += 1
        except HarnessError as error:
            assert "forged.bin" in str(error)
    assert accepted_count  # otherwise no kernel was tested


def test_corrupt_sidecar_is_refused_or_has_valid_rows():
    """The format has no checksum, so a changed token id can be undetectable."""
    export_agts(fit_model(), "out")
    expected = read_sidecar("out/targets.agts")
    results = iterate_accepted_results("out/targets.agts", lambda: read_sidecar("out/targets.agts"))
    for sidecar in results:
        assert sidecar.scale == expected.scale
        assert np.array_equal(sidecar.offsets, expected.offsets)
        assert np.array_equal(sidecar.entries["count"], expected.entries["count"])


def test_corrupt_catalog_is_refused_or_read_as_written():
    """The format has no checksum, so what is accepted must serialise back to the same bytes."""
    export_agts(fit_model(), "out")
    path = Path("out/substrings.bin")
    for tokens, starts, lengths in iterate_accepted_results(path, lambda: read_catalog(path)):
        substrings = [bytes(tokens[s : s + n]) for s, n in zip(starts, lengths, strict=True)]
        body = b"".join(bytes([len(item)]) + item for item in substrings)
        assert path.read_bytes() == b"ASUB" + len(substrings).to_bytes(4, "little") + body


def compute_programs(name):
    write_file("vocabulary.json", '["a", "b", "c"]')
    config = {"activations": {"path": name, "vocabulary": "vocabulary.json"}}
    return fit_programs(config)["programs"]


def make_activations():
    generator = np.random.default_rng(0)
    return generator.integers(3, size=(9, 9)), generator.random((9, 9, 4)) < 0.4


def test_corrupt_shard_is_refused_or_unchanged():
    save_shard("shard.npz", *make_activations())
    expected = compute_programs("shard.npz")
    results = iterate_accepted_results("shard.npz", lambda: compute_programs("shard.npz"))
    assert all(result == expected for result in results)


def test_corrupt_delphi_shard_is_refused_or_read_as_written():
    """The format has no checksum, so the reference is an `.npz` shard with the same content."""
    name = "0_3.safetensors"
    save_delphi_shard(name, *make_activations())
    for result in iterate_accepted_results(name, lambda: compute_programs(name)):
        tensors = pytest.importorskip("safetensors.numpy").load_file(name)
        values = np.zeros((9, 9, 4))
        values[*tensors["locations"].T] = tensors["activations"]
        save_shard("same.npz", tensors["tokens"], values, width=4)
        assert result == compute_programs("same.npz")
