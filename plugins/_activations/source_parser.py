"""Recovers the clauses of a program that was stored only as source, without executing it."""

import ast

from harness import HarnessError

from .clauses import Clause, TokenTest


def _parse_window(generator: ast.comprehension) -> TokenTest:
    """Parse `for t in input_tokens[-N:-1]`."""
    match generator.iter:
        case ast.Subscript(ast.Name("input_tokens"), ast.Slice(ast.expr() as start)):
            return TokenTest(window=-ast.literal_eval(start) - 1)
    raise ValueError(f"unexpected loop over {ast.unparse(generator.iter)}")


def _parse_condition(condition: ast.expr, fires: bool, window_name: str = "") -> list[Clause]:
    match condition:
        case ast.Call(ast.Name("any"), [ast.GeneratorExp(comparison, [generator])]):
            return _parse_condition(comparison, fires, _parse_window(generator).name)
        case ast.Compare(subject, [ast.Eq()], [literal]):
            values = [ast.literal_eval(literal)]
        case ast.Compare(subject, [ast.In()], [ast.Set(literals)]):
            values = [ast.literal_eval(literal) for literal in literals]
        case _:
            raise ValueError(f"unexpected condition {ast.unparse(condition)}")
    expressions = subject.elts if isinstance(subject, ast.Tuple) else [subject]
    names = [window_name if name == "t" else name for name in map(ast.unparse, expressions)]
    value_tuples = values if isinstance(subject, ast.Tuple) else [(value,) for value in values]
    return [Clause(fires=fires, when=dict(zip(names, item, strict=True))) for item in value_tuples]


def _parse_statement(statement: ast.stmt) -> list[Clause]:
    match statement:
        case ast.Assign([ast.Name("fire")], literal):
            tokens = sorted(ast.literal_eval(literal))
            return [Clause(fires=True, when={TokenTest().name: token}) for token in tokens]
        case ast.If(condition, [ast.Return(ast.Constant(0 | 1 as result))], []):
            return _parse_condition(condition, fires=bool(result))
        case (
            ast.FunctionDef("word" | "shape")
            | ast.Assign([ast.Name("input_tokens") | ast.Tuple()])
            | ast.Return(ast.Constant(0))
        ):
            return []
        case ast.Return() if ast.unparse(statement) == "return int(input_tokens[-1] in fire)":
            return []
    raise ValueError(f"unexpected statement at line {statement.lineno}")


def parse_clauses(source: str) -> list[Clause]:
    """Return the clauses of a fire set, or of a `predict` function of the first release."""
    try:
        match ast.parse(source).body:
            case [ast.FunctionDef("predict", body=statements)]:
                return [clause for item in statements for clause in _parse_statement(item)]
        raise ValueError("it is not a single function named predict")
    except (SyntaxError, ValueError, TypeError) as error:
        raise HarnessError(f"its source is not in the clause language: {error}") from error
