"""The workstation's side of lathost: the `lathost` command and the work behind it."""

__version__ = "0.2.0"
