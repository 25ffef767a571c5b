import math
from pathlib import Path

import numpy as np
import pytest
from helpers import MLP, VIEW_NAMES, fit_model, make_prose, run_cell, write_file
from reference import ArpaModel

from harness import HarnessError
from harness.plugins.arpa import export_arpa
from harness.plugins.corpora.units import subword
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel
from harness.plugins.score import score_files
from harness.plugins.tokenize import tokenize_files

tokenizers = pytest.importorskip("tokenizers", reason='pip install ".[subword]"')

TEXT = "The zebra ate 文 café food,\n\n then  ran"
SUBWORD = "corpus.tokenizer=tokenizer.json"


@pytest.fixture(params=["ByteLevelBPETokenizer"])
def tokenizer(request):
    trained = getattr(tokenizers, request.param)()
    trained.train_from_iterator([make_prose(6_000)], vocab_size=300, show_progress=False)
    trained.enable_truncation(5)
    trained.save("tokenizer.json")
    trained.no_truncation()
    return trained


def test_saved_model_keeps_the_tokenizer_and_its_ids(tokenizer):
    fit_model(SUBWORD).save("model.bin")
    Path("tokenizer.json").unlink()
    language_model = LanguageModel.load("model.bin")
    ids = tokenizer.encode(TEXT).ids
    assert language_model.encode(TEXT).tokens[1:-1].tolist() == ids
    assert language_model.decode(ids) == TEXT
    assert language_model.log_probs(ids).tolist() == language_model.log_probs(TEXT).tolist()
    assert len(language_model.next_distribution(TEXT)) == tokenizer.get_vocab_size()
    assert "Ġ" not in generate(language_model, prompt="The cat", length=30)


@pytest.mark.parametrize(
    "tokenizer", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"], indirect=True
)
def test_chunking_does_not_change_the_ids(tokenizer, monkeypatch):
    monkeypatch.setattr(subword, "CHUNK_LENGTH", 150)
    monkeypatch.setattr(subword, "BATCH_LENGTH", 1_000)
    unit = subword.SubwordUnit.from_config({"tokenizer": str(Path("tokenizer.json").absolute())})
    documents = [make_prose(3_000, 1), "", make_prose(2_000, 2)]
    parts = unit.encode_documents(documents).parts
    assert [ids.tolist() for ids in parts] == [tokenizer.encode(text).ids for text in documents]


@pytest.mark.parametrize(
    "tokenizer", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"], indirect=True
)
def test_streaming_does_not_change_the_scores(tokenizer, monkeypatch):
    language_model = fit_model(SUBWORD)
    text = make_prose(5_000, 1)
    write_file("text.txt", text)
    monkeypatch.setattr("harness.plugins._reading.streaming.CHUNK_LENGTH", 300)
    log_probs = [row["log_prob"] for row in score_files(language_model, ["text.txt"], "token")]
    assert log_probs == pytest.approx(language_model.log_probs(text))


def test_states_take_ids_or_the_text_of_one_token(tokenizer):
    language_model = fit_model(SUBWORD)
    state = language_model.get_start_state()
    [(token_id, log_prob)] = language_model.get_top_tokens(state, 1)
    for token in (token_id, np.int64(token_id), np.array(token_id), tokenizer.decode([token_id])):
        assert language_model.advance_state(state, token)[0] == pytest.approx(log_prob)
    with pytest.raises(HarnessError, match="not one subword token"):
        language_model.advance_state(state, TEXT)


def test_export_agrees_on_tokenized_text(tokenizer):
    language_model = fit_model(SUBWORD)
    export_arpa(language_model, "model.arpa")
    write_file("text.txt", TEXT)
    [line] = tokenize_files(language_model, ["text.txt"])
    scores = ArpaModel(Path("model.arpa").read_text("utf-8")).score_sentence(line.split(" "))
    assert scores == pytest.approx(language_model.log_probs(TEXT) / math.log(10), abs=1e-6)


def test_views_accept_subwords(tokenizer):
    language_model = fit_model(SUBWORD, *MLP, f"model.views={VIEW_NAMES}")
    assert language_model.distributions(TEXT).sum(axis=1) == pytest.approx(1, abs=1e-5)


def test_editing_the_tokenizer_invalidates_a_cell(tokenizer):
    run_cell(SUBWORD, out="out")
    tokenizer.add_tokens(["The cat"])
    tokenizer.save("tokenizer.json")
    assert not run_cell(SUBWORD, out="out")["reused"]


@pytest.mark.parametrize("content", ["{}", "[]", "not JSON"])
def test_invalid_tokenizer_is_reported(content):
    write_file("tokenizer.json", content)
    with pytest.raises(HarnessError, match=r"cannot load.*tokenizer\.json"):
        run_cell(SUBWORD)


@pytest.mark.slow
def test_gpt2_distribution_covers_its_whole_vocabulary(data_directory):
    language_model = fit_model("corpus.tokenizer=openai-community/gpt2")
    distribution = language_model.next_distribution("Why? No one")
    assert distribution.shape == (50_257,)
    assert distribution.sum() == pytest.approx(1)
    assert language_model.decode([np.argmax(distribution)]) == " knows"
