"""Writes `programs.py`: the shared helpers, a function for each feature, and the vocabulary."""

from .program import Program
from .source import (
    HELPERS,
    VARIABLE_DEFINITIONS,
    format_short_form,
    format_skipping_lines,
    get_source_lines,
    indent_lines,
)
from .table import ActivationTable

HEADER = '''"""Token programs, which say whether a feature fires at the last of the tokens so far.

    predict_ids(feature, token_ids)       1 or 0
    predict_strength(feature, token_ids)  the predicted activation
    PROGRAMS[feature](spell(token_ids))   1 or 0, from strings

A program fires if one of its clauses yields a strength, and none yields VETO. A feature that never
fired in train has no program, and is predicted never to fire.
"""

import inspect

VETO = None'''

FUNCTIONS = '''def program(clauses):
    """Turn a generator of strengths, whose parameters are variables, into a function of tokens."""
    names = list(inspect.signature(clauses).parameters)

    def list_strengths(input_tokens):
        variables = read_variables(input_tokens)
        strengths = list(clauses(*(variables[name] for name in names))) if variables else []
        return [] if VETO in strengths else strengths

    def predict(input_tokens):
        return int(bool(list_strengths(input_tokens)))

    predict.strength = lambda input_tokens: [*list_strengths(input_tokens), 0.0][0]
    return predict


class Programs(dict):
    def __missing__(self, feature):
        if feature not in range(FEATURE_COUNT):
            raise KeyError(f"feature {feature!r} is not in the range 0 to {FEATURE_COUNT - 1}")
        return lambda input_tokens: 0


def spell(token_ids):
    """Return the strings that programs read, for a list, an array or a tensor of ids."""
    return [SPELLINGS[int(token_id)] for token_id in token_ids]


def predict_ids(feature, token_ids):
    return PROGRAMS[feature](spell(token_ids))


def predict_strength(feature, token_ids):
    """A program without strengths gives 1 where it fires."""
    predict = PROGRAMS[feature]
    return getattr(predict, "strength", predict)(spell(token_ids))'''


def _format_variable_reader(table: ActivationTable) -> str:
    result = ", ".join(f"{name}={name}" for name in VARIABLE_DEFINITIONS)
    skipping_lines = format_skipping_lines(table.skipped_spellings)
    body = [*skipping_lines, *VARIABLE_DEFINITIONS.values(), f"return dict({result})"]
    return "\n".join(["def read_variables(input_tokens):", *indent_lines(body)])


def format_program_sections(programs: list[Program]) -> list[str]:
    """Return each program under its scores, and then the dict of all."""
    sections = []
    index_lines = []
    for program in programs:
        function_name = f"feature_{program['feature']}"
        comment = "# F1 {train_f1:.3f} in train, {test_f1:.3f} in test\n".format(**program)
        sections.append(comment + format_short_form(program, function_name, is_abbreviated=False))
        index_lines.append(f"    {program['feature']}: {function_name},\n")
    return [*sections, "PROGRAMS = {\n" + "".join(index_lines) + "}\n"]


def format_module(programs: list[Program], feature_count: int, table: ActivationTable) -> bytes:
    helpers = ["\n".join(get_source_lines(helper)) for helper in HELPERS]
    preamble = [HEADER, *helpers, _format_variable_reader(table), FUNCTIONS]
    vocabulary = f"# By token id.\nSPELLINGS = {table.spellings!r}\n"
    footer = f"PROGRAMS = Programs(PROGRAMS)\nFEATURE_COUNT = {feature_count}\n\n{vocabulary}"
    sections = [*(text + "\n" for text in preamble), *format_program_sections(programs), footer]
    return "\n\n".join(sections).encode()
