"""The case-folded word so far."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_word_key(text: Text) -> tuple[Array, ...]:
    layout = get_layout(text)
    return layout.word_prefix, layout.last_symbol
