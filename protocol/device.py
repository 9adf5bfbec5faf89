"""What a device says about itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple


@dataclass(frozen=True)
class RuntimeInfo:
    name: str
    package: str
    version: str
    format: str  # of the models that it loads
    accelerators: Tuple[str, ...] = ()  # providers or devices that really start; known only once it is probed
    channel_block: int = 0  # how many channels its CPU kernels pack together, if it says so when it is probed
    channels_last: bool = False  # whether it moves an ONNX model's images into NHWC


@dataclass(frozen=True)
class DeviceInfo:
    """The facts that stay the same while a host uses the device. None means that it cannot be read there."""

    id: str
    name: str
    board: str
    cpu: str
    arch: str
    cores: Tuple[int, ...]  # those that the agent may use
    big_cores: Tuple[int, ...]  # without the little ones, fastest last
    memory_bytes: int
    max_frequency_khz: Optional[int] = None
    power_mode: Optional[str] = None
    governor: Optional[str] = None
    runtimes: Tuple[RuntimeInfo, ...] = ()


@dataclass(frozen=True)
class Condition:
    """The facts that change by the second. None means that it cannot be read there."""

    temperature_c: Optional[float] = None
    throttled: Optional[bool] = None
    frequency_khz: Optional[int] = None
    load: Optional[float] = None
    available_memory_bytes: Optional[int] = None
    under_voltage: Optional[bool] = None
