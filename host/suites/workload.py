"""The host's part of a cell: converting its model, and finding its inputs and the outputs that they should give."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from host.devices import Device
from host.models.arrays import read_arrays
from host.models.files import model_job, usual_runtime
from host.models.inputs import made_up, ready_to_make_up, shapes_of
from host.models.interface import Interface, Slot, ask_interface
from host.models.samples import Sample, by_slot, fit_inputs, real_outputs, run_samples, stacked, with_inputs
from host.suites.suite import ModelEntry, Reference
from host.system.errors import UserError
from host.system.terminal import printable
from predictor import LathostError
from predictor.graph import Shape, format_shape
from predictor.readers import Shapes
from protocol import Job, RuntimeOptions

CONVERT_TIMEOUT_S = 3600
_LOG_TAIL_BYTES = 1000

# Gives the interface of the model at a path, with these shapes and this signature.
Describe = Callable[[Path, Shapes, str | None], Interface]


@dataclass(frozen=True)
class Workload:
    path: Path
    signature: str | None
    interface: Interface
    samples: Sequence[Sample]  # the first is also the one that is timed

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of its numeric inputs."""
        return {name: values.shape for name, values in self.samples[0].items() if values.dtype.kind not in "SU"}

    @property
    def reader_shapes(self) -> dict[str, Shape]:
        return shapes_of(with_inputs(Job(0, ()), self.samples[0]))

    def job(self, device: Device, options: RuntimeOptions) -> Job:
        job = model_job(device, options, self.path, self.signature)
        return with_inputs(job, self.samples[0])


def describe_by_runtime(device: Device, options: RuntimeOptions) -> Describe:
    def describe(path: Path, shapes: Shapes, signature: str | None) -> Interface:
        job = model_job(device, options, path, signature)
        interface = ask_interface(device, options, job)
        if interface is None:
            raise UserError(f"the runtime {options.runtime} chooses its own inputs and returns no outputs")
        return interface.shaped(interface.by_input(path, shapes))

    return describe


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


def load_workload(model: ModelEntry, describe: Describe) -> Workload:
    with _in_a_suites_terms():
        interface = describe(model.path, model.shapes, model.signature)
        if not model.inputs:
            return made_up_workload(model.path, model.signature, interface)
        settings = {slot.name: slot.usual for slot in interface.inputs if slot.usual is not None}
        fed = [slot for slot in interface.inputs if slot.name not in settings]
        arrays = read_arrays(model.inputs)
        slots = fed if not by_slot(arrays, fed)[1] else interface.inputs
        samples = [{**settings, **sample} for sample in fit_inputs(arrays, slots, model.inputs)]
        return Workload(model.path, model.signature, interface, samples)


def made_up_workload(path: Path, signature: str | None, interface: Interface) -> Workload:
    return Workload(path, signature, interface, [made_up(ready_to_make_up(interface.inputs, path, signature))])


@contextmanager
def _in_a_suites_terms() -> Iterator[None]:
    """A next step names the suite's keys in place of a command's options."""

    def as_shapes(options: re.Match[str]) -> str:
        pairs = re.findall(r"--shape '?(.+?)=(\w+)'?(?: |$)", options[0])
        return f"shapes = {{ {', '.join(f'{quoted(name)} = {quoted(shape)}' for name, shape in pairs)} }}"

    try:
        yield
    except (UserError, LathostError) as error:
        message = str(error).replace("--input FILE.npz", 'inputs = "FILE.npz"')
        raise UserError(re.sub(r"--shape .*", as_shapes, message)) from error


def quoted(text: str) -> str:
    """As a string in a suite file."""
    return json.dumps(text, ensure_ascii=False)


def reference_outputs(
    host: Device, reference: Reference, model: ModelEntry, workload: Workload
) -> dict[str, np.ndarray]:
    """What the reference makes of the same real values, with a first axis of samples."""
    options = RuntimeOptions(reference.runtime or usual_runtime(reference.model), settings=dict(reference.settings))
    twin = workload
    try:
        if reference.model != workload.path:
            own = workload.interface.inputs
            shapes = {"": next(iter(model.shapes.values()))} if model.shapes and len(own) == 1 else model.shapes
            interface = describe_by_runtime(host, options)(reference.model, shapes, None)
            real = {
                slot.names[-1]: np.stack([slot.dequantized(each[slot.name]) for each in workload.samples])
                for slot in own
            }
            samples = fit_inputs(_renamed(real, interface.inputs), interface.inputs, "the model's own data")
            twin = Workload(reference.model, None, interface, samples)
        outputs = list(run_samples(host, options, twin.job(host, options), twin.samples))
    except UserError as error:
        raise UserError(f"{reference.model}: {error}") from error
    interface = twin.interface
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
