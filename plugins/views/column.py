"""A token's offset in its line."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout

COLUMNS_PER_BUCKET = 4


@plugin("view")
def compute_column_keys(text: Text) -> dict[str, tuple[Array, ...]]:
    layout = get_layout(text)
    column = layout.count_since(layout.is_newline)
    return {
        "last": (column, layout.last_symbol),
        "word": (column // COLUMNS_PER_BUCKET, layout.word_prefix, layout.last_symbol),
    }
