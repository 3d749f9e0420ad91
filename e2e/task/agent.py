import json
import time
import urllib.request
from pathlib import Path

HOLD, KEY = Path("/tmp/hold"), Path("/tmp/key")


def solve(prompt, base_url, api_key, model):
    """Makes two calls. While its pod has the file HOLD, it stops between them and shows its key."""

    def complete(text):
        body = json.dumps({"model": model, "prompt": text}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{base_url}/completions", body, headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["text"]

    text = complete(prompt)
    if HOLD.exists():
        with KEY.open("a") as file:  # others add theirs, and the test reads the first
            file.write(api_key + "\n")
        time.sleep(3600)
    text += complete(f"{prompt}{text} More:")
    return sum(letter >= "\x80" for letter in text) / (len(text) + 1)
