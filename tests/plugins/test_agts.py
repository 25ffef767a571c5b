import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import MLP, STORED, TWO_FILES, fit_model, make_prose, write_file

from harness import HarnessError
from harness.plugins._storage.catalog import build_catalog
from harness.plugins.agts import export_agts
from harness.plugins.model import LanguageModel
from harness.plugins.validate import read_catalog, read_sidecar


def spell_substrings(catalog, symbols):
    spans = zip(catalog.starts, catalog.lengths, strict=True)
    id_lists = (catalog.tokens[start : start + length] for start, length in spans)
    return ["".join(symbols[token] for token in ids) for ids in id_lists]


def write_catalog(path, substrings):
    body = b"".join(bytes([len(ids), *ids]) for ids in substrings)
    Path(path).write_bytes(b"ASUB" + struct.pack("<I", len(substrings)) + body)


def get_row(sidecar, index):
    return sidecar.entries[sidecar.offsets[index] : sidecar.offsets[index + 1]].tolist()


@pytest.mark.parametrize("seed", range(30))
def test_catalog_order_matches_the_reference(seed):
    generator = random.Random(seed)
    alphabet = "abcdef"[: generator.randint(1, 6)]
    text = "".join(generator.choices(alphabet, k=generator.choice([3, 12, 200])))
    depth = generator.randint(1, 7)
    catalog = build_catalog(np.array([alphabet.index(char) for char in text]), depth)
    assert spell_substrings(catalog, alphabet) == reference.build_catalog(text, depth)


def test_catalog_lists_prefix_nodes_breadth_first_and_then_suffix_nodes():
    catalog = build_catalog(np.array([0, 1, 0, 2, 1]), depth=2)
    assert spell_substrings(catalog, "abc") == ["a", "ac", "ab", "ba", "cb", "b"]


@pytest.mark.parametrize("gate", [[], MLP], ids=["linear", "mlp"])
@pytest.mark.parametrize("vocabulary", ["open", "closed"])
@pytest.mark.parametrize("top_k", [0, 4])
def test_sidecar_follows_its_definition_with_the_ids_of_the_whole_corpus(gate, vocabulary, top_k):
    train_text = make_prose(400)
    heldout_text = "$ The B cat"  # two symbols that train lacks, which shift the sorted ids
    write_file("corpus.txt", train_text)
    write_file("heldout.txt", heldout_text)
    fit_model(*gate, TWO_FILES, f"corpus.vocabulary={vocabulary}").save("model.bin")
    Path("heldout.txt").unlink()
    language_model = LanguageModel.load("model.bin")
    export_agts(language_model, "out", top_k=top_k, scale=100_000)

    symbols = sorted(set(train_text + heldout_text))
    assert json.loads(Path("out/vocabulary.json").read_bytes()) == symbols
    substrings = spell_substrings(read_catalog("out/substrings.bin"), symbols)
    assert substrings == reference.build_catalog(train_text, 3)
    sidecar = read_sidecar("out/targets.agts")
    model_ids = language_model.vocabulary.ids
    for index, substring in enumerate(substrings):
        predicted = language_model.next_distribution(substring)
        distribution = np.array(
            [predicted[model_ids[s]] if s in model_ids else predicted[-1] / 2 for s in symbols]
        )
        top_tokens = np.argsort(-distribution.round(12), stable=True)[: top_k or None]
        counts = np.rint(100_000 * distribution[top_tokens] / distribution[top_tokens].sum())
        counts[0] += 100_000 - counts.sum()
        expected = sorted(pair for pair in zip(top_tokens, counts, strict=True) if pair[1])
        assert get_row(sidecar, index) == expected


def test_given_catalog_uses_the_ids_of_the_whole_corpus():
    write_file("heldout.txt", "$ The cat")
    symbols = sorted(set(make_prose(6_000) + "$"))
    write_catalog("given.bin", [[], [symbols.index(char) for char in "e do"], [symbols.index("$")]])
    export_agts(fit_model(TWO_FILES), "out", "given.bin", top_k=1)
    sidecar = read_sidecar("out/targets.agts")
    assert get_row(sidecar, 0) == []
    assert get_row(sidecar, 1) == [(symbols.index("g"), 1_000_000)]
    assert get_row(sidecar, 2) == [(symbols.index(" "), 1_000_000)]


def test_unknown_token_is_never_written():
    language_model = fit_model("model.gate=unigram")
    export_agts(language_model, "out", top_k=0)
    tokens = read_sidecar("out/targets.agts").entries["token"]
    assert tokens.max() == len(language_model.vocabulary.symbols) - 1


def test_export_with_a_given_catalog_removes_a_previous_catalog():
    language_model = fit_model()
    export_agts(language_model, "out")
    export_agts(language_model, "out", "out/substrings.bin")
    assert Path("out/substrings.bin").exists()
    write_catalog("given.bin", [[1]])
    export_agts(language_model, "out", "given.bin")
    assert not Path("out/substrings.bin").exists()


def test_released_model_needs_its_corpus_for_the_heldout_symbols():
    Path("corpus.txt").unlink()
    with pytest.raises(HarnessError, match="restore the corpus"):
        export_agts(LanguageModel.load(STORED / "linear-1.bin"), "out")


def test_values_that_the_format_cannot_represent_are_refused():
    with pytest.raises(HarnessError, match="scale"):
        export_agts(fit_model(), "out", scale=2**32)
    with pytest.raises(HarnessError, match="adaptive"):
        export_agts(fit_model(*MLP, "model.adaptive=true"), "out")
    write_catalog("given.bin", [[200]])
    with pytest.raises(HarnessError, match=r"given\.bin has token ids beyond"):
        export_agts(fit_model(), "out", "given.bin")
    write_file("corpus.txt", "".join(map(chr, range(0x4E00, 0x4F40))))
    with pytest.raises(HarnessError, match="has 256 token ids"):
        export_agts(fit_model(), "out")
