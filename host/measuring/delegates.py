"""Makes sure that a sweep with a TFLite delegate really measures the delegate."""

from __future__ import annotations

import shlex

from host.backends import backend_of
from host.devices import Device
from host.networks.fixed import reference_graph
from host.system.errors import UserError
from host.system.terminal import printable
from predictor import Target
from predictor.precision import convert
from protocol import RuntimeOptions


def require_delegate_at_work(device: Device, options: RuntimeOptions, target: Target) -> None:
    """A delegate may leave many operators to the CPU, but one that takes no convolution has found no hardware."""
    if "delegate" not in options.settings:
        return
    errors = []
    for precision in ("int8", "float32", "uint8"):
        (result,) = device.run(options, [backend_of(target).job(convert(reference_graph(), precision))])
        if not result.error and not result.fallback_ops:
            return
        errors.append(result.error)
    if all(errors):
        if device.is_local and "owner has not allowed" in str(errors[0]):
            typed = [word for pair in options.settings.items() for word in _argument(*pair)]
            raise UserError(
                printable(f"a file asks for the delegate {options.settings['delegate']}, and only you can allow that"),
                printable(f"If you trust that library, add: {shlex.join(typed)}"),
            )
        raise UserError(printable(f"{device.spec} cannot use {options.settings['delegate']}: {errors[0]}"))
    raise UserError(
        f"{options.settings['delegate']} leaves a plain convolution to the CPU on {device.spec}, in every precision",
        "Check its options and its driver. A delegate for precompiled models, such as Coral's, cannot be swept.",
    )


def _argument(key: str, value: str) -> tuple[str, str]:
    return ("--delegate", value) if key == "delegate" else ("--option", f"{key}={value}")
