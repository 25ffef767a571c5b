"""Recent tokens with gaps. Each key's name lists its tokens' distances from the next one."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_skip_keys(text: Text) -> dict[str, tuple[Array, ...]]:
    layout = get_layout(text)
    token_at = {
        distance: layout.shift_values(text.tokens, distance - 1) for distance in range(1, 5)
    }
    return {
        "2_3": (token_at[2], token_at[3]),
        "1_3_4": (token_at[1], token_at[3], token_at[4]),
    }
