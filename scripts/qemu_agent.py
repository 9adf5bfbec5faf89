"""Runs the bundled agent on Debian's aarch64 Python with the real aarch64 wheels under qemu, and sweeps it.

It shows that the agent works on ARM; the timings mean nothing. It needs a Debian host with qemu-user, and changes
nothing outside FOLDER, where the downloads are kept for the next run.

    python scripts/qemu_agent.py FOLDER [--runtime-package tflite-runtime] [--budget 40s]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from agents import RunningAgent, lathost

from host.devices.bundle import bundle

# LiteRT reads this to choose its kernels, and crashes on the x86 text that qemu would pass through.
CPUINFO = (
    "processor\t: {}\nBogoMIPS\t: 108.00\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU implementer\t: 0x41\n"
    "CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n"
)
PLATFORMS = ("manylinux2014", "manylinux_2_27", "manylinux_2_28", "manylinux_2_34")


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runtime-package", choices=("ai-edge-litert", "tflite-runtime"), default="ai-edge-litert")
    parser.add_argument("--budget", default="40s")
    args = parser.parse_args()
    folder = args.folder.resolve()
    python = make_python(folder, make_sysroot(folder), args.runtime_package)
    agent_file, state, output = folder / "agent.pyz", folder / "state", folder / f"{args.runtime_package}.json"
    agent_file.write_bytes(bundle())
    subprocess.run([python, agent_file, "--check", "--state", state, "--bind", "127.0.0.1"], check=True)

    with RunningAgent(state, launcher=(python, agent_file), cwd=folder) as agent:
        os.environ["LATHOST_PAIRING_CODE"] = agent.code
        options = ["--budget", args.budget, "--fresh", "--workspace", folder / "workspace", "-o", output]
        sweep = lathost("sweep", agent.spec, *options)
    print(sweep.stderr, sweep.stdout, sep="")
    if sweep.returncode == 0:
        print(json.dumps(json.loads(output.read_text())["target"], indent=2))
    return sweep.returncode


if __name__ == "__main__":
    sys.exit(main())
