"""A fitted model outside the run that produced it: loading, saving and prediction."""

import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, cast
from weakref import WeakMethod

import numpy as np

from harness import (
    Array,
    BackoffChain,
    Batch,
    ConfigSource,
    Corpus,
    HarnessError,
    IndexedCorpus,
    Model,
    OnceCache,
    RunComponents,
    Setting,
    Text,
    cache_per_owner,
    is_stream,
    list_further_inputs,
    list_values,
    load_cells,
    log_shadowing_files,
    make_unknown_name_error,
    once_property,
    require_memory,
)

from ._inference.inputs import convert_document, convert_documents, encode_independent_texts
from ._inference.top_k import list_top_k
from ._reading.documents import DocumentReader
from ._reading.files import find_files, list_corpus_patterns
from ._storage.array_file import is_array_file
from ._storage.guard import OutputGuard
from ._storage.model_file import FittedModel, ModelFile, locate_model_file, write_model
lazy from ._arpa.model import load_arpa
lazy from ._inference.automaton import BackoffAutomaton, build_automaton
lazy from ._inference.backends import Backend, State, make_backend, map_batches, prefers_automaton
lazy from ._inference.context_cache import append_target, make_cached_batch
lazy from ._inference.search import TextSearch
lazy from ._scoring.byte_costs import ByteMeter

BACKENDS = ("auto", "automaton", "trie")
FILE_KEYS = ("tokenizer", "word_list")  # of [corpus], besides its text
BYTES_PER_PROBABILITY = 16  # float64, and a copy


class _BackendTable(dict[str | None, "Backend"]):
    """The backend for each value of `model`, which is created on first use."""

    def __init__(self, language_model: LanguageModel) -> None:
        self._get_backend = WeakMethod(language_model.get_backend)  # a cycle would delay freeing

    def __missing__(self, model: str | None) -> Backend:
        self[model] = cast(Any, self._get_backend())(model)
        return self[model]


class LanguageModel:
    """Counts, with the gate and the baselines that were fitted on them.

    In every method, `model` names a baseline to use instead of the gate. A text is a string, or a
    sequence of tokens; for the byte, ids and subword units, also a list, array or tensor of ids.

    Attributes:
        backend: one of BACKENDS; see `get_backend`.
        file: the model file, if the model was loaded.
    """

    def __init__(
        self,
        fitted: FittedModel,
        source_path: Path | None,
        file: ModelFile | None = None,
        backend: str = "auto",
    ) -> None:
        self.backend: str = Setting(str, choices=BACKENDS).check("backend", backend)
        self.components = fitted.components
        self.vocabulary = fitted.train.vocabulary
        self.depth = fitted.components.depth
        self.cache = OnceCache()
        self._unverified = fitted
        self._source_path = source_path
        self.file = file
        self._backends = _BackendTable(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as `multiprocessing` makes, verifies its plugins and builds its backends."""
        derived_names = ("fitted", "byte_meter", "search", "_backends")
        return {name: value for name, value in vars(self).items() if name not in derived_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backends = _BackendTable(self)

    @classmethod
    def fit(
        cls, config: ConfigSource, overrides: Iterable[str] = (), backend: str = "auto"
    ) -> Self:
        """Fit a config with one cell, without scoring it or writing anything."""
        cell, *other_cells = load_cells(config, overrides)
        if other_cells:
            raise HarnessError("a model is one cell, and this config has a grid: set 'grid={}'")
        components = RunComponents(cell.config)
        log_shadowing_files(components.registry.shadowing_files)
        corpus = components.read_corpus()
        experiment = components.recipe(corpus, components.depth)
        components.fit_models(experiment)
        source_path = None if isinstance(config, dict) else Path(config).absolute()
        return cls(
            FittedModel.from_experiment(components, experiment), source_path, backend=backend
        )

    @classmethod
    def load(
        cls, path: str | Path, plugin_directories: Iterable[str | Path] = (), backend: str = "auto"
    ) -> Self:
        """Read an ARPA file, a model file or a run's one model, which is verified on first use."""
        path = locate_model_file(Path(path))
        if not is_array_file(path):
            return cls(load_arpa(path), path.absolute(), backend=backend)
        file = ModelFile(path, list_values(plugin_directories))
        language_model = cls(file.model, file.path.absolute(), file, backend)
        if file.edited_plugins:
            language_model.get_model()  # verifies the file now
        return language_model

    def save(self, path: str | Path, force: bool = False, automata: Iterable[str] = ()) -> None:
        """`automata` names the backoff chains, such as "gate", to store precomputed as well."""
        self.components.registry.require_plugin_files("saving a model")
        names = list_values(automata)
        roles = [self.get_role(name) for name in names]
        roles = [role for role in roles if not hasattr(self.get_model(role), "automaton")]
        with self.make_output_guard("saved model", force).open(Path(path)) as file:
            write_model(file, self.fitted, {role: self._get_automaton(role) for role in roles})

    @once_property
    def fitted(self) -> FittedModel:
        if self.file:
            self.file.verify_content()
        return self._unverified

    @property
    def counts(self) -> IndexedCorpus:
        return self.fitted.counts

    @once_property
    def byte_meter(self) -> ByteMeter:
        return ByteMeter(self.counts, self.fitted.omitted_symbols)

    @once_property
    def search(self) -> TextSearch:
        self.require_train("a search")
        return TextSearch(self.fitted)

    def require_train(self, purpose: str) -> Text:
        if self.components.model_names.get("gate") == "arpa":
            raise HarnessError(f"{purpose} needs the training text, which an ARPA file lacks")
        return self.fitted.train

    def count_phrase(self, phrase: Any) -> int:
        """Return how often the tokens of `phrase` occur in the counted text, overlaps included."""
        return len(self.search.find_starts(convert_document(phrase, self.vocabulary))[0])

    def find_phrase(self, phrase: Any, limit: int = 10) -> list[dict[str, Any]]:
        """Return the first `limit` occurrences, as the `matches` of `harness find --json`."""
        Setting(int, low=0).check("limit", limit)
        return self.search.list_matches(convert_document(phrase, self.vocabulary), limit)

    def get_role(self, model: str | None = None) -> str:
        """Return `model`, or by default the first: the mixture, the gate, or a baseline."""
        roles = self.components.models
        if model and model not in roles:
            raise make_unknown_name_error("model", model, roles)
        return model or next(iter(roles))

    def get_model(self, model: str | None = None) -> Model:
        return self.fitted.components.models[self.get_role(model)]

    def require_chain(self, model: str | None, purpose: str) -> BackoffChain:
        if chain := self.get_model(model).get_chain():
            return chain
        name = self.components.model_names[self.get_role(model)]
        raise HarnessError(
            f"{purpose} needs a backoff chain, and {name} is not one: "
            "use linear, discount or kneser_ney"
        )

    def coefficients(self) -> dict[str, dict[str, float]]:
        """Return the gate's `theta` and `effects`, as in the results of a run."""
        if coefficients := self.get_model().coefficients():
            return coefficients
        raise HarnessError('only model.gate = "linear" and "discount" have coefficients')

    def make_output_guard(self, kind: str, force: bool, *other_inputs: Path) -> OutputGuard:
        """Return a guard that protects the model's own file or config, and its corpus files."""
        inputs = [*other_inputs, *filter(None, [self._source_path])]
        inputs += map(Path, list_further_inputs(self.components.config))
        corpus_config = self.components.config["corpus"]
        inputs += [Path(corpus_config[key]) for key in FILE_KEYS if key in corpus_config]
        for pattern in list_corpus_patterns(corpus_config):
            with suppress(HarnessError):  # the corpus has moved
                inputs += find_files([pattern], "corpus")
        return OutputGuard(kind, force, inputs)

    def reread_corpus(self) -> Corpus:
        """Read the corpus that the config names. Its train text must be the model's."""
        config = self.components.config
        if any(map(is_stream, list_corpus_patterns(config["corpus"]))):
            raise HarnessError("the corpus was a stream, which cannot be read again")
        corpus = self.components.read_corpus()
        has_same_tokens = np.array_equal(corpus.train.tokens, self.fitted.train.tokens)
        if corpus.train.vocabulary.symbols != self.vocabulary.symbols or not has_same_tokens:
            raise HarnessError("the corpus has changed since the model was fitted")
        return corpus

    def make_reader[R: DocumentReader](self, reader_type: type[R], **options: str | None) -> R:
        """Return a reader for this model's unit. `field` defaults to that of its corpus."""
        corpus_field = self.components.config["corpus"].get("field")
        options["field"] = options.get("field") or corpus_field
        return reader_type(self.vocabulary.get_unit(), options)

    def encode(self, documents: Any) -> Text:
        """Encode one text, or a list of texts, each of which is predicted independently."""
        converted = convert_documents(documents, self.vocabulary)
        return encode_independent_texts(converted, self.vocabulary)

    def encode_prompt(self, prompt: Any) -> Array:
        """Return the ids of an unfinished text: no sentence end or BOUNDARY follows them."""
        document = convert_document(prompt, self.vocabulary)
        tokens = self.vocabulary.encode([document]).tokens
        if not self.vocabulary.get_unit().has_sentences:
            return tokens[:-1]
        _, _, last_line = str(document).rpartition("\n")
        if last_line.split():
            return tokens[:-2]  # without the sentence end and the BOUNDARY
        return np.insert(tokens, len(tokens), self.vocabulary.sentence_start_id)

    def decode(self, tokens: Any) -> str:
        """Return the text of vocabulary ids. Bytes that are not UTF-8 become surrogate escapes."""
        return self.vocabulary.get_unit().decode_symbols(self.vocabulary.list_symbols(tokens))

    def log_probs(self, text: Any, model: str | None = None) -> Array:
        """Return [token_count]: the natural logarithm of each token's probability."""
        encoded = self._convert_to_text(text)
        return self._backends[model].compute_log_probs(encoded)

    def score_text(
        self, text: Any, bos: bool = True, eos: bool = True, model: str | None = None
    ) -> float:
        """Return the total natural log-probability of `text`.

        By words, `bos` and `eos` say whether the text starts a sentence and ends one.
        """
        return self._backends[model].score_text(text, bos, eos)

    def score_texts(
        self, texts: Any, bos: bool = True, eos: bool = True, model: str | None = None
    ) -> Array:
        """Return [text_count]: `score_text` of each of `texts`."""
        return self._backends[model].score_texts(texts, bos, eos)

    def get_start_state(self, bos: bool = True, model: str | None = None) -> State:
        """Return the state before a text. A state is immutable and hashable."""
        tokens = self.encode_prompt("")
        return self._backends[model].read_prompt(tokens if bos else tokens[:1])

    def advance_state(
        self, state: State, token: Any, model: str | None = None
    ) -> tuple[float, State]:
        """Return the natural log-probability of `token` in `state`, and the state after it."""
        return self._backends[model].advance_state(state, token)

    def get_top_tokens(
        self, state: State, k: int = 10, model: str | None = None
    ) -> list[tuple[Any, float]]:
        """Return the `k` most probable tokens in `state`, each with its log-probability."""
        Setting(int, low=0).check("k", k)
        backend = self._backends[model]
        distribution = backend.compute_top_distribution(state, k)
        token_ids = list_top_k(distribution, k)
        with np.errstate(divide="ignore"):
            log_probs = np.log(distribution[token_ids]).tolist()
        return list(zip(map(backend.converter.get_token, token_ids), log_probs, strict=True))

    def distributions(self, text: Any, model: str | None = None) -> Array:
        """Return [token_count, vocab_size]: the distribution before each token."""
        encoded = self._convert_to_text(text)
        compute = self.get_model(model).compute_distributions
        if not encoded.target_count:
            return np.empty((0, self.vocabulary.size))
        byte_count = BYTES_PER_PROBABILITY * encoded.target_count * self.vocabulary.size
        require_memory(byte_count, "a distribution for each token", "pass less text at a time")
        positions = encoded.find_target_positions()
        return map_batches(compute, self.counts, encoded, positions, self.depth)

    def next_distribution(self, context: Any, model: str | None = None) -> Array:
        """Return [vocab_size]: the probability of each token after the text `context`."""
        tokens = self.encode_prompt(context)
        backend = self._backends[model]
        return backend.compute_distribution(backend.read_prompt(tokens))

    def make_next_token_batch(self, tokens: Array) -> Batch:
        return make_cached_batch(self.counts, *append_target(tokens), self.depth)

    def get_backend(self, model: str | None = None, job_size: float = math.inf) -> Backend:
        """Return the backend of the prediction methods, or the best one for a job of `job_size`.

        With `backend="auto"`, a backoff chain has an automaton if that fits in memory. A job does
        not build one if the trie would be faster, but it uses one that exists or is in the file.
        """
        if model in self._backends:
            return self._backends[model]
        role = self.get_role(model)
        uses_automaton = self.backend == "automaton" or hasattr(self.get_model(role), "automaton")
        if self.backend == "auto" and self.get_model(role).get_chain():
            is_stored = self.file is not None and role in self.file.automata
            uses_automaton = is_stored or prefers_automaton(self.counts, self.depth, job_size)
        return self._make_backend(role, uses_automaton)

    @cache_per_owner
    def _make_backend(self, role: str, uses_automaton: bool) -> Backend:
        automaton = self._get_automaton(role) if uses_automaton else None
        return make_backend(self.counts, self.get_model(role), automaton)

    @cache_per_owner
    def _get_automaton(self, role: str) -> BackoffAutomaton:
        if automaton := getattr(self.get_model(role), "automaton", None):  # that of an ARPA file
            return automaton
        chain = self.require_chain(role, "an automaton")
        stored_automata = self.file.automata if self.file else {}
        return stored_automata.get(role) or build_automaton(self.counts, chain)

    def _convert_to_text(self, text: Any) -> Text:
        if not isinstance(text, Text):
            return self.vocabulary.encode([convert_document(text, self.vocabulary)])
        if text.vocabulary != self.vocabulary:
            raise HarnessError("that text was encoded with another model's vocabulary")
        return text
