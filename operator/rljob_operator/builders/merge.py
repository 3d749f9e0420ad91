"""Lays one pod template over another, much as a strategic merge patch would."""

from typing import Any

from rljob_operator.objects import Object

DEEP = ("containers", "initContainers")
KEYS = {
    **dict.fromkeys((*DEEP, "env", "volumes", "imagePullSecrets"), ("name",)),
    "volumeMounts": ("mountPath",),
    "ports": ("containerPort", "protocol"),
    "tolerations": ("key", "effect", "value"),
}
"""What identifies an item of each list. Other lists are replaced whole."""


class TemplateError(ValueError):
    """A pod template cannot be used."""


def merge(base: Object, patch: Any, path: str) -> Object:
    """A copy of `base` with `patch` laid over it. A null removes a field. Errors name `path`."""
    if not isinstance(patch, dict):
        raise TemplateError(f"{path} must be a map")
    result = dict(base)
    for name, value in patch.items():
        old, at = base.get(name), f"{path}.{name}"
        if value is None:
            result.pop(name, None)
        elif name in KEYS and not path.endswith(("labels", "annotations", "nodeSelector")):
            result[name] = _merge_items(name, old or [], value, at)
        elif isinstance(old, dict) or isinstance(value, dict):
            result[name] = merge(old if isinstance(old, dict) else {}, value, at)
        else:
            result[name] = value
    return result


def _merge_items(name: str, base: list[Object], patch: Any, path: str) -> list[Object]:
    if not isinstance(patch, list) or not all(isinstance(item, dict) for item in patch):
        raise TemplateError(f"{path} must be a list of maps")

    def identity(item: Object) -> str:
        return "/".join(str(item.get(key, "")) for key in KEYS[name])

    if name in DEEP and not all(isinstance(item.get("name"), str) for item in patch):
        raise TemplateError(f"each of {path} needs a name")
    items = {identity(item): item for item in base}
    for item in patch:
        # Half of one volume or variable and half of another would be neither.
        old = items.get(identity(item), {}) if name in DEEP else {}
        items[identity(item)] = merge(old, item, f"{path}[{identity(item)}]")
    return list(items.values())
