"""A program that the agent's owner names, such as a vendor's benchmark tool: it takes a model file and prints times."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from device_agent.hardware import end_with_parent
from device_agent.runtimes import Config, Reported
from protocol import RuntimeInfo, RuntimeOptions
from protocol.limits import MAX_RUNS

_NS_PER_UNIT = {"ns": 1.0, "us": 1e3, "ms": 1e6, "s": 1e9}
_NUMBER = r"(?<![\d.,-])(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)(?!\d|[.,]\d)"
_PLACEHOLDER = re.compile(r"\{(ns|us|ms|s)\}")


class _Tool(NamedTuple):
    words: list[str]
    model_format: str
    times: str


def _tool(config: Config) -> _Tool | None:
    if not config.get("command"):
        return None
    words = shlex.split(config["command"][-1], posix=os.name == "posix")
    model_format = (config.get("command-format") or ["tflite"])[-1].lower()
    return _Tool([word.strip('"') for word in words], model_format, (config.get("command-times") or [""])[-1])


def describe(config: Config) -> RuntimeInfo | None:
    """Another command line, or another build of the program, is another version and so another target."""
    tool = _tool(config)
    program = tool and tool.words and shutil.which(tool.words[0])
    if not tool or not program:
        return None
    digest = hashlib.sha256(repr((tool, os.path.getsize(program))).encode()).hexdigest()[:8]
    return RuntimeInfo("command", Path(program).name, digest, tool.model_format)


def probe(config: Config) -> RuntimeInfo:
    tool, info = _tool(config), describe(config)
    if tool is None:
        raise ValueError("the agent was started without --command")
    if info is None:
        raise ValueError(f"--command starts with {' '.join(tool.words[:1])!r}, which is not a program")
    if not any("{model}" in word for word in tool.words[1:]):
        raise ValueError("--command must have {model} where the model file goes")
    if tool.times and len(_PLACEHOLDER.findall(tool.times)) != 1:
        raise ValueError("--command-times must have one of {ns}, {us}, {ms} or {s} where the time stands")
    return info


def install_command() -> str:
    return "python -m device_agent --command 'PROGRAM {model}' --command-times 'took {ms} ms'"


def load(model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> Reported:
    """Nothing of the host's but the model's bytes and a count of threads reaches the program, and no shell runs."""
    tool = _tool(config)
    assert tool is not None
    if options.settings or signature:
        raise ValueError("a command takes no --option or --signature; its owner sets everything in --command")
    if options.threads != 1 and not any("{threads}" in word for word in tool.words):
        raise ValueError("--command has no {threads}, so it cannot be given a number of threads")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{tool.model_format}")
        path.write_bytes(model)
        words = [word.replace("{threads}", str(options.threads)).replace("{model}", str(path)) for word in tool.words]
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=end_with_parent if sys.platform == "linux" else None,
        )
    last_words = done.stdout.strip().rpartition("\n")[2]
    if done.returncode:
        raise RuntimeError(f"{Path(words[0]).name} ended with status {done.returncode}: {last_words}")
    samples_ns = times_ns(done.stdout, tool.times)
    if not samples_ns:
        raise RuntimeError(f"{Path(words[0]).name} printed no time that fits --command-times; it ended: {last_words}")
    return Reported(samples_ns[-MAX_RUNS:])


def times_ns(output: str, template: str) -> tuple[int, ...]:
    """Without a template, each line that holds only a number and a unit is a time."""
    if template:
        before, unit, after = _PLACEHOLDER.split(template.strip())
        before, after = (r"[ \t]*".join(map(re.escape, re.split(" +", text))) for text in (before, after))
        found = [(number, unit) for number in re.findall(before + _NUMBER + after, output)]
    else:
        found = re.findall(rf"(?m)^[ \t]*{_NUMBER}[ \t]*(ns|us|ms|s)[ \t]*$", output)
    return tuple(ns for number, unit in found if (ns := round(float(number) * _NS_PER_UNIT[unit])))
