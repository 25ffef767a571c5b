"""Tokens further back, with gaps. Unlike `skips`, these look across the end of a sentence."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_distant_keys(text: Text) -> dict[str, tuple[Array, ...]]:
    """A key's name has the distances of its tokens."""
    first, second, third, fourth = get_layout(text).list_recent_tokens(4)
    return {
        "2": (second,),
        "3": (third,),
        "4": (fourth,),
        "1_3": (first, third),
        "2_3": (second, third),
        "1_4": (first, fourth),
    }
