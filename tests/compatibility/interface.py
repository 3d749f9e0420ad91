"""Describes this Python's commands and importable names, as JSON."""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import rljob.api
from tests.compatibility.common import members
from tests.compatibility.internals import command_line

PROGRAMS = ("rljob.coordinator", "rljob.sidecar", "rljob.ray.worker", "rljob_operator")
WITH_SIGNATURES = ("rljob.rollouts", "rljob.task.environment")


def commands():
    root = command_line()
    return {name: _parameters(one) for name, one in {"rljob": root, **root.commands}.items()}


def _parameters(command):
    """Options by each of their flags, and arguments by their position."""
    found, arguments = {}, [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        facts = {"required": one.required, "takesValue": not getattr(one, "is_flag", False)}
        kind = one.type_descriptor.annotation
        facts["choices"] = members(map(str, kind if isinstance(kind, enum.EnumType) else ()))
        facts["default"] = None if one.default is None else str(one.default)
        names = [f"argument {arguments.index(one)}"] if one in arguments else one.opts
        found |= dict.fromkeys(names, facts)
    return found


def flags(program):
    """Its flags, from its usage. Each entry of `required` lists flags of which one is needed."""
    command = [sys.executable, "-m", program, "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = usage.partition("\n\n")[0]
    takes_value = {flag: bool(value) for flag, value in re.findall(r"(--[\w-]+)(\s+[A-Z])?", usage)}
    needed = re.findall(r"\(.*?\)|--[\w-]+", re.sub(r"(?s)\[.*?\]", "", usage), re.DOTALL)
    return {"takesValue": takes_value, "required": [re.findall(r"--[\w-]+", n) for n in needed]}


def defined_names():
    """The public names that each public module defines or exports."""
    found = {}
    api = [module.name for module in pkgutil.iter_modules(rljob.api.__path__, "rljob.api.")]
    for module in map(importlib.import_module, [*api, *WITH_SIGNATURES]):
        names = set(getattr(module, "__all__", ()))
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                parts = (part for part in ast.walk(node) if isinstance(part, ast.Name))
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                stored = {part for target in targets for part in ast.walk(target)}
                names |= {part.id for part in parts if part in stored}
        found[module.__name__] = sorted(name for name in names if not name.startswith("_"))
    return found


def signatures(names):
    """The parameters of each class in `WITH_SIGNATURES`, and of its public methods."""
    found = {}
    for module in WITH_SIGNATURES:
        for name in names[module]:
            if inspect.isclass(kind := getattr(importlib.import_module(module), name)):
                for method, function in inspect.getmembers(kind, inspect.isfunction):
                    if method == "__init__" or not method.startswith("_"):
                        parameters = inspect.signature(function).parameters.values()
                        found[f"{module}.{name}.{method}"] = [
                            str(one.replace(annotation=one.empty)) for one in parameters
                        ]
    return found
