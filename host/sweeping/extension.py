"""`sweep --for`: extends a predictor with the kernels of users' own models, each timed alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from host.backends import backend_of
from host.catalog import subject
from host.fitting.fit import with_cuts
from host.measuring.reference import SLOW_LOAD_S
from host.measuring.repeats import KERNELS, Effort, Repeats
from host.measuring.rounds import Task
from host.sweeping.cut import graphs_of, own_kernels, with_edges, with_neighbours
from host.sweeping.slow_compiler import compiled_job
from host.sweeping.sweep import SweepSetup, check_reference
from host.system.terminal import printable, say
from host.workspace import Sweep
from host.workspace.trials import CUT, Trial
from predictor import Graph, Predictor
from predictor.operators import family, kernel_key
from predictor.predictor import UNTIMEABLE

_BUDGET_S, _MODELS_PER_BUDGET = 120.0, 10  # by default
# Where each round costs a compile, only a disturbed one is taken again.
_ONE_COMPILE = Effort(fewest=1, most=2, shortest_burst_ms=1.0)
_BUSY, _OUT_OF_TIME = "the device was busy or hot", "the budget ran out"


class Extension(NamedTuple):
    predictor: Predictor
    missing: Mapping[str, str]  # by family: why some of the models' own kernels were not timed
    can_resume: bool  # whether the same command would time more of them


def sweep_for(
    setup: SweepSetup, predictor: Predictor, graphs: Sequence[Graph], budget_s: float | None = None
) -> Extension:
    """No model is ever timed whole."""
    reference_ms = predictor.noted_amount("reference_ms")
    job_s = check_reference(setup, (reference_ms or float("inf")) * 1e6)
    own = own_kernels(kernel for graph in graphs for kernel in predictor.predict(graph, partial=True).kernels)
    backend, compiles = backend_of(predictor.target), job_s >= SLOW_LOAD_S
    job_of = partial(compiled_job, backend, job_s) if compiles else backend.job
    trials = [
        Trial(CUT, family(op), graphs_of(op, predictor.target))
        for op in with_edges(with_neighbours(own), predictor.target)
    ]
    tasks = [Task.of(trial, job_of, job_s * len(trial.graphs)) for trial in trials]
    budget_s = budget_s or _BUDGET_S * max(len(graphs) / _MODELS_PER_BUDGET, 1)
    stored = _resumed(setup, tasks) or setup.series.begin(budget_s, setup.devices[0].info, is_cuts=True)
    say(f"Timing {len(tasks)} kernels cut from the model{'s' * (len(graphs) != 1)} on {setup.devices[0].spec}.")

    repeats = Repeats(
        setup.devices[0], setup.options, _ONE_COMPILE if compiles else KERNELS, reference_ms, not compiles
    )
    _time(setup, repeats, tasks, stored, budget_s)
    timed = [replace(task.trial, rounds=rounds) for task in tasks if (rounds := repeats.usable_rounds(task.trial))]
    extended = with_cuts(predictor, timed, repeats.drifted_pace)

    own_tasks = tasks[: len(own)]
    postponed = {
        task.trial.source: _BUSY if task.trial.rounds else _OUT_OF_TIME
        for task in own_tasks
        if not task.error and not repeats.usable_rounds(task.trial)
    }
    if not postponed:
        setup.series.finish(stored)
    refused = _refused(extended, graphs, own_tasks, postponed)
    timed_families = {trial.source for trial in timed}
    earlier = {name: why for name, why in extended.untimeable.items() if name not in timed_families}
    evidence = {**extended.evidence, UNTIMEABLE: {**earlier, **refused}}
    return Extension(replace(extended, evidence=evidence), {**postponed, **refused}, bool(postponed))


def _resumed(setup: SweepSetup, tasks: Sequence[Task]) -> Sweep | None:
    """Gives the tasks the rounds that an unfinished `--for` took of the same kernels."""

    def key(trial: Trial) -> tuple:
        return trial.source, *kernel_key(subject(trial.graphs[0], trial.source))[1:]

    stored = setup.series.interrupted(is_cuts=True)
    if stored is None:
        return None
    ids = setup.series.trial_ids(stored)
    earlier = {key(trial): trial for trial in setup.series.trials(CUT) if trial.id in ids}
    known = [(task.trial, earlier[key(task.trial)]) for task in tasks if key(task.trial) in earlier]
    for trial, found in known:
        trial.id, trial.rounds = found.id, found.rounds
    if known:
        say(f"Resuming: {len(known)} of the {len(tasks)} kernels have been timed before.")
    return stored


def _time(setup: SweepSetup, repeats: Repeats, tasks: Sequence[Task], stored: Sweep, budget_s: float) -> None:
    device, started = setup.devices[0], setup.clock.now() - setup.devices[0].waited_s
    with tqdm(total=len(tasks), unit="kernel", disable=None, leave=False) as bar:
        for outcomes, reference_ns in repeats.run(tasks):
            spent_s = setup.clock.now() - started - device.waited_s
            now = device.last_condition
            setup.series.record(stored, stored.spent_s + spent_s, device.info.id, now, reference_ns, outcomes)
            bar.update(sum(len(task.trial.rounds) > 1 for task in tasks) - bar.n)
            if spent_s > budget_s:
                break


def _refused(
    extended: Predictor, graphs: Sequence[Graph], own: Sequence[Task], postponed: Mapping[str, str]
) -> dict[str, str]:
    """The families that the models still cannot be predicted for, and that more time would not bring."""
    errors = {task.trial.source: task.error for task in own if task.error}
    unmeasured = {name: None for graph in graphs for name in extended.predict(graph, partial=True).unmeasured}
    for name in errors.keys() - unmeasured.keys():
        say(printable(f"{name} keeps the general sweep's figure, since it does not run alone: {errors[name]}"))
    return {
        name: errors.get(name, "it has no time alone, and the general sweep does not have it")
        for name in unmeasured
        if name in errors or name not in postponed
    }
