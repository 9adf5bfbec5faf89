"""Runs a suite: the host's work first, then loading and accuracy on all devices at once, then timing on all at once."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from host.arrays import read_arrays
from host.devices import Device, open_device
from host.errors import UserError
from host.measuring.targets import target_of
from host.suites.compare import compare, require_numbers
from host.suites.outcome import Outcome
from host.suites.performance import predict_cells, time_cells
from host.suites.samples import real_outputs, run_samples
from host.suites.suite import ModelEntry, Suite, TargetEntry
from host.suites.workload import Workload, convert, fit_expected, load_workload, reference_outputs, whole_model
from host.terminal import printable, say
from host.workspace.history import ACCURACY, IDLE, IMPROVED, PASS, PERFORMANCE, PREPARE, CellName, Commit, History
from predictor import LathostError, Predictor, Target

Arrays = dict[str, np.ndarray]
Opener = Callable[[str], AbstractContextManager[Device]]


@dataclass
class Column:
    """One target with its cells."""

    target: TargetEntry
    outcomes: list[Outcome]
    device: Device | None = None
    predictor: Predictor | None = None

    @property
    def live(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.failed]

    @contextmanager
    def guarding(self, stage: str) -> Iterator[None]:
        """A fault of the target itself fails this stage of each cell that has not been through it."""
        try:
            yield
        except (UserError, LathostError) as error:
            for outcome in self.live:
                if outcome.stages[stage] == IDLE:
                    outcome.fail(stage, error)


def run_suite(
    suite: Suite, name: str, history: History, commit: Commit, accept: bool = False, opener: Opener = open_device
) -> list[Outcome]:
    """Stores the results too. With `accept`, they become the baselines."""
    outcomes = [Outcome(cell) for cell in suite.cells]
    names = [CellName(name, cell.model.name, cell.target.name) for cell in suite.cells]
    columns: dict[str, Column] = {}
    for outcome in outcomes:
        columns.setdefault(outcome.cell.target.name, Column(outcome.cell.target, [])).outcomes.append(outcome)
    load_models(outcomes, suite.path.parent)
    expected = _expected_outputs(outcomes, opener)
    # The devices close before the pool waits, so that an interruption ends its threads.
    with ThreadPoolExecutor(len(columns)) as pool, ExitStack() as stack:
        by_spec = _grouped(columns.values(), lambda column: column.target.predictor or column.target.device)
        list(pool.map(lambda group: _prepare(group, expected, lambda spec: stack.enter_context(opener(spec))), by_spec))
        for outcome, cell in zip(outcomes, names):
            outcome.baseline = history.baseline(cell, commit, outcome.record.model_hash, outcome.record.setup_hash)
        list(pool.map(lambda lane: _time(lane, accept), _grouped(columns.values(), _lane)))
    for outcome in outcomes:
        if commit.dirty and outcome.record.verdict == IMPROVED and not accept:
            outcome.update(is_baseline=False)  # an experiment that may never be committed
        if outcome.record.is_baseline:
            history.keep_model(outcome.record.model_hash, whole_model(outcome.loaded.path, outcome.loaded.interface))
    history.record(commit, {cell: outcome.record for cell, outcome in zip(names, outcomes)})
    for outcome, cell in zip(outcomes, names):
        if outcome.failed and (standing := history.standing(cell, commit.committed_s)):
            outcome.first_bad, outcome.last_good = standing.first_bad, standing.last_good
    return outcomes


def load_models(outcomes: Sequence[Outcome], folder: Path) -> None:
    """Each distinct command runs once, and all of them before any model is read."""
    faults: dict[tuple[str, ...], UserError] = {}
    for command in dict.fromkeys(outcome.cell.model.convert for outcome in outcomes if outcome.cell.model.convert):
        say(printable(f"converting: {' '.join(command)}"))
        try:
            convert(command, folder)
        except UserError as error:
            faults[command] = error
    load = cache(load_workload)
    for outcome in outcomes:
        with outcome.guarding(PREPARE):
            if outcome.cell.model.convert in faults:
                raise faults[outcome.cell.model.convert]
            outcome.workload = load(outcome.cell.model)
            outcome.update(model_hash=outcome.workload.model_hash)


def _expected_outputs(outcomes: Sequence[Outcome], opener: Opener) -> dict[ModelEntry, Arrays | Exception]:
    """A fault here belongs to the accuracy stage, so it waits until the cell is prepared."""
    found: dict[ModelEntry, Arrays | Exception] = {}
    wanted = {each.cell.model: each.workload for each in outcomes if each.workload and not each.cell.target.predictor}
    with ExitStack() as stack:
        host = cache(lambda: stack.enter_context(opener("local")))
        for model, workload in wanted.items():
            try:
                if model.reference:
                    found[model] = reference_outputs(host(), model.reference, model, workload)
                elif model.expected and not model.expected.exists():
                    raise UserError(
                        f"there is no {model.expected}", "To write it from this machine's outputs: --record"
                    )
                elif model.expected:
                    found[model] = read_arrays(model.expected)
            except (UserError, LathostError) as error:
                found[model] = error
    return found


def _grouped(columns: Iterable[Column], key: Callable[[Column], object]) -> list[list[Column]]:
    groups: dict[object, list[Column]] = {}
    for column in columns:
        if column.live:
            groups.setdefault(key(column), []).append(column)
    return list(groups.values())


def _lane(column: Column) -> str | None:
    """Columns of one lane take turns. All that runs on the host is one lane, whatever address its agent has.

    No address tells: `adb forward` puts phones on loopback. The exact amount of memory does.
    """
    host_bytes = None
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    device = column.device
    return None if device is None or device.is_local or device.info.memory_bytes == host_bytes else device.info.id


def _prepare(
    group: Sequence[Column], expected: dict[ModelEntry, Arrays | Exception], connect: Callable[[str], Device]
) -> None:
    """The columns share a device or a predictor."""
    target = group[0].target
    with Column(target, [each for column in group for each in column.outcomes]).guarding(PREPARE):
        predictor = Predictor.load(target.predictor) if target.predictor else None
        device = None if predictor else connect(target.device)
        for column in group:
            column.device, column.predictor = device, predictor
            with column.guarding(PREPARE):
                if device:
                    described = target_of(device, column.target.options)
                    for outcome in column.live:
                        outcome.update(setup_hash=_setup_hash(described, outcome.loaded))
                        _run_once(device, outcome, described.model_format, expected.get(outcome.cell.model))
                elif predictor:
                    content = predictor.to_json()
                    for outcome in column.live:
                        outcome.update(setup_hash=_setup_hash(predictor.target, outcome.loaded, content))
                        outcome.stages[PREPARE] = PASS


def _setup_hash(target: Target, workload: Workload, more: str = "") -> str:
    facts = [getattr(target, fact.name) for fact in fields(Target) if fact.compare]
    described = json.dumps([facts, list(workload.shapes.values()), workload.signature, more], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def _run_once(device: Device, outcome: Outcome, model_format: str, expected: Arrays | Exception | None) -> None:
    workload, model = outcome.loaded, outcome.cell.model
    with outcome.guarding(PREPARE):
        samples = workload.samples if isinstance(expected, dict) else workload.samples[:1]
        outputs = run_samples(device, outcome.cell.target.options, workload.job(model_format), samples)
        first = next(outputs)
        outcome.stages[PREPARE] = PASS
    if outcome.failed:
        return
    with outcome.guarding(ACCURACY):
        if isinstance(expected, Exception):
            raise expected
        for name, values in first.items():
            require_numbers(name, values)
        if expected is not None:
            slots = [workload.interface.output(name, values) for name, values in first.items()]
            source = model.reference.model if model.reference else model.expected
            wanted = fit_expected(expected, slots, len(samples), source, from_model=bool(model.reference))
            actual = (real_outputs(workload.interface, each) for each in chain([first], outputs))
            outcome.comparison = compare(actual, wanted)
            if broken := model.limits.broken_by(outcome.comparison):
                raise UserError("; ".join(broken))
            outcome.stages[ACCURACY] = PASS


def _time(lane: Sequence[Column], accept: bool) -> None:
    for column in lane:
        with column.guarding(PERFORMANCE):
            if column.device:
                say(printable(f"{column.target.name}: timing {len(column.live)} model{'s' * (len(column.live) > 1)}"))
                time_cells(column.device, column.target.options, column.live, accept)
            elif column.predictor:
                predict_cells(column.predictor, column.live, accept)
