"""What one predictor describes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, Optional, Tuple

FROM_TABLE = "timed in "  # starts the `board` of a target that is known only from a table of times


@dataclass(frozen=True)
class Target:
    """A kind of device in one configuration. Two targets are equal when their samples may be mixed."""

    device: str = field(default="", compare=False)  # the name by which it was reached
    board: str = ""
    cpu: str = ""
    arch: str = ""
    power_mode: Optional[str] = None
    max_frequency_khz: Optional[int] = None
    runtime: str = "tflite"
    package: str = ""
    runtime_version: str = ""
    model_format: str = "tflite"
    channel_block: int = 0  # how many channels the runtime packs together on the CPU, where it says
    # Whether the runtime says that it moves images into NHWC. It follows from the runtime, so it is not compared.
    channels_last: bool = field(default=False, compare=False)
    threads: int = 1
    cores: Tuple[int, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        parts = [
            self.board or self.cpu,
            self.power_mode,
            f"{self.package or self.runtime} {self.runtime_version}".strip(),
        ]
        parts += [f"{name}={value}" for name, value in self.settings.items()]
        parts.append(f"{self.threads} thread{'s' * (self.threads != 1)}")
        return f"{self.device} ({', '.join(part for part in parts if part)})"


def stored_target(facts: Mapping[str, Any]) -> Target:
    """From a predictor or a workspace. One that does not give `channels_last` was fitted as if it were true."""
    return Target(**{"channels_last": True, **facts, "cores": tuple(facts["cores"])})
