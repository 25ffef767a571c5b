"""What the document has been about, over its latest few words, sentences and paragraphs."""

from collections.abc import Sequence

from harness import Text, Vectors, plugin


@plugin("view")
def sum_topic_vectors(
    text: Text, *, time_constants: Sequence[int] = [3, 15, 100]
) -> dict[str, Vectors]:
    """A key's name is its time constant."""
    table = text.lexicon.vectors["topic"]
    return {str(length): Vectors(table, time_constant=length) for length in time_constants}
