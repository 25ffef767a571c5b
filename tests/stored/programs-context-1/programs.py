"""Token programs: `PROGRAMS[feature](tokens so far)` is 1 where it should fire."""


# F1 0.948 in train, 0.944 in test
def feature_0(input_tokens: list[str]) -> int:
    def word(t: str) -> str:
        return t.strip().lower() or t
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    earlier, previous, last = ['', '', '', *input_tokens[-3:]][-3:]
    if word(last) in {'cat', 'cats'}:
        return 1
    return 0


# F1 0.692 in train, 0.000 in test
def feature_1(input_tokens: list[str]) -> int:
    def word(t: str) -> str:
        return t.strip().lower() or t
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    earlier, previous, last = ['', '', '', *input_tokens[-3:]][-3:]
    if (word(previous), word(last)) == ('the', 'cat'):
        return 1
    return 0


# F1 0.810 in train, 0.800 in test
def feature_2(input_tokens: list[str]) -> int:
    def word(t: str) -> str:
        return t.strip().lower() or t
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    earlier, previous, last = ['', '', '', *input_tokens[-3:]][-3:]
    if any((word(last), t) == ('dog', '.') for t in input_tokens[-5:-1]):
        return 1
    return 0


# F1 0.983 in train, 0.990 in test
def feature_3(input_tokens: list[str]) -> int:
    def word(t: str) -> str:
        return t.strip().lower() or t
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    earlier, previous, last = ['', '', '', *input_tokens[-3:]][-3:]
    if word(previous) == '\n':
        return 0
    if word(last) in {'the', 'cat', 'run', 'cats'}:
        return 1
    if word(last)[-2:] == 'ng':
        return 1
    return 0


# F1 0.923 in train, 0.865 in test
def feature_4(input_tokens: list[str]) -> int:
    def word(t: str) -> str:
        return t.strip().lower() or t
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    earlier, previous, last = ['', '', '', *input_tokens[-3:]][-3:]
    if word(last) == '�#11':
        return 1
    return 0


# F1 0.947 in train, 0.850 in test
def feature_5(input_tokens: list[str]) -> int:
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    if any(t == '\n' for t in input_tokens[-3:-1]):
        return 1
    return 0


# F1 0.989 in train, 0.978 in test
def feature_6(input_tokens: list[str]) -> int:
    def word(t: str) -> str:
        return t.strip().lower() or t
    input_tokens = [t for t in input_tokens if t not in {'<bos>'}]
    earlier, previous, last = ['', '', '', *input_tokens[-3:]][-3:]
    if word(last)[-2:] == 'ng':
        return 1
    return 0


PROGRAMS = {
    0: feature_0,
    1: feature_1,
    2: feature_2,
    3: feature_3,
    4: feature_4,
    5: feature_5,
    6: feature_6,
}
