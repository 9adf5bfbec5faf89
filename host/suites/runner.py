"""Runs a suite: the host's work first, then loading and accuracy on all devices at once, then timing on all at once."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from host.devices import Device, open_device
from host.measuring.targets import target_of
from host.models.arrays import read_arrays
from host.models.files import self_contained_bytes
from host.models.samples import real_outputs, run_samples
from host.scoring.outputs import compare, require_numbers
from host.suites.cell_result import CellResult
from host.suites.declared import declared_interface
from host.suites.performance import predict_cells, time_cells
from host.suites.suite import Cell, ModelEntry, Suite, TargetEntry
from host.suites.workload import (
    Describe,
    Workload,
    convert,
    describe_by_runtime,
    fit_expected,
    load_workload,
    reference_outputs,
)
from host.system.errors import UserError
from host.system.terminal import printable, say
from host.workspace.history import (
    ACCURACY,
    IDLE,
    IMPROVED,
    PASS,
    PERFORMANCE,
    PREPARE,
    CellName,
    Commit,
    History,
    hash_of,
)
from predictor import LathostError, Predictor, Target
from predictor.readers import models_at

Arrays = dict[str, np.ndarray]
Opener = Callable[[str], AbstractContextManager[Device]]


@dataclass
class Column:
    """One target with its cells."""

    target: TargetEntry
    outcomes: list[CellResult]
    device: Device | None = None
    predictor: Predictor | None = None

    @property
    def live(self) -> list[CellResult]:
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
) -> list[CellResult]:
    """Stores the results too. With `accept`, they become the baselines."""
    outcomes = load_models(suite.cells, suite.path.parent)
    names = [CellName(name, outcome.cell.model.name, outcome.cell.target.name) for outcome in outcomes]
    columns: dict[str, Column] = {}
    for outcome in outcomes:
        columns.setdefault(outcome.cell.target.name, Column(outcome.cell.target, [])).outcomes.append(outcome)
    # The devices close before the pool waits, so that an interruption ends its threads.
    with ThreadPoolExecutor(len(columns)) as pool, ExitStack() as stack:
        by_spec = _grouped(columns.values(), lambda column: column.target.predictor or column.target.device)
        list(pool.map(lambda group: _prepare(group, lambda spec: stack.enter_context(opener(spec))), by_spec))
        expected = _expected_outputs([outcome for column in columns.values() for outcome in column.live], opener)
        list(pool.map(lambda group: _run_all_once(group, expected), by_spec))
        for outcome, cell in zip(outcomes, names):
            outcome.baseline = history.baseline(cell, outcome.record.model_hash, outcome.record.setup_hash)
        list(pool.map(lambda lane: _time(lane, accept), _grouped(columns.values(), _lane)))
    for outcome in outcomes:
        if commit.dirty and outcome.record.verdict == IMPROVED and not accept:
            outcome.update(is_baseline=False)  # an experiment that may never be committed
        baseline = outcome.baseline
        was_lost = baseline and not baseline.model_path and baseline.model_hash == outcome.record.model_hash
        if outcome.record.is_baseline or was_lost:
            history.keep_model(outcome.record.model_hash, self_contained_bytes(outcome.cell.model.path))
    # A result never stands before the baseline that it was judged by. A shallow clone's date may say otherwise.
    places_s = [outcome.baseline.place_s for outcome in outcomes if outcome.baseline]
    commit = commit._replace(committed_s=max([commit.committed_s, *places_s]))
    history.record(commit, {cell: outcome.record for cell, outcome in zip(names, outcomes)})
    for outcome, cell in zip(outcomes, names):
        if outcome.failed and (standing := history.standing(cell, commit.committed_s)):
            outcome.first_bad, outcome.last_good = standing.first_bad, standing.last_good
    return outcomes


def load_models(cells: Sequence[Cell], folder: Path) -> list[CellResult]:
    """One outcome for each cell, or for each model in its bundle. Each distinct command runs once, and first."""
    faults: dict[tuple[str, ...], UserError] = {}
    for command in dict.fromkeys(cell.model.convert for cell in cells if cell.model.convert):
        say(printable(f"converting: {' '.join(command)}"))
        try:
            convert(command, folder)
        except UserError as error:
            faults[command] = error
    outcomes = [CellResult(each) for cell in cells for each in _unbundled(cell)]
    model_hash = cache(lambda path: hash_of(self_contained_bytes(path)))
    for outcome in outcomes:
        with outcome.guarding(PREPARE):
            if outcome.cell.model.convert in faults:
                raise faults[outcome.cell.model.convert]
            outcome.update(model_hash=model_hash(outcome.cell.model.path))
    return outcomes


def _unbundled(cell: Cell) -> list[Cell]:
    """Inputs and right outputs belong to one model, so a cell that has them has to name one of several."""
    model, paths = cell.model, list(map(Path, models_at(cell.model.path)))
    if len(paths) == 1:
        return [replace(cell, model=replace(model, path=paths[0]))]
    if model.inputs or model.expected or model.reference:
        return [cell]
    names = (f"{model.name}/{path.relative_to(model.path).as_posix()}" for path in paths)
    return [replace(cell, model=replace(model, name=name, path=path)) for name, path in zip(names, paths)]


def _expected_outputs(outcomes: Sequence[CellResult], opener: Opener) -> dict[ModelEntry, Arrays | Exception]:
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


def _prepare(group: Sequence[Column], connect: Callable[[str], Device]) -> None:
    """Gives each cell its workload. The columns share a device or a predictor."""
    target = group[0].target
    with Column(target, [each for column in group for each in column.outcomes]).guarding(PREPARE):
        predictor = Predictor.load(target.predictor) if target.predictor else None
        device = None if predictor else connect(target.device)
        for column in group:
            column.device, column.predictor = device, predictor
            with column.guarding(PREPARE):
                if device:
                    options = column.target.options
                    _load(column, target_of(device, options), describe_by_runtime(device, options))
                elif predictor:
                    _load(column, predictor.target, declared_interface, predictor.to_json())


def _load(column: Column, target: Target, describe: Describe, more_setup: str = "") -> None:
    for outcome in column.live:
        outcome.runtime = target.runtime
        with outcome.guarding(PREPARE):
            outcome.workload = load_workload(outcome.cell.model, describe)
            outcome.update(setup_hash=_setup_hash(target, outcome.workload, more_setup))


def _run_all_once(group: Sequence[Column], expected: dict[ModelEntry, Arrays | Exception]) -> None:
    for column in group:
        for outcome in column.live:
            if column.device:
                _run_once(column.device, outcome, expected.get(outcome.cell.model))
            else:
                outcome.stages[PREPARE] = PASS


def _setup_hash(target: Target, workload: Workload, more: str) -> str:
    facts = [getattr(target, fact.name) for fact in fields(Target) if fact.compare]
    described = json.dumps([facts, list(workload.shapes.values()), workload.signature, more], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def _run_once(device: Device, outcome: CellResult, expected: Arrays | Exception | None) -> None:
    workload, model, options = outcome.loaded, outcome.cell.model, outcome.cell.target.options
    with outcome.guarding(PREPARE):
        samples = workload.samples if isinstance(expected, dict) else workload.samples[:1]
        outputs = run_samples(device, options, workload.job(device, options), samples)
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
