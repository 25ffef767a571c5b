"""Writes text as the words of a model's ARPA export, which is the input that KenLM needs."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from harness import BOUNDARY, HarnessError

from ._reading.documents import DocumentReader
from ._reading.files import find_files
from .arpa import list_arpa_words
from .model import LanguageModel


def tokenize_files(
    language_model: LanguageModel,
    files: Sequence[str | Path],
    encoding: str = "utf-8",
    format: str | None = None,
    field: str | None = None,
) -> Iterator[str]:
    """Yield a line for each sentence, without its markers; or with other units, each document."""
    vocabulary = language_model.vocabulary
    reader = language_model.make_reader(
        DocumentReader, encoding=encoding, format=format, field=field
    )
    spellings = np.array(list_arpa_words(vocabulary), object)
    marker_count = int(vocabulary.get_unit().has_sentences)  # at each end of a sequence
    for path in find_files(files, "FILES"):
        documents = reader.read_documents(path, is_retained=False)
        try:
            tokens = vocabulary.encode(list(documents.values())).tokens
        except HarnessError as error:
            raise HarnessError(f"{path}: {error}") from error
        for start, stop in itertools.pairwise(np.flatnonzero(tokens == BOUNDARY).tolist()):
            yield " ".join(spellings[tokens[start + 1 + marker_count : stop - marker_count]])
