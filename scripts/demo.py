"""Installs lathost into .venv, sweeps this machine, and shows predicted beside measured for well-known networks.

Any arguments go to `lathost sweep`, for example `--budget 1m`.
"""

import sys

from installing.environments import environment, run

if __name__ == "__main__":
    if sys.version_info < (3, 10):
        sys.exit("error: lathost needs Python 3.10 or newer")
    python = environment(".venv", "--editable", ".")
    run(python, "-m", "host", "sweep", *sys.argv[1:], "-o", "predictor.json")
    run(python, "-m", "host", "validate", "predictor.json")
    print(f"\nNext, with your own model: {python.with_name('lathost')} predict predictor.json MODEL.tflite")
