"""Runs the bundled agent on Debian's aarch64 Python with the real aarch64 wheels under qemu, and sweeps it.

It shows that the agent works on ARM; the timings mean nothing. It needs a Debian host with qemu-user, and installs
nothing outside its own folder.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from host.devices.bundle import bundle
from host.system.errors import UserError
from host.system.terminal import say
from predictor import Predictor
from scripts.benchmarks.common import options
from scripts.benchmarks.common.devices import running_agents
from scripts.benchmarks.common.processes import start_lathost
from scripts.benchmarks.common.tables import Table, yes_or_no

PACKAGES = ("ai-edge-litert", "tflite-runtime")
BUDGET_S = 30
# LiteRT reads this to choose its kernels, and crashes on the x86 text that qemu would pass through.
CPUINFO = (
    "processor\t: {}\nBogoMIPS\t: 108.00\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU implementer\t: 0x41\n"
    "CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n"
)
PLATFORMS = ("manylinux2014", "manylinux_2_27", "manylinux_2_28", "manylinux_2_34")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime-package", action="append", choices=PACKAGES, help="only this one (default: both)")
    options.add_keep(parser, "the downloads for the next run")
    options.add_budget(parser, f"{BUDGET_S}s")


def make_sysroot(folder: Path) -> Path:
    """Unpacks arm64 packages with an apt state of its own, so the machine's is left alone."""
    sysroot, apt = folder / "sysroot", folder / "apt"
    if not (sysroot / "proc/cpuinfo").exists():
        for part in ("lists/partial", "archives/partial"):
            (apt / part).mkdir(parents=True, exist_ok=True)
        (apt / "status").touch()
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Dir::Cache": apt}
        settings |= {"Dir::State": apt, "Dir::State::status": apt / "status", "Debug::NoLocking": "1"}
        apt_get = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt_get, "update"])  # a third party's source may have no arm64; the next step decides
        wanted = ["python3", "libstdc++6"]
        subprocess.run([*apt_get, "install", "--download-only", "--no-install-recommends", *wanted], check=True)
        for package in (apt / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, sysroot], check=True)
        if not (sysroot / "lib").exists():
            (sysroot / "lib").symlink_to("usr/lib")
        (sysroot / "proc").mkdir(exist_ok=True)
        (sysroot / "proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count() or 1))))
    return sysroot


def make_python(folder: Path, sysroot: Path, package: str) -> Path:
    """A script that stands in for the board's python, so that the agent can start its worker with it too."""
    real, site = (sysroot / "usr/bin/python3").resolve(), folder / package
    if not site.exists():
        wheels = [package, "msgpack", "zeroconf", "numpy<2" if package == "tflite-runtime" else "numpy"]
        target = ["--target", site, "--only-binary=:all:", "--python-version", real.name.removeprefix("python")]
        target += [f"--platform={platform}_aarch64" for platform in PLATFORMS]
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *target, *wheels], check=True)
    python = folder / f"python-{package}"
    python.write_text(
        f'#!/bin/sh\nexport PYTHONHOME="{sysroot}/usr" PYTHONPATH="{site}"\n'
        f'exec qemu-aarch64 -cpu cortex-a72 -L "{sysroot}" -0 "{python}" "{real}" "$@"\n'
    )
    python.chmod(0o755)
    return python


def sweep_under(python: Path, args: argparse.Namespace) -> Predictor | None:
    """None if the sweep failed."""
    folder = args.scratch / f"sweep-{python.name}"
    folder.mkdir()
    agent_file, output = folder / "agent.pyz", folder / "predictor.json"
    agent_file.write_bytes(bundle())
    subprocess.run([python, agent_file, "--check", "--state", folder / "state", "--bind", "127.0.0.1"], check=True)
    with running_agents(launcher=(python, agent_file), cwd=folder) as (agent,):
        budget = f"--budget={args.budget or BUDGET_S}s"
        status = start_lathost("sweep", agent.spec, budget, "--workspace", folder / "workspace", "-o", output).wait()
    return None if status else Predictor.load(output)


def sweeps(args: argparse.Namespace) -> Table:
    if not shutil.which("qemu-aarch64"):
        raise UserError("qemu-aarch64 is not on the PATH", "Install it: apt-get install qemu-user")
    folder = options.kept_folder(args)
    sysroot = make_sysroot(folder)
    table = Table(("Runtime", "Version", "The sweep completes"))
    for package in args.runtime_package or PACKAGES:
        predictor = sweep_under(make_python(folder, sysroot, package), args)
        if predictor:
            say(f"Swept {predictor.target}, on {predictor.target.arch}.")
        table.add(package, predictor.target.runtime_version if predictor else "", yes_or_no(predictor is not None))
        table.require(predictor is not None, f"a sweep of {package} completes")
    return table


PARTS = {"sweeps": sweeps}
