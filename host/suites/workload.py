"""The host's part of a cell: converting its model, and finding its inputs and the outputs that they should give."""

from __future__ import annotations

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from host.arrays import read_arrays
from host.devices import Device
from host.errors import UserError
from host.measuring.bench import file_job
from host.suites.interface import Interface, Slot, read_interface
from host.suites.samples import Sample, by_slot, fit_inputs, made_up, real_outputs, run_samples, stacked, with_inputs
from host.suites.suite import ModelEntry, Reference
from host.terminal import printable
from host.writers.onnx_inline import self_contained
from predictor import ModelError
from predictor.graph import format_shape
from predictor.readers import model_bytes
from protocol import Job, RuntimeOptions

CONVERT_TIMEOUT_S = 3600
USUAL_RUNTIMES = {"tflite": "tflite", "onnx": "onnxruntime"}
_LOG_TAIL_BYTES = 1000


@dataclass(frozen=True)
class Workload:
    path: Path
    signature: str | None
    interface: Interface
    samples: Sequence[Sample]  # the first is also the one that is timed
    model_hash: str

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: values.shape for name, values in self.samples[0].items()}

    def job(self, runtime_format: str) -> Job:
        return with_inputs(file_job(self.path, runtime_format, self.shapes, self.signature), self.samples[0])


def convert(command: Sequence[str], folder: Path) -> None:
    """Runs the words as they are, with no shell."""
    with tempfile.TemporaryFile() as log:
        try:
            status = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=CONVERT_TIMEOUT_S
            ).returncode
        except OSError as error:
            raise UserError(f"cannot run {command[0]}: {error.strerror}", "Check the model's `convert`.") from error
        except subprocess.TimeoutExpired as error:
            raise UserError(f"{command[0]} did not finish within an hour", "Convert it before the check.") from error
        if status:
            log.seek(max(log.seek(0, 2) - _LOG_TAIL_BYTES, 0))
            last_lines = log.read().decode(errors="replace").strip().splitlines()[-5:]
            raise UserError(f"{command[0]} ended with status {status}", "\n  ".join(map(printable, last_lines)))


def whole_model(path: Path, interface: Interface) -> bytes:
    """With any weights that it keeps in other files."""
    data = model_bytes(path)
    return b"".join(cast(Sequence[bytes], self_contained(data, path))) if interface.format == "onnx" else data


def load_workload(model: ModelEntry) -> Workload:
    arrays = read_arrays(model.inputs) if model.inputs else None
    try:
        interface = read_interface(model.path, model.shapes, model.signature)
    except ModelError as error:
        raise ModelError(re.sub(r"--shape (.*)=(\S+)", r'shapes = { "\1" = "\2" }', str(error))) from error
    samples = fit_inputs(arrays, interface.inputs, model.inputs) if arrays else [made_up(interface.inputs)]
    model_hash = hashlib.sha256(whole_model(model.path, interface)).hexdigest()[:32]
    return Workload(model.path, model.signature, interface, samples, model_hash)


def reference_outputs(
    host: Device, reference: Reference, model: ModelEntry, workload: Workload
) -> dict[str, np.ndarray]:
    """What the reference makes of the same real values, with a first axis of samples."""
    own, same_file = workload.interface.inputs, reference.model == workload.path
    signature, shapes = (workload.signature, workload.shapes) if same_file else (None, None)
    if model.shapes and not same_file:
        shapes = {"": next(iter(model.shapes.values()))} if len(own) == 1 else dict(model.shapes)
    interface = read_interface(reference.model, shapes, signature)
    samples = workload.samples
    if not same_file:
        fed = [slot for slot in own if slot.name in samples[0]]
        real = {slot.names[-1]: np.stack([slot.dequantized(each[slot.name]) for each in samples]) for slot in fed}
        samples = fit_inputs(_renamed(real, interface.inputs), interface.inputs, f"the data for {reference.model}")
    runtime = reference.runtime or USUAL_RUNTIMES.get(interface.format, interface.format)
    options = RuntimeOptions(runtime, settings=dict(reference.settings))
    twin = replace(workload, path=reference.model, signature=signature, interface=interface, samples=samples)
    try:
        outputs = list(run_samples(host, options, twin.job(host.runtime(runtime).format), samples))
    except UserError as error:
        raise UserError(f"{reference.model}: {error}") from error
    rows = [real_outputs(interface, each) for each in outputs]
    if not rows[0]:
        raise UserError(f"{reference.model} gives no numbers to compare")
    if any(row[name].shape != values.shape for row in rows for name, values in rows[0].items()):
        raise UserError(
            f"the outputs of {reference.model} change their shape from sample to sample", "Give one sample."
        )
    return {interface.output(name, rows[0][name]).names[-1]: np.stack([row[name] for row in rows]) for name in rows[0]}


def _renamed(arrays: Mapping[str, np.ndarray], slots: Sequence[Slot]) -> Mapping[str, np.ndarray]:
    """Converters rename tensors. Where two models' names differ, they are paired by shape and then by position."""
    if len(arrays) != len(slots) or not by_slot(arrays, slots)[1]:
        return arrays
    left, paired = list(slots), {}
    for array in arrays.values():
        slot = next((each for each in left if stacked(array, each) is not None), left[0])
        left.remove(slot)
        paired[slot.name] = array
    return paired


def fit_expected(
    arrays: Mapping[str, np.ndarray], slots: Sequence[Slot], count: int, source: object, from_model: bool
) -> list[Sample]:
    """`count` samples of the outputs that the arrays name, dequantised."""
    named, strangers = by_slot(_renamed(arrays, slots) if from_model else arrays, slots)
    if strangers or not named:
        gives = f"The model gives {', '.join(map(str, slots))}."
        raise UserError(f"{source} has {', '.join(strangers)}, and the model has no such output", gives)
    columns = {}
    for slot in (slot for slot in slots if slot.name in named):
        array = named[slot.name]
        stack = stacked(array, slot) if array.dtype.kind in "biufc" else None
        if stack is None or len(stack) != count:
            raise UserError(
                f"the output {slot.names[-1]} is {format_shape(slot.shape)} for each of {count} input(s), "
                f"and {source} has {format_shape(array.shape)} {array.dtype}"
            )
        columns[slot.name] = slot.dequantized(stack)
    return [dict(zip(columns, row)) for row in zip(*columns.values())]
