"""The `lathost` entry point. It is all of host/ that has to run on the agent's older Pythons."""

import os
import sys


def main() -> int:
    if sys.version_info < (3, 10):
        print("error: lathost needs Python 3.10 or newer; `python -m device_agent` works on this one", file=sys.stderr)
        return 1
    # Our matrices are too small to gain from threads, whose spinning would disturb a measurement on this machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from host.cli import run

    return run(sys.argv[1:])
