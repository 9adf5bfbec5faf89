"""Tunes one model: checks what it is given, searches on the host, and verifies the finalists on the device."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from host.devices import Device
from host.measuring.bench import Measurement, measure
from host.measuring.comparing import compare_in_turns
from host.measuring.repeats import DeviceBusy
from host.measuring.targets import require_target
from host.models.files import FILE_FORMATS, model_job, open_model
from host.models.interface import ask_interface
from host.models.samples import Sample, with_inputs
from host.system.errors import UserError
from host.system.terminal import say
from host.tuning.judge import Judge, Split, load_data
from host.tuning.search import Budget, Search, TriedMix
from host.tuning.space import LATENCY, PRECISIONS, SIZE, is_conversion, precision_of
from predictor import Predictor
from predictor.readers import Shapes
from protocol import Job, RuntimeOptions

# A gain below this share is within what a measurement repeats, and no reason to prefer one file to another.
_TIE = 0.02
# The search holds arrays of layers by layers, and quantises the model up to three times for each.
MAX_LAYERS = 2000


class LayerPrecision(NamedTuple):
    name: str
    operator: str
    precision: str


@dataclass(frozen=True)
class Variant:
    model: bytes
    layers: tuple[LayerPrecision, ...]  # read back from the file
    predicted_ms: float
    error: float  # on the held-out samples, on the device
    measured_ms: float = 0.0

    def cost(self, goal: str) -> float:
        return self.measured_ms if goal == LATENCY else len(self.model)


@dataclass(frozen=True)
class Tuned:
    original: Variant
    variants: tuple[Variant, ...]  # the Pareto set, best first
    budget: Budget
    samples: tuple[int, ...]  # for calibration, for the search, held out
    accuracy: float | None  # the original's top-1 on the held-out samples, if there are labels
    tried: tuple[TriedMix, ...]
    obstacles: Counter[str]  # why mixes were left out

    @property
    def best(self) -> Variant | None:
        """None if nothing beats the original at the goal, unless the original is too large to be an answer."""
        best, goal = next(iter(self.variants), None), self.budget.goal
        too_large = len(self.original.model) > self.budget.max_bytes
        return best if best and (too_large or best.cost(goal) < (1 - _TIE) * self.original.cost(goal)) else None


def read_split(path: Path, data: Path, predictor: Predictor, host: Device) -> Split:
    """Everything that can be found wrong without the device that is tuned for."""
    found, target = open_model(path)[0], predictor.target
    subjects = {
        f"{path} is in the {found} format": found,
        f"{predictor.source} is for {target.runtime}": target.model_format,
    }
    for cause, name in subjects.items():
        if name not in FILE_FORMATS or not FILE_FORMATS[name].is_tunable:
            raise UserError(
                f"{cause}, and only .tflite models can be tuned", "Give a float .tflite and a TFLite predictor."
            )
    interface = ask_interface(host, RuntimeOptions(), model_job(host, RuntimeOptions(), path, None))
    assert interface is not None
    split = load_data(data, interface.inputs)
    graph = predictor.predict(path, shapes=_shapes(split)).graph
    if any(tensor and tensor.quantization and "int" in tensor.dtype for n in graph.nodes for tensor in n.op.inputs):
        raise UserError(f"{path} is quantised already", "Give the float model that it was made from.")
    if (count := len({node.name for node in graph.nodes})) > MAX_LAYERS:
        raise UserError(f"{path} has {count:,} layers, over the limit of {MAX_LAYERS:,} for tuning")
    if importlib.util.find_spec("ai_edge_quantizer") is None:
        raise UserError(
            "tuning needs ai-edge-quantizer",
            'pip install "ai-edge-quantizer==0.10.*" (its own ai-edge-litert makes `local` another target)',
        )
    return split


def _shapes(split: Split) -> Shapes:
    return {name: values.shape for name, values in split.search.samples[0].items()}


def target_options(device: Device, predictor: Predictor) -> RuntimeOptions:
    target, found = predictor.target, device.runtime(predictor.target.runtime)
    if (
        device.is_local
        and target.device == "local"
        and (found.package, found.version) != (target.package, target.runtime_version)
    ):
        raise UserError(
            f"{predictor.source} describes {target.package} {target.runtime_version}, and `local` has "
            f"{found.package} {found.version} here: ai-edge-quantizer pins its own version, which is another target",
            "Sweep it in this environment (lathost sweep -o FILE), or start `python -m device_agent` in the "
            "environment that has the other version and name it with --device.",
        )
    return require_target(device, target, predictor.source)


def start_search(original: bytes, split: Split, predictor: Predictor, host: Device) -> Search:
    from host.tuning.quantizer import Quantizer

    judge = Judge(host, RuntimeOptions(), original, split.search)  # first, so that a model that crashes does it there
    quantizer = Quantizer(original)
    quantizer.calibrate(split.calibration.samples)
    search = Search(quantizer, predictor, judge, _shapes(split))
    with tqdm(total=1.001, bar_format="measuring layers {percentage:.0f}%|{bar}|", disable=None, leave=False) as bar:
        search.measure_layers(bar.update)
    return search


def tune(original: bytes, split: Split, predictor: Predictor, budget: Budget, host: Device, device: Device) -> Tuned:
    options, shapes = target_options(device, predictor), _shapes(split)
    judge = Judge(device, options, original, split.held_out)
    search = start_search(original, split, predictor, host)
    with tqdm(desc="searching", unit=" mixes", disable=None, leave=False) as bar:
        search.run(budget, bar.update)

    def described(model: bytes, error: float) -> Variant:
        prediction = predictor.predict(model, shapes=shapes)
        nodes = (
            node for node in prediction.graph.nodes if not is_conversion(node) and precision_of(node) in PRECISIONS
        )
        layers = tuple(LayerPrecision(node.name, node.op.type, precision_of(node)) for node in nodes)
        return Variant(model, layers, prediction.latency_ms, error)

    say(f"verifying on {device.spec}")
    variants = [described(original, 0.0)]
    for candidates in _finalists(search.within(budget), budget.goal):
        for trial in candidates:
            model = search.quantizer.restored(search.model(trial.mix))
            if any(model == each.model for each in variants):
                break
            try:
                error = judge.error(model)
            except UserError as refusal:
                search.obstacles[str(refusal)] += 1
                continue
            if error.bound <= budget.max_error and len(model) <= budget.max_bytes:
                variants.append(described(model, error.value))
                break
    timed = _timed(device, options, variants, split.held_out.samples[0])
    kept = _pareto(timed[1:], timed[0], budget)
    tried = tuple(trial for trial in search.trials.values() if trial)
    counts = tuple(len(part.samples) for part in (split.calibration, search.judge.data, judge.data))
    return Tuned(timed[0], kept, budget, counts, judge.accuracy, tried, search.obstacles)


def _timed(device: Device, options: RuntimeOptions, variants: Sequence[Variant], sample: Sample) -> list[Variant]:
    """Each takes turns with the original, which comes first, so that a step of the clock is not taken for a gain."""
    original, *others = (with_inputs(Job(0, (each.model,), min_runs=3, warmup_runs=1), sample) for each in variants)
    (found,) = measure(device, options, [original])
    if not isinstance(found, Measurement):
        raise UserError(f"the original model: {found}")
    timed = [replace(variants[0], measured_ms=found.latency_ms)]
    for variant, job in zip(variants[1:], others):
        try:
            change = compare_in_turns(device, options, original, job)
        except DeviceBusy:
            raise
        except UserError:  # it stopped running, so it is no answer
            continue
        timed.append(replace(variant, measured_ms=found.latency_ms * (1 + change.share)))
    return timed


def _finalists(trials: Sequence[TriedMix], goal: str) -> list[list[TriedMix]]:
    """Queues, from each of which the first mix that keeps the budget on the held-out samples is taken.

    One is for each cost, and the others are for the goal with ever less error.
    """

    def queue(cost: str, most_error: float) -> list[TriedMix]:
        found: list[TriedMix] = []
        for trial in sorted(trials, key=lambda each: (each.cost(cost), each.size_bytes, each.error.output)):
            # After a mix that fails, only one with clearly less error is worth the device's time.
            if any(trial.mix) and trial.error.output <= (0.97 * found[-1].error.output if found else most_error):
                found.append(trial)
        return found[:5]

    top = trials[0].error.output if trials else 0.0
    lesser = (queue(goal, top * share) for share in (0.8, 0.55, 0.3, 0.1))
    return [queue(goal, float("inf")), queue(SIZE if goal == LATENCY else LATENCY, float("inf")), *lesser]


def _pareto(variants: Sequence[Variant], original: Variant, budget: Budget) -> tuple[Variant, ...]:
    """Without those that the original, or another of them, all but equals in latency and size with no more error."""

    def covers(one: Variant, other: Variant) -> bool:
        return one.error <= other.error and all(one.cost(c) * (1 - _TIE) <= other.cost(c) for c in (LATENCY, SIZE))

    rivals = [replace(original, error=-1.0)] if len(original.model) <= budget.max_bytes else []
    kept: list[Variant] = []
    for variant in sorted(variants, key=lambda each: (each.error, each.cost(budget.goal))):
        if not any(covers(rival, variant) for rival in (*rivals, *kept)):
            kept.append(variant)
    return tuple(sorted(kept, key=lambda each: each.cost(budget.goal)))
