"""Which target a device is, and how to reach a predictor's target again."""

from __future__ import annotations

import dataclasses

from host.backends import backend_of
from host.backends.record import Backend
from host.devices import Device
from host.measuring.delegates import require_delegate_at_work
from host.system.errors import UserError
from predictor import Target
from protocol import RuntimeOptions


def target_of(device: Device, options: RuntimeOptions) -> Target:
    info, runtime, options = device.info, device.runtime(options.runtime), device.resolve(options)
    return Target(
        device=device.spec,
        board=info.board,
        cpu=info.cpu,
        arch=info.arch,
        power_mode=info.power_mode,
        max_frequency_khz=info.max_frequency_khz,
        runtime=runtime.name,
        package=runtime.package,
        runtime_version=runtime.version,
        model_format=runtime.format,
        channel_block=runtime.channel_block,
        channels_last=runtime.channels_last,
        threads=options.threads,
        cores=options.cores,
        settings=dict(options.settings),
    )


def backend_on(device: Device, options: RuntimeOptions) -> Backend:
    return backend_of(target_of(device, options))


def options_of(target: Target) -> RuntimeOptions:
    return RuntimeOptions(target.runtime, target.threads, target.cores, dict(target.settings))


def require_target(device: Device, target: Target, predictor_name: str) -> RuntimeOptions:
    """The options that make `device` the predictor's target. A device of another kind is refused."""
    options = options_of(target)
    # The kind of device is checked first, since another kind may well lack the target's cores.
    found = target_of(device, dataclasses.replace(options, threads=1, cores=()))
    for fact in dataclasses.fields(Target):
        expected, actual = getattr(target, fact.name), getattr(found, fact.name)
        if fact.compare and fact.name not in ("threads", "cores") and expected != actual:
            raise UserError(
                f"{predictor_name} describes {target}, but {device.spec} is another target: "
                f"its {fact.name.replace('_', ' ')} is {actual}, not {expected}",
                f"Name a device of the right kind, or sweep this one: lathost sweep {device.spec}",
            )
    require_delegate_at_work(device, options, target)
    return device.resolve(options)
