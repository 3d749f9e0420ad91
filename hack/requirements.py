"""Prints the project's dependencies, with those of the named extras (by default all of them).

Installing these before the project lets an image layer, or the cache, outlive changes of code.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
wanted = [line for extra in sys.argv[1:] or extras for line in extras[extra]]
print(*project["dependencies"], *wanted, sep="\n")
