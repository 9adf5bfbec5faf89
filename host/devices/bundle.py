"""The agent as one file: a zip application of its sources, which any Python from 3.8 on runs."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

from host.system.files import FileKind

SOURCE_ROOT = Path(__file__).parents[2]
BUNDLE = FileKind("a bundle of the agent", rb"#!/usr/bin/env python3\nPK.{0,200}device_agent/")


def bundle() -> bytes:
    sources = {"__main__.py": b"import device_agent.__main__\n"}
    for package in ("device_agent", "protocol"):
        for path in sorted((SOURCE_ROOT / package).rglob("*.py")):
            sources[path.relative_to(SOURCE_ROOT).as_posix()] = path.read_bytes()
    file = io.BytesIO()
    file.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(file, "w") as archive:
        for name, source in sources.items():
            # A bare ZipInfo has a fixed date, so the same sources give the same file.
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED, compresslevel=9)
    return file.getvalue()
