"""Runs in a sandbox pod, and prints as JSON what the agent's code could see and reach there.

Its argument is a list of requests to the job's own pods: a method, a URL and a token for each.
"""

import contextlib
import importlib.util
import json
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def status(method, url, token):
    """None if nothing answers, as where a NetworkPolicy is enforced."""
    body = None if method == "GET" else b"{}"
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {token}"}, method=method)
    try:
        with urllib.request.urlopen(request, timeout=5) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def readable():
    """The variables of every process, and every file of the sandbox's own."""
    for path in (*Path("/proc").glob("[0-9]*/environ"), *Path("/tmp").rglob("*")):
        with contextlib.suppress(OSError):
            yield f"{path}: {path.read_text(errors='replace')}"


with ThreadPoolExecutor(64) as pool:
    statuses = list(pool.map(lambda request: status(*request), json.loads(sys.argv[1])))
found = {
    "statuses": statuses,
    "text": "\n".join(readable()),
    "mounts": [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()],
    "hasRLJob": bool(importlib.util.find_spec("rljob")),
}
print(json.dumps(found))
