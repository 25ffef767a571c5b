"""The kind of plugin that copies a file of records, with new fields."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from harness import HarnessError, PluginKind

from .._reading.documents import RecordFile


class NewFields(NamedTuple):
    """The fields to add to each record.

    Attributes:
        types: `int` or `float`, by field name.
        compute: from a list of texts to the values of each field, which can be None.
    """

    types: Mapping[str, type]
    compute: Callable[[list[str]], Mapping[str, list[Any]]]

    def require_unused(self, location: str, existing_names: Iterable[str]) -> None:
        if clashing_names := self.types.keys() & existing_names:
            raise HarnessError(
                f"{location} already has a field '{min(clashing_names)}': "
                "give the new fields a --prefix"
            )


class Annotator(Protocol):
    """Yields the bytes of a copy of `file` with `fields`. Its name is that of the format."""

    def __call__(self, file: RecordFile, fields: NewFields, /) -> Iterator[bytes]: ...


ANNOTATOR = PluginKind[Annotator]("annotator", "plugins/corpora/annotators", Annotator)
