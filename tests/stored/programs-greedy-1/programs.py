"""Token programs: `PROGRAMS[feature](tokens so far)` is 1 where it should fire."""


# F1 0.948 in train, 0.944 in test
def feature_0(input_tokens: list[str]) -> int:
    fire = {' cat', ' cats'}
    return int(input_tokens[-1] in fire)


# F1 0.230 in train, 0.000 in test
def feature_1(input_tokens: list[str]) -> int:
    fire = {' cat'}
    return int(input_tokens[-1] in fire)


# F1 0.383 in train, 0.320 in test
def feature_2(input_tokens: list[str]) -> int:
    fire = {' dog'}
    return int(input_tokens[-1] in fire)


# F1 0.956 in train, 0.963 in test
def feature_3(input_tokens: list[str]) -> int:
    fire = {' The', ' cat', ' run', ' cats', 'ing', ' running'}
    return int(input_tokens[-1] in fire)


# F1 0.923 in train, 0.865 in test
def feature_4(input_tokens: list[str]) -> int:
    fire = {'�#11'}
    return int(input_tokens[-1] in fire)


# F1 0.277 in train, 0.152 in test
def feature_5(input_tokens: list[str]) -> int:
    fire = {'�#10', 'ing', ' cats', ' running', '.', ' run', '�#11', ' dog'}
    return int(input_tokens[-1] in fire)


# F1 0.989 in train, 0.978 in test
def feature_6(input_tokens: list[str]) -> int:
    fire = {'ing', ' running'}
    return int(input_tokens[-1] in fire)


PROGRAMS = {
    0: feature_0,
    1: feature_1,
    2: feature_2,
    3: feature_3,
    4: feature_4,
    5: feature_5,
    6: feature_6,
}
