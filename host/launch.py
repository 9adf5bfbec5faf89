"""The `lathost` entry point. It is all of host/ that has to run on the agent's older Pythons."""

import sys


def main() -> int:
    if sys.version_info < (3, 10):
        print("error: lathost needs Python 3.10 or newer; `python -m device_agent` works on this one", file=sys.stderr)
        return 1
    from host.cli import run

    return run(sys.argv[1:])
