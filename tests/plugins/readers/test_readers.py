import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    learn_programs,
    save_delphi_shard,
    save_shard,
    write_activations,
    write_file,
)

from harness import HarnessError
from harness.plugins.readers import npz


@pytest.fixture(autouse=True)
def activations(working_directory):
    return write_activations()


def write_delphi_cache(tokens, is_firing):
    for first, last in ((0, 4), (5, 9), (10, 16)):
        path = f"cache/layers.6/{first}_{last}.safetensors"
        save_delphi_shard(path, tokens, is_firing[..., first : last + 1])


@pytest.mark.parametrize("method", ["programs.method=greedy", "programs.method=context"])
def test_shards_and_a_delphi_cache_give_the_same_programs(activations, method, monkeypatch):
    tokens, is_firing = activations
    expected = learn_programs(method)
    for number in range(20):
        rows = slice(5 * number, 5 * number + 5)
        save_shard(f"part{number}.npz", tokens[rows], is_firing[rows])
    monkeypatch.setattr(npz, "FIRINGS_PER_CHUNK", 37)
    assert learn_programs(method, "activations.path=part*.npz") == expected
    write_delphi_cache(tokens, is_firing)
    assert learn_programs(method, "activations.path=cache") == expected


def test_delphi_cache_takes_its_vocabulary_from_its_model(activations):
    tokenizers = pytest.importorskip("tokenizers", reason='pip install ".[delphi]"')
    write_delphi_cache(*activations)
    words = [f"▁word{token}" for token in range(14)]
    vocabulary = {word: token for token, word in enumerate([*words, "▁a"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "▁a"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    write_file("model/tokenizer.json", tokenizer.to_str())
    write_file("cache/layers.6/config.json", json.dumps({"model_name": "model"}))
    assert "word3'" in learn_programs("activations={path='cache'}")[3]["gist"]
    programs = learn_programs("activations={path='cache'}", "programs.method=greedy")
    assert programs[3]["gist"] == "' word3'"


@pytest.mark.parametrize("name", ["0_4", "5_9"])
def test_delphi_cache_with_a_missing_shard_is_refused(activations, name):
    write_delphi_cache(*activations)
    Path(f"cache/layers.6/{name}.safetensors").unlink()
    with pytest.raises(HarnessError, match="a shard is missing"):
        learn_programs("activations.path=cache")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("value", lambda array: array[:-1], "lengths do not match"),
        ("indptr", lambda array: array[1:], "lengths do not match"),
        ("indptr", lambda array: array[::-1], "must ascend"),
        ("tokens", lambda array: array + 1, "out of the vocabulary's range"),
        ("tokens", lambda array: array - 1, "out of the vocabulary's range"),
        ("feature", lambda array: array + 2, "out of range"),
        ("feature", lambda array: array * 0, "twice"),
        ("value", lambda array: array * np.nan, "NaN"),
    ],
)
def test_invalid_shard_raises_a_clear_error(name, change, message):
    with np.load("all.npz") as shard:
        arrays = dict(shard)
    arrays[name] = change(arrays[name])
    np.savez("all.npz", **arrays)
    with pytest.raises(HarnessError, match=f"all.npz.*{message}"):
        learn_programs()


def test_truncated_shard_is_refused():
    Path("all.npz").write_bytes(Path("all.npz").read_bytes()[:-100])
    with pytest.raises(HarnessError, match="truncated"):
        learn_programs()


def test_neuronpedia_export_is_refused():
    record = {"modelId": "gpt2-small", "tokens": ["a"], "values": [1.0]}
    write_file("batch-0.jsonl", json.dumps(record))
    with pytest.raises(HarnessError, match=r"Neuronpedia.*biased"):
        learn_programs("activations.path=batch-0.jsonl")


def test_run_directory_among_the_shards_is_not_read():
    expected = learn_programs("activations.path=.", out="runs/one")
    assert learn_programs("activations.path=.") == expected


def test_tokenizer_among_the_shards_is_not_taken_for_neuronpedia():
    expected = learn_programs()
    write_file("tokenizer.json", json.dumps({"vocab": {"values": 0, "activations": 1}}))
    assert learn_programs("activations.path=.") == expected


def test_trust_reader_labels_each_depth(run_cli):
    output = run_cli("programs", ROOT / "configs" / "trust_programs.toml").stdout
    assert "the gate trusts depth 8" in output
