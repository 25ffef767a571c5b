"""Adds downloads, checksums, every file format and the removal of copies to `CorpusReader`."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from harness import (
    CORPUS_PARTS,
    Config,
    Corpus,
    CorpusReader,
    Documents,
    HarnessError,
    PluginKind,
    Registry,
    Setting,
    Text,
    Unit,
    format_names,
    hash_module_sources,
    list_file_names,
    log,
)

from .copies import find_copied_documents, find_train_copies, is_repetitive
from .documents import DocumentReader
from .files import find_files
from .matches import MatchIndex, mark_matches

KEY_PREFIXES = {"path": "", **{part: f"{part}_" for part in CORPUS_PARTS}}


class Source(Protocol):
    """Provides the file `path`, given the value of the `[corpus]` key with the plugin's name."""

    def __call__(self, path: Path, value: str, sha256: str, /) -> Path: ...


SOURCE = PluginKind[Source]("source", "plugins/corpora/sources", Source)


def _remove_duplicates(documents: Documents, parts: dict[str, Documents], unit: Unit) -> list[str]:
    """Delete from each of `parts` the copies of earlier parts' documents, and return their names.

    A piece of a split document is a copy if that piece, or its whole document, is one.
    """
    if len(documents) < 2:
        return []
    hashes = {name: unit.hash_document(document) for name, document in documents.items()}
    seen_counts = Counter(hashes[name] for name in parts["train"])
    duplicate_names = []
    for part in [part for name, part in parts.items() if name != "train"]:
        for name, piece in list(part.items()):
            is_split = name in parts["train"]
            copy_count = seen_counts[hashes[name]] - is_split
            if is_split and unit.hash_document(piece) != hashes[name]:
                copy_count += seen_counts[unit.hash_document(piece)]
            if copy_count and len(piece.strip() if isinstance(piece, str) else piece):
                duplicate_names.append(str(name))
                del part[name]
        seen_counts.update(hashes[name] for name in part)
    return duplicate_names


def _make_copies_error(part_name: str, names: list[Any]) -> HarnessError:
    return HarnessError(
        f"every {part_name} document is a copy of text in an earlier part of the corpus: "
        + format_names(names)
    )


class FileCorpusReader(CorpusReader):
    def __init__(self, unit: Unit, corpus_config: Config, registry: Registry) -> None:
        super().__init__(unit, corpus_config, registry)
        self._reader = DocumentReader(unit, corpus_config, registry)
        self.checksums = self._reader.checksums
        self.source_hash = hash_module_sources(Path(__file__))
        for key, prefix in KEY_PREFIXES.items():  # these keys describe the one file of their part
            for name in ("sha256", *registry.find_plugins(SOURCE)):
                if prefix + name in corpus_config and len(corpus_config.get(key, [])) != 1:
                    raise HarnessError(f"corpus.{prefix}{name} requires a single corpus.{key}")

    @staticmethod
    def list_settings(registry: Registry) -> dict[str, Setting]:
        names = ("sha256", *registry.find_plugins(SOURCE))
        file_keys = [prefix + name for prefix in KEY_PREFIXES.values() for name in names]
        return dict.fromkeys(["format", "field", *file_keys], Setting(str))

    def read_files(self, key: str) -> Documents:
        patterns = self.corpus_config[key]
        prefix = KEY_PREFIXES[key]
        sha256 = self.corpus_config.get(f"{prefix}sha256", "").lower()
        for name in self.registry.find_plugins(SOURCE):
            if prefix + name in self.corpus_config:
                provide_file = self.registry.load(SOURCE, name).value
                patterns = [
                    provide_file(Path(patterns[0]), self.corpus_config[prefix + name], sha256)
                ]
        paths = find_files(patterns, f"corpus.{key}")
        self._reader.require_total_size(paths)

        documents: Documents = {}
        for path in paths:
            if str(path) in self.checksums:
                raise HarnessError(
                    f"{path} is in both corpus.{key} and an earlier part of the corpus"
                )
            documents |= self._reader.read_documents(path)
            checksum = self.checksums[str(path)]
            if sha256 and checksum != sha256:
                raise HarnessError(
                    f"{path}: its checksum, {checksum}, is not corpus.{prefix}sha256"
                )
        return documents

    def remove_copies(self, documents: Documents, parts: dict[str, Documents]) -> list[str]:
        names = _remove_duplicates(documents, parts, self.unit)
        for part_name, part in parts.items():
            if names and not any(map(len, part.values())):
                raise _make_copies_error(part_name, names)
        return names

    def _remove_near_copies(
        self, index: MatchIndex, text: Text, part_name: str, part: Documents
    ) -> list[str]:
        """Delete from `part`, which is `text`, the documents that are almost wholly in train."""
        is_copied = find_copied_documents(text, index.find_matches(text), index.sizes.min_length)
        if not is_copied.any():
            return []
        starts = self.unit.encode_documents(list(part.values())).list_document_starts()
        has_tokens = np.diff(starts, append=len(text.tokens) - 1) > 1
        is_copied = has_tokens & is_copied[np.searchsorted(text.document_starts, starts)]
        names = list(itertools.compress(part, is_copied))
        if len(names) == np.count_nonzero(has_tokens):
            if part_name not in self.corpus_config or is_repetitive(text):
                return []  # a split of one text that repeats itself, which the overlap shows
            raise _make_copies_error(part_name, names)
        for name in names:
            del part[name]
        return list(map(str, names))

    def match_with_train(self, corpus: Corpus, parts: dict[str, Documents]) -> Corpus:
        index = MatchIndex.build(corpus.train)
        names = corpus.duplicate_files
        for part_name, part in parts.items():
            text = getattr(corpus, part_name)
            if new_names := self._remove_near_copies(index, text, part_name, part):
                names = names + new_names
                corpus.scored_documents[part_name] = list(part.values())
                text = text.vocabulary.encode(corpus.scored_documents[part_name])
                corpus = corpus._replace(**{part_name: text})
        if names:
            message = "excluded %d document(s) from the scores, as copies of earlier text: %s"
            log.warning(message, len(names), format_names(names))
        is_matched = mark_matches(corpus.heldout, index.find_matches(corpus.heldout))
        return corpus._replace(
            heldout_files=list_file_names(parts["heldout"]),
            duplicate_files=names,
            copies=find_train_copies(index, corpus.heldout_range_count),
            heldout_overlap=float(is_matched.mean()),
        )
