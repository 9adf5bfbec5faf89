"""The workspace: raw samples in SQLite, between measuring and fitting."""

from host.workspace.database import open_database
from host.workspace.samples import Series, Sweep, find_series

__all__ = ["Series", "Sweep", "find_series", "open_database"]
