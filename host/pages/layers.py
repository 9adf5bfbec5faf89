"""Kernels, memory and fusion rules in words, for tables in the terminal and on pages alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from host.system.terminal import format_bytes, format_ms, print_table, printable
from predictor import Kernel, Memory, Prediction, Predictor
from predictor.fusion import FusionRule
from predictor.graph import format_shape
from predictor.operators import operator_in, precision_in

_LONGEST_NAME = 44
_FORMS = {"shared": " (with a second reader)", "option": " (as its own option)", "gated": " (by its own input)"}
KERNEL_HEADER = ("#", "name", "operators", "precision", "output")


def counted(families: Mapping[str, int]) -> str:
    return ", ".join(f"{name} (x{count})" if count > 1 else name for name, count in families.items())


def chain_text(rule: FusionRule, arrow: str) -> str:
    return arrow.join(map(operator_in, rule.pattern)) + _FORMS.get(rule.form, "")


def saving_text(rule: FusionRule) -> str:
    return "{1:.0%} ({0:.0%} to {2:.0%})".format(*rule.saving) if rule.saving else ""


def interval_text(low_ms: float, high_ms: float) -> str:
    return f"{format_ms(low_ms).removesuffix(' ms')} to {format_ms(high_ms)}"


def short_name(name: str) -> str:
    """A converter joins the names of all that it merged with semicolons, and the end of a name tells most."""
    first = name.split(";")[0]
    return first if len(first) <= _LONGEST_NAME else f"...{first[3 - _LONGEST_NAME :]}"


def kernel_cells(index: int, kernel: Kernel) -> list[object]:
    precision = precision_in(kernel.family)
    return [index, short_name(kernel.name), "+".join(kernel.operators), precision, format_shape(kernel.shape)]


def kernel_json(kernel: Kernel) -> dict[str, Any]:
    return {name: getattr(kernel, name) for name in ("name", "family", "operators", "shape", "latency_ms")}


def memory_json(memory: Memory, on_chip_bytes: int | None) -> dict[str, Any]:
    described = memory._asdict()
    activations = [each._asdict() for each in described.pop("activations")]
    return described if on_chip_bytes is None else {**described, "activations": activations}


def spills(memory: Memory) -> str:
    spilled = [each for each in memory.activations if not each.on_chip]
    moved = format_bytes(sum(each.bytes * each.transfers for each in spilled))
    stay = f"{len(memory.activations) - len(spilled)} of {len(memory.activations)} activations stay on chip"
    return f"{stay}; the others move {moved} through main memory" if spilled else stay


def print_layers(predictor: Predictor, prediction: Prediction, on_chip_bytes: int | None) -> None:
    kernels, memory = prediction.kernels, prediction.memory(on_chip_bytes)
    rows = [
        [*kernel_cells(index, kernel), *time_cells(kernel, prediction), format_bytes(live)]
        for index, (kernel, live) in enumerate(zip(kernels, memory.live_bytes))
    ]
    total = "at least" if prediction.unmeasured else "total"
    rows.append(["", total, "", "", "", format_ms(prediction.latency_ms), "100.0%", ""])
    print_table((*KERNEL_HEADER, "time", "share", "live memory"), rows, right=(0, 5, 6, 7))
    print(f"\nWeights: {format_bytes(memory.weight_bytes)}")
    if memory.peak_kernel is not None:
        peak = kernels[memory.peak_kernel]
        where = f"kernel {memory.peak_kernel} ({short_name(peak.name) or peak.node.op.type})"
        print(printable(f"Peak activations: {format_bytes(memory.peak_bytes)}, at {where}"))
    for hint in predictor.hints(prediction):
        print(f"Hint: {hint} (the output of kernels {', '.join(map(str, hint.kernels))})")
    if on_chip_bytes is not None:
        print(f"\nWith {format_bytes(on_chip_bytes)} of fast memory, {spills(memory)}:")
        placed = (
            (short_name(name), format_shape(shape), format_bytes(size), f"{a} to {b}", "on chip" if fits else "spills")
            for name, shape, size, a, b, _, fits in memory.activations
        )
        print_table(("tensor", "shape", "size", "kernels", "place"), placed, right=(2, 3))


def time_cells(kernel: Kernel, prediction: Prediction) -> tuple[str, str]:
    ms = kernel.latency_ms
    return ("unmeasured", "") if ms is None else (format_ms(ms), f"{ms / prediction.latency_ms:.1%}")
