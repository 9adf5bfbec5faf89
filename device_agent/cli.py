"""`python -m device_agent`: options, start-up and shutdown."""

from __future__ import annotations

import argparse
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

from device_agent import advertise
from device_agent.agent import Agent
from device_agent.check import check
from device_agent.identity import Identity, State
from device_agent.runtimes import OWNER_OPTIONS, Config
from device_agent.server import Server, listen
from device_agent.supervisor import Supervisor, WorkerError
from protocol.limits import DEFAULT_PORT

_MAX_NAME_CHARS = 63


def main() -> int:
    args = _parser().parse_args()
    config = {name: getattr(args, name) for name in OWNER_OPTIONS}
    try:
        if args.local:
            return _serve_parent(args.local, config)
        state = State(args.state)
        if args.reset_code:
            state.reset_code()
        if args.reset_code or args.show_code:
            print(state.identity().code)
            return 0
        return _check(args, state, config) if args.check else _serve(args, state, config)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m device_agent", description="Time models for paired hosts.")
    add = parser.add_argument
    add("--name", type=_name, default=socket.gethostname().split(".")[0], help="default: the host name")
    add("--bind", metavar="ADDR", default="0.0.0.0", help="the address to listen on (default: all of IPv4)")
    add("--port", metavar="N", type=_port, default=DEFAULT_PORT, help="default: %(default)s; 0 picks a free one")
    add("--state", metavar="DIR", type=Path, help="holds the ID and code (default: ~/.local/state/lathost)")
    add("--check", action="store_true", help="test this device's set-up and exit")
    add("--show-code", action="store_true", help="print the pairing code and exit")
    add("--reset-code", action="store_true", help="print a new code, which unpairs every host, and exit")
    add("--local", type=Path, help=argparse.SUPPRESS)
    for name, (metavar, summary) in OWNER_OPTIONS.items():
        add(f"--{name}", dest=name, metavar=metavar, help=summary, action="append", default=[])
    return parser


def _name(text: str) -> str:
    if not 0 < len(text) <= _MAX_NAME_CHARS or ":" in text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"a name has 1 to {_MAX_NAME_CHARS} characters and no colon")
    return text


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("a port is a number from 0 to 65535")
    return int(text)


def _check(args: argparse.Namespace, state: State, config: Config) -> int:
    state.identity()
    findings = check(Supervisor(state.claim_scratch(), config), args.bind, args.port)
    for finding in findings:
        print(f"{finding.verdict:4}  {finding.topic:11} {finding.text}")
    return int(any(finding.verdict == "FAIL" for finding in findings))


def _serve(args: argparse.Namespace, state: State, config: Config) -> int:
    try:
        listener = listen(args.bind, args.port)
    except OSError as error:
        raise OSError(
            f"cannot listen on {args.bind}:{args.port}: {error.strerror}\n  Choose another --port or --bind."
        ) from error
    address, port = listener.getsockname()[:2]
    scratch, stop = state.claim_scratch(), threading.Event()
    identity, agent = state.identity(), Agent(args.name, state.identity, scratch, config)
    try:
        agent.list_runtimes()
    except WorkerError as error:
        raise OSError(f"{error}\n  Run the agent with --check to see what is missing.") from error
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=Server(listener, agent).serve_forever, daemon=True).start()

    print(f"lathost agent {args.name} is listening on {address}:{port}")
    if not sys.stdout.isatty():
        print("For the pairing code, run the agent with --show-code: others may read this log.")
    else:
        spec = args.name if advertise.available() else f"ADDRESS:{port}"
        print(f"Pairing code: {identity.code}\nOn the host, once: lathost pair {spec} {identity.code}")
    if not agent.runtimes:
        print("No runtime is installed. Run the agent with --check for the command that installs one.")
    sys.stdout.flush()
    if advertise.available():
        advertise.advertise(args.name, identity.id, address, port, stop)
    stop.wait()
    shutil.rmtree(scratch, ignore_errors=True)
    return 0


def _serve_parent(scratch: Path, config: Config) -> int:
    """The `local` device: its ID and code come on stdin, its port goes to stdout, and it ends with its stdin."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the host's to handle
    identity, listener = Identity(*sys.stdin.readline().split()), listen("127.0.0.1", 0)
    server = Server(listener, Agent("local", lambda: identity, scratch, config))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
    shutil.rmtree(scratch, ignore_errors=True)
    return 0
