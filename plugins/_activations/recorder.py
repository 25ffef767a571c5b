"""Runs a model and an SAE over rows of token ids, as sae-lens loads and connects them."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from harness import Array, HarnessError, require_memory, split_range

from .._extras import import_extra
from .._tokenizers.text import TokenDecoder
from .recording import FiringChunk

SPARSIFY_WEIGHTS_FILE = "sae.safetensors"
PROXY_MODEL_CLASS = "AutoModelForCausalLM"  # whose hooks are the names of Hugging Face's modules
BYTES_PER_ACTIVATION = 16  # float32, and the encoder's intermediate copies
MAX_DENSE_ACTIVATIONS = 2**25  # at a time, unless a single row has more


def _load_sae(name: str, sae_id: str | None, device: str) -> Any:
    sae_type = import_extra("sae_lens", "extract").SAE
    loaders = import_extra("sae_lens.loading.pretrained_sae_loaders", "extract")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty")  # `_load_model` uses them
        if sae_id:
            return sae_type.from_pretrained(name, sae_id, device=device)
        path = Path(name).absolute()
        if (path / SPARSIFY_WEIGHTS_FILE).exists():  # its loader would round to bfloat16
            return sae_type.load_from_disk(path, device, "float32", loaders.sparsify_disk_loader)
        return sae_type.load_from_disk(path, device)


def _load_model(name: str | None, metadata: Any, device: str) -> Any:
    options = dict(metadata.model_from_pretrained_kwargs or {})
    if not name:
        raise HarnessError("the SAE does not name its model: add --model")
    if options.get("trust_remote_code"):
        raise HarnessError("the SAE's config sets trust_remote_code, and extract runs no such code")
    if Path(name).is_dir() and not any(Path(name).glob("*.safetensors")):
        raise HarnessError(f"{name} has no .safetensors weights, and extract unpickles no file")
    for key in ("dtype", "torch_dtype"):
        if options.get(key, "auto") != "auto":
            options[key] = import_extra("sae_lens.util", "extract").str_to_dtype(options[key])
    class_name = metadata.model_class_name
    if class_name != PROXY_MODEL_CLASS:
        class_name = import_extra("sae_lens.analysis.compat", "extract").default_model_class_name()
    load_model = import_extra("sae_lens.load_model", "extract").load_model
    return load_model(class_name, name, device, options, [metadata.hook_name])


class SaeRecorder:
    """A model and an SAE, connected at the SAE's hook.

    Attributes:
        prefix_ids: the ids that precede every row: the BOS token, or nothing.
        excluded_ids: the ids at which nothing is recorded.
        network: the PyTorch module inside `model`.
        max_length: the most tokens that the model reads, if it has a limit.
    """

    def __init__(self, model: str | None, sae: str, sae_id: str | None, device: str | None) -> None:
        self._torch = import_extra("torch", "extract")
        self._device = device or ("cuda" if self._torch.cuda.is_available() else "cpu")
        if not sae_id and not (Path(sae) / "cfg.json").exists():
            raise HarnessError(
                f"{sae} has no cfg.json: name an SAELens or sparsify directory, or add --sae-id"
            )
        try:
            self.sae = _load_sae(sae, sae_id, self._device).eval()
            self.sae.turn_off_forward_pass_hook_z_reshaping()  # `read_hook` joins the heads
            self.metadata = self.sae.cfg.metadata
            self.model_name = model or self.metadata.model_name
            self.model = _load_model(self.model_name, self.metadata, self._device).eval()
        except Exception as error:  # four libraries and a network, each with its own exceptions
            raise HarnessError(f"cannot load {sae} and its model: {error}") from error
        self.network = getattr(self.model, "original_model", None) or self.model.model
        if config := getattr(self.network, "config", None):
            self.max_length = getattr(config.get_text_config(), "max_position_embeddings", None)
        else:  # TransformerLens's own implementation
            config = self.model.cfg
            self.max_length = config.n_ctx
        self._model_config = config

        self.tokenizer = self.model.tokenizer
        self.fast_tokenizer = getattr(self.tokenizer, "backend_tokenizer", None)
        if self.fast_tokenizer and getattr(self.fast_tokenizer.model, "dropout", None):
            self.fast_tokenizer.model.dropout = None
        bos_id = self.tokenizer.bos_token_id
        uses_bos = self.metadata.prepend_bos is not False and bos_id is not None
        self.prefix_ids = [bos_id] if uses_bos else []
        special_ids = (self.tokenizer.pad_token_id, bos_id, self.tokenizer.eos_token_id)
        self.padding_id = next(token for token in special_ids if token is not None)
        configured_ids = self.metadata.exclude_special_tokens or []
        if configured_ids is True:
            utilities = import_extra("sae_lens.util", "extract")
            configured_ids = utilities.get_special_token_ids(self.tokenizer)
        self.excluded_ids = sorted({self.padding_id, *self.prefix_ids, *configured_ids})
        self.read_hook(np.array([[self.padding_id] * 2]))  # fails before anything is written

    @contextmanager
    def _run_inference(self) -> Iterator[None]:
        try:
            with self._torch.no_grad():
                yield
        except self._torch.OutOfMemoryError as error:
            raise HarnessError(
                f"{self._device} is out of memory: lower --batch or --context, or use --device cpu"
            ) from error

    def _hash_tensors(self, tensors: Mapping[str, Any]) -> str:
        digest = hashlib.sha256()
        for name, tensor in tensors.items():
            digest.update(name.encode())
            digest.update(
                tensor.detach().cpu().contiguous().flatten().view(self._torch.uint8).numpy()
            )
        return digest.hexdigest()

    def describe_networks(self) -> dict[str, Any]:
        """Return the settings and the weight hashes that determine the activations."""
        sae_config = self.sae.cfg.to_dict() | {"metadata": self.metadata.to_dict()}
        model_config = self._model_config.to_dict()
        for key in ("device", "_name_or_path", "transformers_version"):
            sae_config.pop(key, None)
            model_config.pop(key, None)
        sae_config["metadata"].pop("sae_lens_version", None)
        for key in ("seqpos_slice", "exclude_special_tokens"):
            if sae_config["metadata"].get(key) not in (None, False, [None], (None,)):
                sae_config[key] = "applied"  # so shards that ignored it are not resumed
        return {
            "sae_config": sae_config,
            "sae_weights": self._hash_tensors(self.sae.state_dict()),
            "model_config": model_config,
            "model_weights": self._hash_tensors(self.network.state_dict()),
        }

    def list_token_strings(self) -> list[str]:
        """Return the text of each id, as it is after another token."""
        if self.fast_tokenizer:
            return TokenDecoder(self.fast_tokenizer).list_strings()
        anchor_ids = self.tokenizer.encode("a", add_special_tokens=False)
        anchor_text = self.tokenizer.decode(anchor_ids)
        texts = [self.tokenizer.decode([*anchor_ids, i]) for i in range(len(self.tokenizer))]
        return [text.removeprefix(anchor_text) for text in texts]

    def tokenize_rows(self, texts: list[str], context_length: int) -> Array:
        """Return [row_count, row_length] ids. Each text starts a row, and ends with padding."""
        row_length = context_length - len(self.prefix_ids)
        padded_texts = [np.empty(0, np.int32)]
        for text in texts:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            padding = [self.padding_id] * (-len(ids) % row_length)
            padded_texts.append(np.array(ids + padding, np.int32))
        return np.concatenate(padded_texts).reshape(-1, row_length)

    def mask_rows(self, rows: Array) -> Array:
        """Return `rows` with padding at the positions outside the SAE's `seqpos_slice`."""
        is_recorded = np.zeros(len(self.prefix_ids) + rows.shape[1], bool)
        is_recorded[slice(*self.metadata.seqpos_slice or [None])] = True
        if not is_recorded[len(self.prefix_ids) :].any():
            raise HarnessError("the SAE's seqpos_slice leaves no position: raise --context")
        return np.where(is_recorded[len(self.prefix_ids) :], rows, self.padding_id)

    def read_hook(self, rows: Array) -> Any:
        """Return [row_count, length, d_in]: the SAE's input, as `ActivationsStore` forms it."""
        hook_name = str(self.metadata.hook_name)
        utilities = import_extra("sae_lens.util", "extract")
        try:
            with self._run_inference():
                _, cache = self.model.run_with_cache(
                    self._torch.as_tensor(rows, dtype=self._torch.int64, device=self._device),
                    names_filter=[hook_name],
                    stop_at_layer=utilities.extract_stop_at_layer_from_tlens_hook_name(hook_name),
                    prepend_bos=False,
                )
            values = cache[hook_name]
        except (LookupError, ValueError, RuntimeError) as error:
            raise HarnessError(
                f"cannot read {hook_name} of {self.model_name}: {error!r}"
            ) from error
        if self.metadata.hook_head_index is not None:
            values = values[:, :, self.metadata.hook_head_index]
        values = values.flatten(2)
        if values.shape[2] != self.sae.cfg.d_in:
            raise HarnessError(
                f"the SAE reads {self.sae.cfg.d_in} dimensions, "
                f"and {hook_name} of {self.model_name} has {values.shape[2]}"
            )
        return values.to(self.sae.device)

    def require_row_memory(self, context_length: int) -> None:
        feature_count = self.sae.cfg.d_sae
        require_memory(
            BYTES_PER_ACTIVATION * context_length * feature_count,
            f"one row of {context_length:,} tokens by {feature_count:,} features",
            "lower --context",
        )

    def encode_inputs(self, inputs: Any, tokens: Array) -> Iterator[FiringChunk]:
        """Yield the non-zero activations in the flattened `tokens`, except at `excluded_ids`.

        inputs: [row_count, length, d_in] from `read_hook`. tokens: [row_count, n] the last n of
        each row.
        """
        row_length = tokens.shape[1]
        is_excluded = np.isin(tokens.ravel(), self.excluded_ids)
        rows_per_part = max(1, MAX_DENSE_ACTIVATIONS // (inputs.shape[1] * self.sae.cfg.d_sae))
        for part in split_range(len(tokens), rows_per_part):
            with self._run_inference():
                activations = self.sae.encode(inputs[part])[:, -row_length:].flatten(0, 1)
                indices = activations.nonzero(as_tuple=True)
                values = activations[indices].float().cpu().numpy()
            positions, features = (item.cpu().numpy() for item in indices)
            positions = positions + part.start * row_length
            is_kept = ~is_excluded[positions]
            yield FiringChunk(
                positions[is_kept], features[is_kept].astype(np.int32), values[is_kept]
            )

    def record_firings(self, rows: Array) -> Iterator[FiringChunk]:
        """Like `encode_inputs`, for rows from `tokenize_rows`."""
        prefixes = np.tile(np.array(self.prefix_ids, rows.dtype), (len(rows), 1))
        inputs = self.read_hook(np.hstack([prefixes, rows]))
        return self.encode_inputs(inputs, self.mask_rows(rows))
