"""The word so far, with the last two punctuation marks."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


def _ends_with_punctuation(symbol: str) -> bool:
    return symbol[-1] != " " and not symbol[-1].isalnum()


@plugin("view")
def compute_punctuation_key(text: Text) -> tuple[Array, ...]:
    layout = get_layout(text)
    is_punctuation = layout.hash_property(_ends_with_punctuation) > 0
    last_mark = layout.find_latest(layout.shapes, is_punctuation)
    second_last_mark = layout.find_latest(layout.shapes, is_punctuation, rank=2)
    return layout.word_prefix, layout.last_symbol, last_mark, second_last_mark
