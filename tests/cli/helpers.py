"""`rljob` as a user calls it, and never with this computer's own kubeconfig."""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

import numpy as np
import pyte
import safetensors.numpy
from typer.testing import CliRunner

from rljob.cli import app

NO_CLUSTER = {"KUBECONFIG": os.devnull, "KUBERNETES_SERVICE_HOST": "", "KUBERNETES_MASTER": ""}
COMMAND = (sys.executable, "-m", "rljob.cli")


def rljob(*arguments, code=0, **environment):
    """In this process, which is quicker. Returns the output, or the one line of an error."""
    result = CliRunner().invoke(
        app, list(map(str, arguments)), env=NO_CLUSTER | environment, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    if not code:
        return result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def write_peft_adapter(folder, values=800_000, seed=0):
    """One of rank 8 and alpha 16. By default, its weights are several chunks long."""
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["v_proj", "q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {"weight": np.random.default_rng(seed).random(values, np.float32)}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def entering(volume, before=""):
    """Runs the receiver here, with `volume` as its claim. `before` begins its line of shell."""
    line = f'{before} "$0" "$2" "$3" "{volume}${{4#/storage}}" "$5"'
    return ("sh", "-c", line, sys.executable)


class Program:
    """As a process, whose output goes to a pipe."""

    def __init__(self, *arguments, **environment):
        self.raw = b""
        self._ours, theirs = self._open()
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | NO_CLUSTER | environment,
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)

    def _open(self):
        return os.pipe()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        while self._read():
            pass
        self.process.wait()
        os.close(self._ours)

    @property
    def text(self):
        return self.raw.decode(errors="replace")

    def shows(self, words, seconds=120):
        end = time.monotonic() + seconds
        while words not in self.text:
            assert time.monotonic() < end and self._read(), self.text
        return self.text

    def ends(self, code):
        while self._read():
            pass
        assert self.process.wait() == code, self.text
        return self.text

    def _read(self):
        """False at the end."""
        if not select.select([self._ours], [], [], 1)[0]:
            return True
        try:
            data = os.read(self._ours, 1 << 16)
        except OSError:  # how a terminal says that it has closed
            return False
        self.raw += data
        return bool(data)


class Terminal(Program):
    """On a pseudo-terminal. Its `text` is what a terminal would show now."""

    def __init__(self, *arguments, **environment):
        self.screen = pyte.Screen(100, 40)
        self._stream, self._fed = pyte.ByteStream(self.screen), 0
        size = {"COLUMNS": str(self.screen.columns), "LINES": str(self.screen.lines)}
        super().__init__(*arguments, TERM="xterm-256color", **size, **environment)

    def _open(self):
        ours, theirs = pty.openpty()
        size = struct.pack("4H", self.screen.lines, self.screen.columns, 0, 0)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
        return ours, theirs

    @property
    def text(self):
        self._stream.feed(self.raw[self._fed :])
        self._fed = len(self.raw)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()


def has_curves(text):
    return sum("\u2801" <= character <= "\u28ff" for character in text) > 10
