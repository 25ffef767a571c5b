"""A saved model or an ARPA file, as a model over the vocabulary of another run."""

import io
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    Corpus,
    HarnessError,
    Model,
    OnceCache,
    RunComponents,
    Text,
    TrainingData,
    Vocabulary,
    estimate_smoothed_root,
    once_property,
)

from .._storage.array_file import is_array_file
from .._storage.model_file import FittedModel, ModelFile, locate_model_file, write_model
lazy from .._arpa.model import load_arpa


def _read_content(path: Path) -> Array:
    """Return uint8: the saved model at `path`, or the ARPA file there as a saved model."""
    path = locate_model_file(path)
    if is_array_file(path):
        return np.fromfile(path, np.uint8)
    file = io.BytesIO()
    write_model(file, load_arpa(path))
    return np.frombuffer(file.getbuffer(), np.uint8)


def map_ids(source: Vocabulary, target: Vocabulary, default_id: int) -> Array:
    """Return [source.size + 2]: the id in `target` of each id of `source`, even a special one."""
    ids = [target.ids.get(symbol, default_id) for symbol in source.symbols]
    ids += [default_id] * source.is_open + [target.sentence_start_id, BOUNDARY]
    return np.array(ids, np.min_scalar_type(-target.size - 1))


def _extend_text(text: Text, union: Vocabulary) -> Text:
    tokens = map_ids(text.vocabulary, union, union.unknown_id)[text.tokens]
    if not text.vocabulary.is_open:
        return Text(tokens, union, text.document_starts)
    new_ids = [union.ids.get(symbol, union.unknown_id) for symbol in text.unknown_symbols]
    tokens[text.tokens == text.vocabulary.unknown_id] = new_ids
    unknown_symbols = [symbol for symbol in text.unknown_symbols if symbol not in union.ids]
    return Text(tokens, union, text.document_starts, unknown_symbols=unknown_symbols)


class ExternalModel(Model):
    """The tokens that it lacks share the probability of its unknown token, or else its rarest.

    State:
        file: uint8, the saved model.
        kept_share: the part of that probability that stays with that token itself.
    """

    def __init__(self, components: RunComponents, path: Path) -> None:
        super().__init__(components)
        self.path = path
        self.cache = OnceCache()

    def open_file(self, content: Array) -> ModelFile:
        return ModelFile(self.path, self.components.registry.directories, content)

    @once_property
    def fitted(self) -> FittedModel:
        file = self.open_file(self.state["file"])
        file.verify_content()
        return file.model

    @property
    def model(self) -> Model:
        return next(iter(self.fitted.components.models.values()))

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.model.label

    @property
    def history_length(self) -> int:  # type: ignore[override]
        return self.model.history_length

    @property
    def views(self) -> object:
        return getattr(self.model, "views", ())

    @once_property
    def _id_tables(self) -> tuple[Array, Array]:
        """Return its own id for each id of the run, and bool [vocab_size]: those that it lacks."""
        own = self.fitted.train.vocabulary
        union = self.components.counts.text.vocabulary
        shared_id = own.unknown_id
        if not own.is_open:
            root, _ = self.fitted.counts.counter.get_roots(estimate_smoothed_root)
            shared_id = int(root.distribution.argmin())
        is_missing = np.ones(union.size, bool)
        is_missing[map_ids(own, union, union.unknown_id)[: own.size]] = False
        return map_ids(union, own, shared_id), is_missing

    def fit(self, training: TrainingData) -> None:
        vocabulary = training.counts.text.vocabulary
        read = partial(_read_content, self.path)
        self.state = {"file": vocabulary.cache.get((_read_content, self.path), read)}
        ids, is_missing = self._id_tables
        targets = np.concatenate([batch.targets for batch in training.valid])
        shared_targets = targets[np.isin(ids[targets], ids[:-2][is_missing])]
        kept_count = np.count_nonzero(~is_missing[shared_targets])
        self.state["kept_share"] = np.array([(kept_count + 1) / (len(shared_targets) + 2)])

    @once_property
    def _shares(self) -> Array:
        """[vocab_size] The part of its own token's probability that each id of the run has."""
        ids, is_missing = self._id_tables
        kept_share = self.state["kept_share"].item()
        shares = np.where(np.isin(ids[:-2], ids[:-2][is_missing]), kept_share, 1)
        shares[is_missing] = (1 - kept_share) / max(1, is_missing.sum())
        return shares

    def convert_batch(self, batch: Batch) -> Batch:
        """Return the positions of `batch` with its own tokens, counts and depth."""
        ids, _ = self._id_tables
        components, counts, *_ = self.fitted

        def convert_text() -> Text:
            tokens = ids[batch.text.tokens].astype(counts.text.tokens.dtype)
            return replace(
                batch.text, tokens=tokens, vocabulary=counts.text.vocabulary, lexicon=None
            )

        def convert() -> Batch:
            text = batch.text.cache.get((ExternalModel, self.path), convert_text, self)
            return replace(batch, counts=counts, text=text, depth=components.depth, fold=None)

        return batch.cache.get((ExternalModel, self.path), convert, self)

    def compute_log_probs(self, batch: Batch) -> Array:
        log_probs = self.model.compute_log_probs(self.convert_batch(batch))
        return log_probs + np.log(self._shares[batch.targets])

    def compute_distributions(self, batch: Batch) -> Array:
        ids, _ = self._id_tables
        distributions = self.model.compute_distributions(self.convert_batch(batch))
        return distributions.take(ids[:-2], axis=1) * self._shares


def unite_vocabularies(corpus: Corpus, models: Sequence[ExternalModel]) -> Corpus:
    """Return `corpus` with the union of its vocabulary and those of `models`."""
    vocabulary = corpus.train.vocabulary
    contents = [_read_content(model.path) for model in models]
    files = [model.open_file(content) for model, content in zip(models, contents, strict=True)]
    others = [file.model.train.vocabulary for file in files]
    for model, other in zip(models, others, strict=True):
        if other.unit != vocabulary.unit:
            raise HarnessError(
                f"interpolation.models: {model.path} has the unit {other.unit}, "
                f"and corpus.unit is {vocabulary.unit}"
            )
        if other.unit_options.get("tokenizer") != vocabulary.unit_options.get("tokenizer"):
            raise HarnessError(f"interpolation.models: {model.path} has another tokenizer")
    other_symbols = dict.fromkeys(symbol for other in others for symbol in other.symbols)
    symbols = list(dict.fromkeys(itertools.chain(vocabulary.symbols, other_symbols)))
    is_open = any(item.is_open for item in [vocabulary, *others])
    union = replace(vocabulary, symbols=symbols, is_open=is_open)
    for model, content in zip(models, contents, strict=True):
        union.cache.get((_read_content, model.path), partial(np.asarray, content))
    min_counts = np.full(union.size + 2, corpus.min_count)
    min_counts[[union.ids[symbol] for symbol in other_symbols]] = 0  # known in every fold
    return corpus._replace(
        train=_extend_text(corpus.train, union),
        valid=corpus.valid and _extend_text(corpus.valid, union),
        heldout=_extend_text(corpus.heldout, union),
        unseen_symbols=[symbol for symbol in corpus.unseen_symbols if symbol not in union.ids],
        reader_hashes=[*corpus.reader_hashes, *(str(file.checksum) for file in files)],
        min_count=min_counts,
    )
