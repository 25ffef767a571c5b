import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FLOAT32_TOLERANCE,
    GATES,
    MLP,
    ROOT,
    STORED,
    TWO_FILES,
    fit_model,
    for_each_gate,
    get_shared_model,
    make_prose,
    run_cell,
    write_feature,
    write_file,
)

from harness import HarnessError
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel


@for_each_gate
def test_loaded_model_gives_the_perplexity_of_its_run(run_cli, gate):
    write_file("heldout.txt", "Zebra " + make_prose(500, 1) + "\n")
    expected = run_cell(*gate, TWO_FILES, out="out")["heldout"]["gate"]
    [actual] = json.loads(run_cli("score", "out", "heldout.txt", "--json").stdout)
    assert actual["ppl"] == pytest.approx(expected["ppl"], rel=1e-9)
    assert actual["ppl_known"] == pytest.approx(expected["ppl_known"], rel=1e-9)
    language_model = LanguageModel.load("out")
    assert language_model.decode(generate(language_model, "ran hom", 1, temperature=0)) == "e"


@pytest.mark.parametrize("name", ["linear-1", "product-1", "discount-2", "mlp-2", "tree-2"])
def test_released_model_file_opens_without_warnings(name, caplog):
    language_model = LanguageModel.load(STORED / f"{name}.bin")
    expected = json.loads((STORED / "log_probs.json").read_text())[name.partition("-")[0]]
    assert language_model.log_probs("The cat ran home.") == pytest.approx(expected, abs=1e-4)
    assert not caplog.text


def test_released_word_model_keeps_literal_markers_as_words():
    language_model = LanguageModel.load(STORED / "word-1.bin")
    language_model.save("resaved.bin")
    expected = json.loads((STORED / "log_probs.json").read_text())["word"]
    for model in (language_model, LanguageModel.load("resaved.bin")):
        assert model.log_probs("<s> The <unk> zebra ran </s>") == pytest.approx(expected, abs=1e-5)


def test_loaded_model_has_the_coefficients_of_its_run():
    result = run_cell(out="out")
    expected = {"theta": result["theta"], "effects": result["effects"]}
    assert LanguageModel.load("out").coefficients() == expected
    assert LanguageModel.load("out").get_model().coefficients() == expected


def test_truncated_or_newer_file_raises_a_clear_error():
    fit_model().save("model.bin")
    content = Path("model.bin").read_bytes()
    variants = {"truncated": content[:-1], "version 99": content[:8] + bytes([99]) + content[9:]}
    for message, variant in variants.items():
        Path("model.bin").write_bytes(variant)
        with pytest.raises(HarnessError, match=f"model.bin.*{message}"):
            LanguageModel.load("model.bin")


def test_missing_or_edited_plugin_is_reported(caplog):
    write_feature("mine", "return contexts.entropy")
    fit_model("model.features=mine").save("model.bin")
    write_feature("mine", "return contexts.entropy  # a comment")
    LanguageModel.load("model.bin")
    assert "mine.py changed" in caplog.text
    write_feature("mine", "return contexts.kl_gain")
    with pytest.raises(HarnessError, match=r"mine\.py changed.*predicts differently"):
        LanguageModel.load("model.bin")
    Path("features/mine.py").unlink()
    with pytest.raises(HarnessError, match=r"missing.*'mine'"):
        LanguageModel.load("model.bin")
    write_feature("mine", "return contexts.entropy", directory="moved")
    assert LanguageModel.load("model.bin", ["moved"]).log_probs("The").shape == (3,)


def test_edited_data_file_is_reported_on_first_use():
    write_feature("mine", "return np.loadtxt('table.txt')[contexts.tokens[:, -1]]")
    np.savetxt("table.txt", np.arange(30))
    fit_model("model.features=mine").save("model.bin")
    np.savetxt("table.txt", np.arange(30) % 29)  # an element that the probe does not use
    with pytest.raises(HarnessError, match=r"table\.txt changed since model\.bin was saved"):
        LanguageModel.load("model.bin").log_probs("The")


def test_probe_is_compared_although_no_file_changed(monkeypatch):
    write_feature("mine", "import os; return contexts.entropy ** float(os.environ['POWER'])")
    monkeypatch.setenv("POWER", "1")
    fit_model("model.features=mine").save("model.bin")
    monkeypatch.setenv("POWER", "2")
    with pytest.raises(HarnessError, match="predicts differently"):
        LanguageModel.load("model.bin").next_distribution("The")


@for_each_gate
@pytest.mark.parametrize("unit", ["char", "word"])
def test_encoded_texts_are_independent(gate, unit):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    texts = [make_prose(80, 1), "", "zebra Why?\nzebra Why?", make_prose(80, 1), "\n", "The"]
    expected = np.concatenate([language_model.log_probs(text) for text in texts])
    actual = language_model.log_probs(language_model.encode(texts))
    assert actual == pytest.approx(expected, abs=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("name", ["discount", "adaptive tree"])
def test_used_model_can_be_sent_to_another_process(name):
    write_feature("mine", "return contexts.entropy")
    fitted = fit_model(*GATES[name], "corpus.unit=word", "model.features=['r','mine']")
    fitted.save("model.bin")
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).score_text('The cat'))"
    for language_model in (fitted, LanguageModel.load("model.bin")):
        expected = language_model.score_text("The cat")
        output = subprocess.check_output(
            [sys.executable, "-c", program],
            input=pickle.dumps(language_model),
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        assert float(output) == expected


def test_user_view_does_not_see_an_earlier_text():
    write_file(
        "plugins/far_view.py",
        """
        import numpy as np, harness
        view = harness.plugin("view")(lambda text: np.append([-1] * 4, text.tokens)[:-4])
        """,
    )
    language_model = fit_model(*MLP, "model.views=far")
    log_probs = language_model.log_probs(language_model.encode(["The cat", "The cat"]))
    assert log_probs[7:] == pytest.approx(log_probs[:7], abs=1e-6)


@pytest.mark.parametrize(
    ("unit", "tokens", "text"),
    [
        ("word", ["and", "the"], "and the"),
        ("word", ("home.", "\n", "Why?"), "home.\nWhy?"),
        ("word", np.array(["and", "the"]), "and the"),
        ("word", [], ""),
        ("char", list("the d"), "the d"),
        ("byte", b"the d", "the d"),
        ("byte", list(b"the d"), "the d"),
    ],
)
def test_token_sequence_is_one_text(unit, tokens, text):
    language_model = get_shared_model(f"corpus.unit={unit}")
    for predict in (language_model.next_distribution, language_model.log_probs):
        assert np.array_equal(predict(tokens), predict(text))


def test_tokenizer_outputs_are_accepted():
    torch = pytest.importorskip("torch", reason='pip install ".[neural]"')
    np.save("ids.npy", np.arange(2_000) % 7 * 10)
    language_model = fit_model("corpus={path='ids.npy',unit='ids'}")
    ids = [10, 20, 30]
    expected = language_model.next_distribution(np.array(ids))
    assert language_model.vocabulary.spell(expected.argmax()) == "40"
    tensor = torch.tensor(ids)
    for context in (ids, tuple(ids), [ids], tensor, tensor[None], {"input_ids": tensor[None]}):
        assert np.array_equal(language_model.next_distribution(context), expected)
        assert language_model.encode(context).tokens.tolist() == [-1, 1, 2, 3, -1]
    assert language_model.encode(tensor[:, None]).tokens.tolist() == [-1, 1, -1, 2, -1, 3, -1]


@pytest.mark.parametrize(
    ("unit", "context"),
    [
        ("word", ["two words", "each"]),
        ("word", [1, 2]),
        ("char", ["ab", "c"]),
        ("char", None),
        ("char", b"ab"),
        ("byte", 7),
        ("byte", [256]),
        ("byte", [-1]),
        ("byte", [1.5]),
        ("byte", [1, "a"]),
        ("byte", [[1, 2], [3]]),
        ("byte", np.ones((2, 2), int)),
    ],
)
def test_unreadable_context_raises_harness_error(unit, context):
    with pytest.raises(HarnessError):
        get_shared_model(f"corpus.unit={unit}").next_distribution(context)
