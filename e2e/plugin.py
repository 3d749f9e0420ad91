"""`kubectl rljob`, for a user who has the built-in `edit` role and nothing more."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from e2e.kube import PATIENCE


class Plugin:
    def __init__(self, namespace, folder):
        namespace.kubectl("create", "serviceaccount", "user")
        account = f"--serviceaccount={namespace.name}:user"
        namespace.kubectl("create", "rolebinding", "user", "--clusterrole=edit", account)
        view = ("config", "view", "--minify", "--flatten", "--output=json")
        config = json.loads(namespace.kubectl(*view))
        config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "user").strip()}
        config["contexts"][0]["context"]["namespace"] = namespace.name
        (folder / "kubeconfig").write_text(json.dumps(config))
        self._environment = os.environ | {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        self._folder, self._numbers, self._started = folder, itertools.count(), []

    def start(self, *arguments):
        """Returns a function that waits for its success, and gives its output."""
        log = self._folder / f"{next(self._numbers)}-{arguments[0]}.out"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["kubectl", "rljob", *map(str, arguments)],
                cwd=self._folder,
                env=self._environment,
                stdout=output,
                stderr=output,
            )
        self._started.append(process)

        def result():
            assert process.wait(PATIENCE) == 0, log.read_text()
            return log.read_text()

        return result

    def __call__(self, *arguments):
        return self.start(*arguments)()

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
