"""The classes of the latest tokens: subtrees of the tree gate's tree, at three levels."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_class_keys(
    text: Text, *, coarse_level: int = 4, medium_level: int = 7, fine_level: int = 10
) -> dict[str, tuple[Array, ...]]:
    """A key's name has a letter for each token, newest first: its level, or w for the word."""
    lexicon = text.lexicon
    words = get_layout(text).list_recent_tokens(4)

    def list_classes(level: int) -> list[Array]:
        classes = lexicon.get_classes(level)
        return [classes[tokens] for tokens in words]

    coarse = list_classes(coarse_level)
    medium = list_classes(medium_level)
    fine = list_classes(fine_level)
    return {
        "f": (fine[0],),
        "m": (medium[0],),
        "ff": (fine[0], fine[1]),
        "mm": (medium[0], medium[1]),
        "mmm": (medium[0], medium[1], medium[2]),
        "ccc": (coarse[0], coarse[1], coarse[2]),
        "cccc": tuple(coarse),
        "wm": (words[0], medium[1]),
        "mw": (medium[0], words[1]),
        "wcc": (words[0], coarse[1], coarse[2]),
    }
