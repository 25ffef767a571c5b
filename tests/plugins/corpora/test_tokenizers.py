"""Tokenizers of the kinds that people use: padded, random, lossy, and with spaces as ▁."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import fit_model, get_figures, make_prose, run_cell, write_file

from harness import HarnessError
from harness.plugins._reading import streaming
from harness.plugins.corpora.units import subword
from harness.plugins.explain import explain_prediction
from harness.plugins.prior import export_prior
from harness.plugins.score import score_files

tokenizers = pytest.importorskip("tokenizers", reason='pip install ".[subword]"')

SUBWORD = "corpus.tokenizer=tokenizer.json"


def train_tokenizer(kind, vocab_size=70, **options):
    trained = getattr(tokenizers, f"{kind}Tokenizer")(**options)
    trained.train_from_iterator([make_prose(6_000)], vocab_size=vocab_size, show_progress=False)
    trained.save("tokenizer.json")
    return tokenizers.Tokenizer.from_file("tokenizer.json")


def train_llama_tokenizer():
    """It has no pre-tokenizer, and its normaliser adds ▁ before any text."""
    tokenizer = train_tokenizer("SentencePieceBPE")
    normalizers = tokenizers.normalizers
    decoders = tokenizers.decoders
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.save("tokenizer.json")
    return tokenizer


@pytest.mark.parametrize("direction", ["left", "right"])
def test_padding_is_not_scored(direction):
    tokenizer = train_tokenizer("SentencePieceBPE")
    language_model = fit_model(SUBWORD)
    texts = ["The cat", "the dog ate café food"]
    expected = language_model.score_texts(texts)
    tokenizer.enable_padding(direction=direction, length=30)
    encodings = tokenizer.encode_batch(texts)
    batch = {
        "input_ids": np.array([item.ids for item in encodings]),
        "attention_mask": np.array([item.attention_mask for item in encodings]),
    }
    assert language_model.score_texts(encodings) == pytest.approx(expected)
    assert language_model.score_texts(batch) == pytest.approx(expected)
    for text in (encodings[0], {name: rows[:1] for name, rows in batch.items()}):
        assert language_model.score_text(text) == pytest.approx(expected[0])


def test_dropout_is_off():
    train_tokenizer("SentencePieceBPE")
    expected = get_figures([run_cell(SUBWORD)])
    definition = json.loads(Path("tokenizer.json").read_text("utf-8"))
    definition["model"]["dropout"] = 0.5
    write_file("tokenizer.json", json.dumps(definition))
    assert get_figures([run_cell(SUBWORD)]) == expected


@pytest.mark.parametrize("kind", ["metaspace", "llama"])
def test_tokens_keep_their_leading_space(kind):
    tokenizer = train_llama_tokenizer() if kind == "llama" else train_tokenizer("SentencePieceBPE")
    language_model = fit_model(SUBWORD)
    write_file("a.txt", "The cat sat on a mat")
    rows = score_files(language_model, ["a.txt"], by="token")
    assert "".join(row["token"] for row in rows) == " The cat sat on a mat"
    export_prior(language_model, "prior")
    names = json.loads(Path("prior/vocabulary.json").read_text("utf-8"))
    assert len(set(names)) == len(names)
    assert explain_prediction(language_model, "The c")["depths"][0]["context"] == " c"
    state = language_model.get_start_state()
    for spelling, name in (("c", "c"), (" c", "▁c"), ("at", "at")):
        expected = language_model.advance_state(state, tokenizer.token_to_id(name))
        assert language_model.advance_state(state, spelling) == expected
    with pytest.raises(HarnessError, match="not one subword token"):
        language_model.advance_state(state, "cat sat")


@pytest.mark.parametrize("kind", ["SentencePieceBPE", "BertWordPiece", "without unknown"])
def test_text_that_a_tokenizer_lacks_is_unknown(kind):
    if kind == "without unknown":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False)
        tokenizer.train_from_iterator([make_prose(6_000)], trainer)
        tokenizer.add_special_tokens(["<end>"])
        tokenizer.save("tokenizer.json")
    else:
        tokenizer = train_tokenizer(kind)
    write_file("heldout.txt", "The cat 文 sat")
    files = "corpus={train='corpus.txt',heldout='heldout.txt',tokenizer='tokenizer.json'}"
    result = run_cell(files)
    language_model = fit_model(files)
    [row] = score_files(language_model, ["heldout.txt"])
    for score in (row, result["heldout"]["gate"]):
        assert (score["unknown"], score["bits_per_byte"]) == (1, None)
    assert result["valid"]["gate"]["bits_per_byte"] is None
    expected = tokenizer.encode("The cat<end>", add_special_tokens=False).ids
    assert language_model.encode("The cat<end>").tokens[1:-1].tolist() == expected


@pytest.mark.parametrize("kind", ["ByteLevelBPE", "SentencePieceBPE"])
def test_tokenizer_that_keeps_the_text_has_its_exact_length(kind):
    train_tokenizer(kind, vocab_size=280)
    text = "The café ate" + " 文字" * (kind == "ByteLevelBPE")
    write_file("a.txt", text)
    [row] = score_files(fit_model(SUBWORD), ["a.txt"])
    assert row["byte_count"] == len(text.encode())
    result = run_cell(SUBWORD)
    assert result["heldout"]["gate"]["byte_count"] == len(make_prose(6_000)[-300:].encode())
    assert result["valid"]["gate"]["byte_count"] == pytest.approx(0.1 * 5_700, rel=0.1)


def test_lone_surrogate_is_reported_by_line():
    train_tokenizer("SentencePieceBPE")
    write_file("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n')
    with pytest.raises(HarnessError, match=r"a\.jsonl:2 has the lone surrogate"):
        score_files(fit_model(SUBWORD), ["a.jsonl"])


def test_llama_tokenizer_reads_a_file_in_chunks(monkeypatch):
    tokenizer = train_llama_tokenizer()
    language_model = fit_model(SUBWORD)
    text = make_prose(20_000, 1)
    write_file("a.txt", text)
    expected = language_model.log_probs(tokenizer.encode(text).ids)
    lengths = []
    encode_texts = subword.SubwordUnit._encode_texts

    def record_lengths(unit, texts):
        lengths.append(sum(map(len, texts)))
        return encode_texts(unit, texts)

    monkeypatch.setattr(subword.SubwordUnit, "_encode_texts", record_lengths)
    monkeypatch.setattr(streaming, "CHUNK_LENGTH", 2_000)
    monkeypatch.setattr(subword, "CHUNK_LENGTH", 500)
    [row] = score_files(language_model, ["a.txt"])
    assert (row["tokens"], row["byte_count"]) == (len(expected), len(text.encode()))
    assert row["log_prob"] == pytest.approx(expected.sum())
    assert max(lengths) < 3_000
