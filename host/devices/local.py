"""The `local` device: an agent process of our own on loopback, with a pairing code that only we know."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from host.devices.bundle import SOURCE_ROOT, bundle
from host.devices.link import Address, Link
from host.system.errors import UserError
from protocol.limits import SILENCE_S
from protocol.pairing import new_code

# The agent is the one beside this package, whatever the current folder holds.
_ENTRY = "import sys; sys.path[0] = sys.argv.pop(); import device_agent.__main__"


class LocalAgent:
    def __init__(self, python: str, agent_args: Sequence[str]) -> None:
        self._python = python
        try:
            self._agent_args = [*shlex.split(os.environ.get("LATHOST_LOCAL_AGENT", "")), *agent_args]
        except ValueError as error:
            raise UserError(f"LATHOST_LOCAL_AGENT cannot be read: {error}", "Quote it as for a shell.") from error
        self._id = "local-" + hashlib.sha256(platform.node().encode()).hexdigest()[:10]
        self._code = new_code()
        self._process: subprocess.Popen[str] | None = None
        self._scratch = ""

    def connect(self) -> Link:
        """Starts the agent afresh: if it was running, its link has failed."""
        self.close()
        link = Link(Address("127.0.0.1", self._start()), SILENCE_S)
        link.secure(self._code)
        return link

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            try:
                process.communicate(timeout=3)  # it ends with its stdin, and so also when we are killed
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)  # both remove it, as either may be killed

    def _start(self) -> int:
        self._scratch = tempfile.mkdtemp(prefix="lathost-")
        source = SOURCE_ROOT
        if self._python != sys.executable:
            # Our folder may be a site-packages, whose numpy and runtime would hide that Python's own.
            source = Path(self._scratch, "agent.pyz")
            source.write_bytes(bundle())
        command = [self._python, "-c", _ENTRY, *self._agent_args, "--local", self._scratch, str(source)]
        pipe = subprocess.PIPE
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
            except OSError as error:
                raise UserError(f"cannot run {self._python}: {error.strerror}", "Name a Python.") from error
            self._process = process
            assert process.stdin and process.stdout
            # On stdin, because other users can read a command line.
            with suppress(OSError):
                print(self._id, self._code, file=process.stdin, flush=True)
            answer = process.stdout.readline().strip()
            if not answer.isdigit():
                self.close()
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise UserError(f"the local agent did not start: {cause}", "Try: python -m device_agent --check")
        return int(answer)
