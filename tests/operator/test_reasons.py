"""Whoever meets a reason on an RLJob can look it up."""

import ast
import re

from tests.operator.cluster import ROOT

TAKE_A_REASON = {"JobError", "Refused", "failed", "hold", "warn", "word", "_crashed"}
PAGE = (ROOT / "docs/guides/troubleshooting.md").read_text()
SOURCES = [
    path.read_text()
    for folder in ("operator", "runtime")
    for path in (ROOT / folder).rglob("*.py")
    if path.parent.name not in ("cli", "view", "trackers")  # their own errors reach no status
]


def places(node):
    """The parts of `node` that may be a reason."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in TAKE_A_REASON:
            return node.args
        case ast.keyword(arg="reason"):
            return [node.value]
        case ast.Assign(targets=[ast.Name(id="reason") | ast.Tuple([ast.Name(id="reason"), *_])]):
            return [node.value]
    return []


def words(node, constants):
    match node:
        case ast.Constant(value=str(text)) if re.fullmatch(r"[A-Z]+[a-z][A-Za-z]*", text):
            return {text}
        case ast.Name(id=name) if name in constants:
            return words(constants[name], {})
        case ast.IfExp(body=first, orelse=second) | ast.Tuple([first, second]):
            return words(first, constants) | words(second, constants)
    return set()


def reasons(source):
    tree = ast.parse(source)
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    constants = {ast.unparse(node.targets[0]): node.value for node in assignments}
    found = (place for node in ast.walk(tree) for place in places(node))
    return {word for place in found for word in words(place, constants)}


def test_every_reason_is_explained():
    found = set().union(*map(reasons, SOURCES))
    assert found >= {"Unschedulable", "ReplicaCrashed", "RewardsFailing", "NoGPU", "NameTaken"}
    assert not sorted(reason for reason in found if f"`{reason}`" not in PAGE)


def test_every_reason_that_is_explained_exists():
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", PAGE)))
    assert len(listed) > 50
    assert not [reason for reason in listed if not any(f'"{reason}"' in text for text in SOURCES)]
