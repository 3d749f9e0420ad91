"""Two rewards for the numbers game: one as TRL calls it, one as verl does."""

import ast
import operator
import re
from fractions import Fraction

OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def value_of(node):
    """Never pass a model's text to `eval`: rewards run with the trainer's rights."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](value_of(node.left), value_of(node.right))
    raise ValueError("only whole numbers and + - * / are allowed")


def solves(expression, numbers, target):
    if sorted(re.findall(r"\d+", expression)) != sorted(numbers.split()):
        return False
    try:
        return value_of(ast.parse(expression.strip(), mode="eval").body) == int(target)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False  # a bad answer scores 0; an exception would leave it unscored


def correct(completions, numbers, target, **kwargs):
    """Each argument is a list, with one entry for each completion."""
    return [float(solves(*one)) for one in zip(completions, numbers, target, strict=True)]


def tidy(solution_str, **kwargs):
    """Called once for each completion. Keys beside `score` become metrics."""
    answers = solution_str.count("<answer>")
    ends_there = solution_str.rstrip().endswith("</answer>")
    return {"score": float(answers == 1 and ends_there), "answers": answers}
