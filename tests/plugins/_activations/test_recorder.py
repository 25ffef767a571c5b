"""`extract` against sae-lens's own route to the activations, on tiny random models."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import make_prose, save_shard, write_file

from harness import HarnessError
from harness.plugins._activations import scan
from harness.plugins._activations.recorder import SaeRecorder
from harness.plugins.extract import extract_activations
from harness.plugins.programs import fit_programs
from harness.plugins.show import show_feature

sae_lens = pytest.importorskip("sae_lens", reason='pip install ".[extract]"')
safetensors = pytest.importorskip("safetensors.torch")
tokenizers = pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")

WIDTH = 16
CONTEXT_LENGTH = 12
TEXT_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 300,
    "initializer_range": 0.5,
}
VISION_SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 8,
}


def save_tokenizer(is_sentencepiece, has_bos):
    trainer = "SentencePieceBPETokenizer" if is_sentencepiece else "ByteLevelBPETokenizer"
    trained = getattr(tokenizers, trainer)()
    special_tokens = ["<unk>", "<s>", "</s>"]
    trained.train_from_iterator([make_prose(3_000)], 290, special_tokens=special_tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        bos_token="<s>" if has_bos else None,
        eos_token="</s>",
    )
    tokenizer.save_pretrained("model")


def save_model(architecture="Llama", dtype="float32"):
    torch.manual_seed(0)
    if architecture == "Gemma3":
        config = transformers.Gemma3Config(
            text_config=TEXT_SIZES, vision_config=VISION_SIZES, mm_tokens_per_image=4
        )
        model = transformers.Gemma3ForConditionalGeneration(config)
    else:
        config = getattr(transformers, f"{architecture}Config")(**TEXT_SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(getattr(torch, dtype)).save_pretrained("model")
    save_tokenizer(is_sentencepiece=architecture == "Llama", has_bos=architecture != "Qwen2")


def save_sae(hook_name, architecture="topk", d_in=WIDTH, **metadata):
    torch.manual_seed(1)
    metadata |= {
        "hook_name": hook_name,
        "model_name": str(Path("model").absolute()),
        "context_size": CONTEXT_LENGTH,
        "prepend_bos": True,
    }
    config = {"architecture": architecture, "d_in": d_in, "d_sae": 40, "k": 4, "metadata": metadata}
    is_by_head = hook_name.endswith("hook_z") and "hook_head_index" not in metadata
    config["reshape_activations"] = "hook_z" if is_by_head else "none"
    sae_lens.SAE.from_dict(config).save_model("sae")
    return sae_lens.SAE.load_from_disk("sae")


def compute_reference(sae):
    """Return the tokens and the activations of the first rows, without BOS."""
    metadata = sae.cfg.metadata
    model = sae_lens.load_model.load_model(
        metadata.model_class_name or "TransformerBridge",
        str(Path("model").absolute()),
        "cpu",
        metadata.model_from_pretrained_kwargs,
    )
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"text": [make_prose(6_000)]})
    store = sae_lens.ActivationsStore.from_sae(model, sae, dataset, context_size=CONTEXT_LENGTH)
    tokens = store.get_batch_tokens(4)
    sae.turn_off_forward_pass_hook_z_reshaping()
    with torch.no_grad():
        activations = sae.encode(store.get_activations(tokens))
    return tokens[:, 1:].numpy(), activations[:, 1:].float().numpy()


def assert_extract_matches(sae, directory="sae"):
    expected_tokens, expected = compute_reference(sae)
    extract_activations(["corpus.txt"], directory, "out", rows=4, context=CONTEXT_LENGTH, batch=3)
    with np.load("out/shard-00000.npz") as shard:
        assert np.array_equal(shard["tokens"], expected_tokens)
        actual = np.zeros((expected_tokens.size, expected.shape[-1]))
        positions = np.repeat(np.arange(len(actual)), np.diff(shard["indptr"]))
        actual[positions, shard["feature"]] = shard["value"]
    assert np.count_nonzero(actual) > len(actual)
    assert actual.reshape(expected.shape) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype", "metadata"),
    [
        ("GPT2", "float32", {"model_from_pretrained_kwargs": {"center_writing_weights": True}}),
        ("Llama", "float32", {"model_from_pretrained_kwargs": {"center_writing_weights": True}}),
        ("Llama", "bfloat16", {}),
        ("Qwen2", "float32", {}),
        ("Gemma3", "float32", {}),
    ],
)
def test_models_match_sae_lens(architecture, dtype, metadata):
    save_model(architecture, dtype)
    assert_extract_matches(save_sae("blocks.1.hook_resid_post", **metadata))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook_name", "options"),
    [
        ("blocks.1.hook_resid_pre", {}),
        ("blocks.1.hook_mlp_out", {}),
        ("blocks.1.hook_attn_out", {}),
        ("blocks.1.mlp.hook_post", {"d_in": 32}),
        ("blocks.1.attn.hook_z", {}),
        ("blocks.1.attn.hook_z", {"d_in": 8, "hook_head_index": 1}),
        ("model.layers.1", {"model_class_name": "AutoModelForCausalLM"}),
    ],
)
def test_hooks_match_sae_lens(hook_name, options, monkeypatch):
    monkeypatch.setattr("harness.plugins._activations.recorder.MAX_DENSE_ACTIVATIONS", 1)
    save_model()
    assert_extract_matches(save_sae(hook_name, **options))


def test_sparsify_directory_matches_sae_lens():
    save_model()
    write_file("run/config.json", json.dumps({"model": str(Path("model").absolute())}))
    write_file("run/layers.1/cfg.json", json.dumps({"d_in": WIDTH, "num_latents": 40, "k": 4}))
    weights = {"encoder.weight": torch.randn(40, WIDTH), "W_dec": torch.randn(40, WIDTH)}
    safetensors.save_file(weights, "run/layers.1/sae.safetensors")
    loader = sae_lens.loading.pretrained_sae_loaders.sparsify_disk_loader
    sae = sae_lens.SAE.load_from_disk("run/layers.1", dtype="float32", converter=loader)
    assert torch.equal(sae.W_enc, weights["encoder.weight"].T)
    assert_extract_matches(sae, "run/layers.1")


def test_negative_values_of_abstopk_are_firings():
    save_model()
    expected = assert_extract_matches(save_sae("blocks.1.hook_resid_post", "abstopk"))
    assert (expected < 0).any()
    programs = fit_programs("out/programs.toml", ["split.tail=0.25"])["programs"]
    assert sum(item["train_firings"] for item in programs) == np.count_nonzero(expected[:3])


@pytest.mark.parametrize("architecture", ["Llama", "GPT2"])
def test_examples_keep_spaces_and_whole_characters(architecture):
    text = "the cat ate café food 文 " if architecture == "GPT2" else "the cat ate café food "
    write_file("corpus.txt", text * 30)
    save_model(architecture)
    save_sae("blocks.1.hook_resid_post")
    config_path = extract_activations(["corpus.txt"], "sae", "out", context=100)
    programs = fit_programs(config_path, ["split.tail=0.5"], "run")["programs"]
    output = "".join(show_feature("run", item["feature"], 99) for item in programs[:8])
    assert "cat ate café" in output.replace("[[", "").replace("]]", "")
    assert ("文]]" in output) == (architecture == "GPT2")


@pytest.mark.parametrize(
    ("hook_name", "options", "message"),
    [
        ("blocks.9.hook_resid_post", {}, r"cannot read blocks\.9"),
        ("blocks.1.hook_resid_post", {"d_in": 8}, "reads 8 dimensions"),
        ("hook_embed", {"model_from_pretrained_kwargs": {"trust_remote_code": True}}, "no such"),
    ],
)
def test_unusable_sae_is_refused_before_any_output(hook_name, options, message):
    save_model()
    save_sae(hook_name, **options)
    with pytest.raises(HarnessError, match=message):
        extract_activations(["corpus.txt"], "sae", "out")
    assert not Path("out").exists()


def test_row_that_exceeds_the_memory_is_refused(monkeypatch):
    save_model()
    save_sae("blocks.1.hook_resid_post")
    monkeypatch.setattr("harness.plugins._activations.recorder.BYTES_PER_ACTIVATION", 2**50)
    with pytest.raises(HarnessError, match="lower --context"):
        extract_activations(["corpus.txt"], "sae", "out")


def read_dense_shard(path):
    """Return the tokens [rows, length] and the activations [rows, length, 40]."""
    with np.load(path) as shard:
        tokens = shard["tokens"]
        values = np.zeros((tokens.size, 40))
        positions = np.repeat(np.arange(tokens.size), np.diff(shard["indptr"]))
        values[positions, shard["feature"]] = shard["value"]
    return tokens, values.reshape(*tokens.shape, -1)


def test_seqpos_slice_and_special_tokens_are_left_out():
    save_model()
    save_sae("blocks.1.hook_resid_post")
    extract_activations("corpus.txt", "sae", "all", rows=6)
    tokens, values = read_dense_shard("all/shard-00000.npz")
    special_id = int(tokens[0, 5])
    save_sae("blocks.1.hook_resid_post", seqpos_slice=[3, -2], exclude_special_tokens=[special_id])
    config_path = extract_activations("corpus.txt", "sae", "out", rows=6)
    is_recorded = (tokens != special_id) & np.isin(np.arange(1, CONTEXT_LENGTH), range(3, 10))
    _, actual = read_dense_shard("out/shard-00000.npz")
    assert np.array_equal(actual, values * is_recorded[..., None])
    [program, *_] = fit_programs(config_path, "split.tail=0.5")["programs"]
    firing_count = program["test_firings"]
    assert program["always_f1"] == 2 * firing_count / (firing_count + is_recorded[3:].sum())


def test_dtype_among_the_model_options_is_used():
    save_model()
    save_sae("blocks.1.hook_resid_post", model_from_pretrained_kwargs={"dtype": "bfloat16"})
    assert (
        SaeRecorder(None, "sae", None, "cpu").read_hook(np.array([[5, 6]])).dtype == torch.bfloat16
    )
    assert fit_programs(extract_activations("corpus.txt", "sae", "out", rows=5))["programs"]


@pytest.mark.slow
def test_tokenizer_without_a_fast_version_works():
    config = transformers.LlamaConfig(**TEXT_SIZES | {"vocab_size": 400})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    transformers.ByT5Tokenizer().save_pretrained("model")
    save_sae("model.layers.1", model_class_name="AutoModelForCausalLM")
    config_path = extract_activations("corpus.txt", "sae", "out", rows=5, scan_vocabulary=True)
    strings = json.loads(Path("out/vocabulary.json").read_bytes())
    tokens, _ = read_dense_shard("out/shard-00000.npz")
    assert Path("corpus.txt").read_text().startswith("".join(strings[i] for i in tokens[0]))
    assert fit_programs(config_path)["programs"]


@pytest.mark.slow
def test_native_model_of_transformer_lens_works(monkeypatch, caplog):
    """Such as `gelu-1l`. It has no Hugging Face config, and no cache of keys and values."""
    lens = pytest.importorskip("transformer_lens.model_bridge")
    save_model()
    sizes = {"d_model": WIDTH, "d_head": 8, "n_layers": 2, "n_ctx": 20, "d_vocab": 300}
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    bridge = lens.TransformerBridge.boot_native(sizes | {"act_fn": "gelu"}, tokenizer=tokenizer)
    monkeypatch.setattr("sae_lens.load_model.load_model", lambda *_: bridge)
    save_sae("blocks.0.hook_resid_post")
    config_path = extract_activations("corpus.txt", "sae", "out", rows=5, scan_vocabulary=True)
    assert fit_programs(config_path)["programs"]
    assert "slow" in caplog.text
    with pytest.raises(HarnessError, match="reads at most 20"):
        extract_activations("corpus.txt", "sae", "out", context=21)


def test_device_out_of_memory_is_one_error(monkeypatch):
    save_model()
    sae = save_sae("blocks.1.hook_resid_post")

    def raise_error(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(type(sae), "encode", raise_error)
    with pytest.raises(HarnessError, match="out of memory: lower --batch"):
        extract_activations("corpus.txt", "sae", "out")


@pytest.mark.parametrize(
    ("architecture", "hook_name", "options"),
    [
        ("GPT2", "blocks.1.hook_resid_post", {}),
        pytest.param("Qwen2", "blocks.1.attn.hook_z", {}, marks=pytest.mark.slow),
        pytest.param("Gemma3", "blocks.1.hook_resid_post", {}, marks=pytest.mark.slow),
        pytest.param(
            "Llama",
            "model.layers.1",
            {"model_class_name": "AutoModelForCausalLM"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_scan_matches_whole_rows(architecture, hook_name, options, monkeypatch, caplog):
    save_model(architecture)
    save_sae(hook_name, **options)
    extract_activations("corpus.txt", "sae", "out", rows=10, scan_vocabulary=True)
    assert "slow" not in caplog.text
    monkeypatch.setattr(scan, "_supports_cache", lambda *_: False)
    extract_activations("corpus.txt", "sae", "slow", rows=10, scan_vocabulary=True)
    tokens, actual = read_dense_shard("out/vocabulary.scan")
    assert actual == pytest.approx(read_dense_shard("slow/vocabulary.scan")[1], rel=1e-3, abs=1e-3)
    vocab_size = len(json.loads(Path("out/vocabulary.json").read_bytes()))
    assert np.array_equal(np.sort(tokens), np.tile(np.arange(vocab_size), (4, 1)))


def test_scan_is_added_to_existing_activations_and_ignores_test_rows(run_cli):
    save_model()
    save_sae("blocks.1.hook_resid_post")
    config_path = extract_activations("corpus.txt", "sae", "out", rows=10)
    assert "scan" not in fit_programs(config_path)["config"]["activations"]
    run_cli("extract", "corpus.txt", "--sae=sae", "--out=out", "--rows=10", "--scan-vocabulary")
    assert "scan" in fit_programs(config_path)["config"]["activations"]

    tokens, values = read_dense_shard("out/shard-00000.npz")
    tokens[4:] = tokens[4:, ::-1]
    save_shard("own.npz", tokens, values, excluded=np.load("out/shard-00000.npz")["excluded"])
    write_file("own.toml", '[activations]\npath = "own.npz"\nvocabulary = "out/vocabulary.json"\n')
    run_cli("extract", "--scan-vocabulary", "--activations=own.toml", "--sae=sae", "--out=scan")
    actual, expected = (read_dense_shard(f"{name}/vocabulary.scan")[1] for name in ("scan", "out"))
    assert np.array_equal(actual, expected)
    assert "scan" in fit_programs("scan/scanned.toml")["config"]["activations"]
    assert "either TEXT" in run_cli("extract", "--sae=sae", "--out=scan", status=2).stderr
