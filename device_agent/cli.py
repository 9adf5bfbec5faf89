"""`python -m device_agent`: options, start-up and shutdown."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from device_agent.agent import Agent
from device_agent.door import Door
from device_agent.identity import Identity
from device_agent.runtimes import OWNER_OPTIONS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m device_agent")
    parser.add_argument("--local", action="store_true", required=True)
    for name, (metavar, summary) in OWNER_OPTIONS.items():
        parser.add_argument(f"--{name}", dest=name, metavar=metavar, help=summary, action="append", default=[])
    args = parser.parse_args()
    config = {name: getattr(args, name) for name in OWNER_OPTIONS}
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    identity = Identity(*sys.stdin.readline().split())
    with tempfile.TemporaryDirectory(prefix="lathost-") as scratch:
        listener = socket.create_server(("127.0.0.1", 0))
        door = Door(listener, Agent("local", lambda: identity, Path(scratch), config))
        threading.Thread(target=door.serve_forever, daemon=True).start()
        print(listener.getsockname()[1], flush=True)
        sys.stdin.read()
    os._exit(0)
