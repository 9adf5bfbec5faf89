"""Sorts devices into groups that may share one sweep."""

from __future__ import annotations

from collections.abc import Sequence

from host.devices import Device
from host.measuring.reference import time_reference
from host.measuring.targets import target_of
from host.system.errors import UserError
from host.workspace.trials import burst_latency
from predictor import Target
from protocol import RuntimeOptions

_AGREEMENT = 0.05
_TRIES = 8


def group_devices(devices: Sequence[Device], options: RuntimeOptions) -> list[tuple[Target, list[Device]]]:
    """Devices of one target share a sweep, once the reference kernel has shown that they really are alike."""
    groups: dict[Target, list[Device]] = {}
    for device in devices:
        groups.setdefault(target_of(device, options), []).append(device)
    for alike in groups.values():
        if len(alike) > 1:
            _require_agreement(alike, options)
    return list(groups.items())


def _require_agreement(devices: Sequence[Device], options: RuntimeOptions) -> None:
    best = dict.fromkeys(devices, float("inf"))
    for _ in range(_TRIES):
        for device in devices:
            best[device] = min(best[device], burst_latency(time_reference(device, options, 100).samples_ns))
        slowest, fastest = max(best, key=best.__getitem__), min(best, key=best.__getitem__)
        if best[slowest] <= best[fastest] * (1 + _AGREEMENT):
            return
    raise UserError(
        f"{slowest.spec} and {fastest.spec} are the same kind of board, "
        f"but {slowest.spec} is {best[slowest] / best[fastest] - 1:.0%} slower on the reference kernel",
        f"Check its cooling, power sampler and load, or sweep it apart: lathost sweep {slowest.spec} --workspace DIR",
    )
