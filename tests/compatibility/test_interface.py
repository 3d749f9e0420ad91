"""Commands, flags, schemas and importable names may grow. None that was released may go."""

import ast
import importlib
import json
import subprocess
import sys

import pytest
import yaml

from rljob.api.live import effect
from tests.compatibility import interface
from tests.compatibility.common import ROOT, lost, recorded

CRD = "crds/rljob.dev_rljobs.yaml"
FLOORS = ("minimum", "minLength", "minItems", "minProperties")
CEILINGS = ("maximum", "maxLength", "maxItems", "maxProperties")
LIMITS = ("type", "pattern", "format", "exclusiveMinimum", "exclusiveMaximum", "uniqueItems")
MEANINGS = ("x-kubernetes-preserve-unknown-fields", "x-kubernetes-int-or-string", "default")


def narrowed(old, new, path=""):
    """Lists where the schema `new` refuses what `old` took, or reads it otherwise."""
    if new is None:
        return [f"{path} is gone"]
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [path] if new is not True and old not in (False, new) else []
    keys = [key for key in FLOORS if new.get(key, -1e99) > old.get(key, -1e99)]
    keys += [key for key in CEILINGS if new.get(key, 1e99) < old.get(key, 1e99)]
    keys += [key for key in LIMITS if key in new and new[key] != old.get(key)]
    keys += [key for key in MEANINGS if key in old and lost(old[key], new.get(key))]
    if "enum" in new and not set(old.get("enum", [...])) <= set(new["enum"]):
        keys.append("enum")
    found = [f"{path}: {key} was {old.get(key)}, and is {new.get(key)}" for key in keys]
    # A new field may be required where defaults fill it in: Helm's, and the API server's.
    needed = set(new.get("required", ())) - set(old.get("required", ()))
    found += [f"{path}.{name} is required" for name in needed & set(old.get("properties", ()))]
    for name, field in old.get("properties", {}).items():
        found += narrowed(field, new.get("properties", {}).get(name), f"{path}.{name}")
    for key in ("items", "additionalProperties"):
        found += narrowed(old.get(key, True), new.get(key, True), f"{path}[]")
    return found


def test_the_crd_takes_all_that_it_took_and_keeps_its_defaults(tmp_path):
    subprocess.run([sys.executable, "-m", "rljob.api.crd"], cwd=tmp_path, check=True)
    old = recorded("schemas")["crd"]
    new = yaml.load((tmp_path / CRD).read_text(), yaml.CSafeLoader)["spec"]
    (before,) = old.pop("versions")
    now = next(version for version in new["versions"] if version["name"] == before["name"])
    assert not narrowed(*(version.pop("schema")["openAPIV3Schema"] for version in (before, now)))
    for version in (before, now):
        version["additionalPrinterColumns"] = {
            column["name"]: column for column in version["additionalPrinterColumns"]
        }
    assert not lost(old, new) + lost(before, now)


def test_the_charts_schema_takes_all_that_it_took():
    today = json.loads((ROOT / "charts/rljob/values.schema.json").read_text())
    assert not narrowed(recorded("schemas")["values"], today)


def test_fields_that_could_change_during_a_run_still_can():
    assert not [path for path in recorded("words")["liveFields"] if not effect(path)]


def test_every_reason_is_still_in_the_source():
    sources = (path for top in ("operator", "runtime") for path in (ROOT / top).rglob("*.py"))
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    words = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert not set(recorded("words")["reasons"]) - words


def test_commands_keep_their_arguments_and_flags():
    old, new = recorded("commands"), interface.commands()
    for command, parameters in old.items():
        for name, facts in parameters.items():
            if facts["required"]:  # it may become optional
                del facts["required"], facts["default"]
            assert name in new[command], command
        added = (name for name in new[command] if name not in parameters)
        assert not [name for name in added if new[command][name]["required"]], command
    assert not lost(old, new)


@pytest.mark.parametrize("program", interface.PROGRAMS)
def test_programs_in_pods_keep_their_flags(program):
    old, new = recorded("programs")[program], interface.flags(program)
    assert not lost(old["takesValue"], new["takesValue"])
    for choice in new["required"]:
        assert any(set(before) <= set(choice) for before in old["required"]), choice


def test_public_names_can_be_imported_from_where_they_were():
    modules = {importlib.import_module(name): names for name, names in recorded("names").items()}
    assert not [
        f"{module.__name__}.{name}"
        for module, names in modules.items()
        for name in names
        if not hasattr(module, name)
    ]


def test_public_classes_keep_their_parameters_and_gain_only_optional_ones():
    today = interface.signatures(recorded("names"))
    for name, old in recorded("signatures").items():
        assert today[name][: len(old)] == old, name
        assert all("=" in one or one[0] == "*" for one in today[name][len(old) :]), name
