"""The word so far, with the first word of the line or of a recent paragraph."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_opening_keys(text: Text) -> dict[str, tuple[Array, ...]]:
    layout = get_layout(text)
    current_word = (layout.word_prefix, layout.last_symbol)
    is_blank_line = layout.is_newline & (layout.shift_values(layout.is_newline, 1) > 0)
    return {
        "line": (*current_word, layout.find_first_word(layout.is_newline)),
        "paragraph": (*current_word, layout.find_first_word(is_blank_line)),
        "paragraph_before": (*current_word, layout.find_first_word(is_blank_line, rank=2)),
    }
