"""The RLJob API and the messages between its processes. Free of torch."""

from pathlib import Path

# The generators were released as `rljob.api.crd` and `rljob.api.reference`.
__path__.append(str(Path(__file__).with_name("generators")))
