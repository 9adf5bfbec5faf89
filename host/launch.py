"""The `lathost` entry point. It is all of host/ that has to run on the agent's older Pythons."""

import io
import os
import signal
import sys


def main() -> int:
    if sys.version_info < (3, 10):
        print("error: lathost needs Python 3.10 or newer; `python -m device_agent` works on this one", file=sys.stderr)
        return 1
    # While modules load there is nothing to tidy up, and some libraries would turn Ctrl-C into an ImportError.
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    # Our matrices are too small to gain from threads, whose spinning would disturb a measurement on this machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack the letters of a file's name
    from host import cli

    args = cli.parse(sys.argv[1:])
    signal.signal(signal.SIGINT, on_interrupt)
    return cli.execute(args)
