"""What the API server asks of any object's metadata, which no CRD's schema states."""

import re
from collections.abc import Iterator
from typing import Any

FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "ownerReferences"),
    *("finalizers", "uid", "resourceVersion", "generation", "creationTimestamp", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds", "managedFields"),
)
DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
KEY = rf"((?=[^/]{{1,253}}/){DNS_LABEL}(\.{DNS_LABEL})*/)?{WORD}"
A_WORD = "at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end"
ANNOTATION_BYTES = 256 << 10


def problems(metadata: dict[str, Any]) -> Iterator[str]:
    """What is wrong with metadata whose fields have the right types."""
    namespace = metadata.get("namespace")
    if namespace and (len(namespace) > 63 or not re.fullmatch(DNS_LABEL, namespace)):
        yield "metadata.namespace must be at most 63 lower-case letters, digits and inner hyphens"
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    for field, keys in ("labels", labels), ("annotations", map(str.lower, annotations)):
        for key in keys:
            if not re.fullmatch(KEY, key):
                yield f"metadata.{field}: the key {key!r:.80} must be {A_WORD}, after any `domain/`"
    for key, value in labels.items():
        if value and not re.fullmatch(WORD, value):
            yield f"metadata.labels.{key:.80}: {value!r:.80} must be {A_WORD}"
    if sum(len((key + value).encode()) for key, value in annotations.items()) > ANNOTATION_BYTES:
        yield f"metadata.annotations must be at most {ANNOTATION_BYTES >> 10} KiB in all"
