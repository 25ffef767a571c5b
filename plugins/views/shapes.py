"""The last six runs of character classes: upper case, lower case, digit, or a specific mark."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout

RUN_COUNT = 6


@plugin("view")
def compute_shape_key(text: Text) -> tuple[Array, ...]:
    layout = get_layout(text)
    previous_shapes = layout.shift_values(layout.shapes, 1)
    if not layout.is_character_level:
        return layout.shapes, previous_shapes
    is_run_start = layout.shapes != previous_shapes
    ranks = range(1, RUN_COUNT + 1)
    return tuple(layout.find_latest(layout.shapes, is_run_start, rank) for rank in ranks)
