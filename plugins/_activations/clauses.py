"""The clause language of token programs.

A program predicts a firing if some clause with `fires` holds, and no clause without it does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NotRequired, TypedDict

MAX_TESTS_PER_CLAUSE = 3
WINDOW_LENGTHS = (2, 4, 8)
TOKEN_NAMES = ("last", "previous", "earlier")  # the variables of a program, by offset


# The source text of these three functions is copied into programs, so they keep their short names.
def word(t: str) -> str:
    return t.strip().lower() or t


def shape(t: str) -> str:  # ' Romeo' is ' Aa', 'ing' is 'a', '?' is '.'
    case = "a" if t.islower() else "Aa" if t.istitle() else "A" if t.isupper() else "."
    return " " + case if t.startswith(" ") else case


def band(n: int) -> str:  # '0', '1', '2-3', '4-7', '8-15', ...
    low = 1 << n.bit_length() >> 1
    return f"{low}-{2 * low - 1}" if n > 1 else str(n)


# The functions that a test can apply to a token, by their source template.
TRANSFORMS: dict[str, Callable[[str], str]] = {
    "{}": str,
    "word({})": word,
    "word({})[:4]": lambda token: word(token)[:4],
    "word({})[:5]": lambda token: word(token)[:5],
    "word({})[-2:]": lambda token: word(token)[-2:],
    "shape({})": shape,
}
TOKEN, WORD, STEM, LONG_STEM, ENDING, SHAPE = TRANSFORMS

# The tests of a position's counters, by their source: the counter, and a function of it.
COUNTER_TESTS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "band(position)": ("position", band),
    "position < 8": ("position", lambda position: position < 8),
    "band(gap)": ("gap", band),
    "repeated": ("gap", lambda gap: gap > 0),
}
POSITION, IS_START, GAP, IS_REPEAT = COUNTER_TESTS


class TokenTest(NamedTuple):
    """Tests the token `offset` before the last one, or any of the `window` tokens before it.

    Attributes:
        subject: a key of TRANSFORMS or of COUNTER_TESTS.
    """

    subject: str = TOKEN
    offset: int = 0
    window: int = 0

    @property
    def name(self) -> str:
        """The test's key in a clause, which is its expression in the source."""
        if self.window:
            return f"window({self.window})"
        return self.subject.format(TOKEN_NAMES[self.offset])


ALL_TESTS = [
    *(TokenTest(item, offset) for item in TRANSFORMS for offset in range(len(TOKEN_NAMES))),
    *(TokenTest(window=length) for length in WINDOW_LENGTHS),
    *map(TokenTest, COUNTER_TESTS),
]
TEST_BY_NAME = {test.name: test for test in ALL_TESTS}


class Clause(TypedDict):
    """A conjunction of tests. The optional fields are measured on train.

    Attributes:
        fires: false for an exception.
        when: the required value of each test, by name, or a list of alternatives.
        support: at how many positions it holds; for an exception, of those that it overrules.
        firings: at how many of those the feature fires.
        gain: how much the program's F1 would fall without it.
        strength: the mean activation where it is the first clause of a prediction.
        words: the most frequent words that its stems match.
        is_rare: whether it is the list of rare and unseen tokens, strongest first.
    """

    fires: bool
    when: dict[str, Any]
    support: NotRequired[int]
    firings: NotRequired[int]
    gain: NotRequired[float]
    strength: NotRequired[float]
    words: NotRequired[list[str]]
    is_rare: NotRequired[bool]


def list_alternatives(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
