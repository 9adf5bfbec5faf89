"""lathost, nn-Meter and a FLOPs + bytes line, from the same sweep and on the same real models.

models    the main table, with each model's error before it
nn-meter  nn-Meter, trained on the sweep's samples; it is installed into an environment of its own
time      refits from the samples that the sweep had stored at five times
plot      draws both of those, and needs matplotlib

Without --predictor, it first sweeps this machine. With --keep, a later run repeats no sweep and no measurement.
"""

from __future__ import annotations

import argparse
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import nan

from host.measuring.validation import ValidationRow, summarize
from host.system.errors import UserError
from host.system.terminal import format_duration, format_ms, say
from host.workspace import Series, open_database
from predictor import Predictor
from predictor.lowering import lowering_for
from scripts.benchmarks.common import options
from scripts.benchmarks.common.processes import run_lathost
from scripts.benchmarks.common.scores import COLUMNS, error_cell, figures_of
from scripts.benchmarks.common.tables import PAGE, Table, percent
from scripts.benchmarks.helpers import study
from scripts.benchmarks.helpers.peer import Peer
from scripts.benchmarks.helpers.rivals import fit_line, fit_until
from scripts.benchmarks.helpers.study import EVERYDAY, FRESH, GENERATED, HARD, PUBLISHED, SHAPED, Model, Times, stage

SWEEP_TIMES_S = (15, 30, 60, 120, 300)
# A sweep keeps some of its budget back for the fit, so a time that is a little past its end still stands for it.
PAST_THE_END = 1.2
LATHOST, EXTENDED, PEER, LINE, AGAIN = "lathost", "lathost with `--for`", "nn-Meter", "FLOPs + bytes", "Measuring again"
# Each `sweep --for` starts from the swept predictor, and is given the models of these sets.
EXTENDED_GROUPS = ((FRESH,), (HARD, SHAPED))


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser, required=False)
    options.add_workspace(parser)
    options.add_fresh(parser)
    options.add_keep(parser, "the sweep and the measurements")
    options.add_budget(parser, "the sweep's own")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="of the sweep (default: 1)")
    parser.add_argument("--no-for", action="store_true", help="leave out `sweep --for` and its rows")
    parser.add_argument("--plot", type=options.absolute, metavar="FILE", help="default with --write: docs/accuracy.png")


class Comparison:
    """Each method's predictions, which are made when a part first asks for them."""

    def __init__(self, args: argparse.Namespace, measured: study.Study) -> None:
        self.args, self.study, self.predictor = args, measured, measured.predictor
        groups = (FRESH, EVERYDAY, HARD, PUBLISHED, GENERATED)
        self.sets = {group: members for group in groups if (members := measured.of(group))}
        self.models = measured.of(*groups)

    def table(self, header: Sequence[str], labels: int = 2) -> Table:
        return Table(header, labels, [self.predictor.target])

    @contextmanager
    def samples(self) -> Iterator[tuple[sqlite3.Connection, Series]]:
        if not self.args.workspace:
            raise UserError("this part refits from the sweep's samples", "Give the predictor's --workspace.")
        with open_database(self.args.workspace, create=False) as connection:
            series = Series(connection, self.predictor.target)
            if len(series.history()) != 1:
                raise UserError(f"{self.args.workspace} must hold exactly one sweep of {self.predictor.target}")
            yield connection, series

    @cached_property
    def line(self) -> Times:
        with stage("fitting the line"), self.samples() as (_, series):
            line = fit_line(series)
        lower = lowering_for(self.predictor.target, self.predictor.fusions)  # the line is fitted to kernels
        return {key: line(lower(graph)) for key, graph in self.study.graphs.items()}

    @cached_property
    def peer(self) -> Times:
        """For the models that nn-Meter knows."""
        graphs = {model.key: self.study.graphs[model.key] for model in self.models if model.key in self.study.graphs}
        with stage("nn-Meter"), self.samples() as (_, series):
            peer = Peer(self.args.scratch / "forests")
            say(f"nn-Meter trained on {peer.train(series, self.predictor.evidence['call_ms']):,} samples.")
            run = peer.predict(list(graphs.values()), self.predictor)
        return {key: ms for key, ms, knows in zip(graphs, run.latency_ms, run.knows) if knows}

    @cached_property
    def refits(self) -> dict[int, Predictor]:
        """By the seconds into the sweep."""
        times_s = [seconds for seconds in SWEEP_TIMES_S if seconds < PAST_THE_END * self.predictor.evidence["swept_s"]]
        with stage("refitting"), self.samples() as (connection, series):
            return {seconds: fit_until(connection, series.target, seconds) for seconds in times_s}

    def main_methods(self) -> dict[str, dict[str, ValidationRow]]:
        """Each method's rows by the model's key. A method has none for the models that it was not tried on."""
        every = self.study.models
        methods = {LATHOST: self.study.rows(every), EXTENDED: []}
        for groups in () if self.args.no_for else EXTENDED_GROUPS:
            if members := self.study.of(*groups):
                methods[EXTENDED] += self.study.rows(members, self.study.extended_for(members))
        if self.args.workspace:
            methods[LINE] = self.study.rows_from(every, self.line)
        else:
            say(f"{LINE} is left out, since it is fitted to the samples in the predictor's --workspace.")
        methods[AGAIN] = self.study.rows_from(every, self.study.measured[1])
        return {method: {row.model: row for row in rows} for method, rows in methods.items() if rows}


def set_up(args: argparse.Namespace) -> Comparison:
    if "plot" in args.parts and not (args.plot or args.write):
        raise UserError("the plot needs a place", "Give --plot FILE, or --write for docs/accuracy.png.")
    folder = options.kept_folder(args)
    if not args.predictor:
        args.predictor, args.workspace = folder / "predictor.json", args.workspace or folder / "workspace"
        budget = [f"--budget={args.budget}s"] if args.budget else []
        if not args.predictor.exists():
            with stage("sweep"):
                places = "-o", args.predictor, "--workspace", args.workspace
                run_lathost("sweep", *places, "--threads", args.threads, *budget)
    predictor = Predictor.load(args.predictor)
    say(f"{predictor.target}, swept for {format_duration(predictor.evidence['swept_s'])}")
    fresh = study.fresh_models(args.fresh, predictor) if args.fresh else []
    every = [*fresh, *study.published_models(predictor), *study.generated_models(predictor)]
    return Comparison(args, study.Study(predictor, every, folder, passes=2))


def show_each_model(title: str, members: Sequence[Model], methods: dict[str, dict[str, ValidationRow]]) -> None:
    table = Table(("Set", "Model", "Measured", *methods), labels=2)
    for model in members:
        measured_ms = methods[LATHOST][model.key].measured_ms
        errors = [error_cell(rows[model.key]) if model.key in rows else "" for rows in methods.values()]
        table.add(model.group, model.name, format_ms(measured_ms) if measured_ms else "", *errors)
    table.show(title)


def add_set(table: Table, title: str, members: Sequence[Model], methods: dict[str, dict[str, ValidationRow]]) -> None:
    label = f"{title} ({len(members)})"
    for method, rows in methods.items():
        if all(model.key in rows for model in members):
            table.add(label, method, *figures_of([rows[model.key] for model in members]).cells())
            label = ""


def models(comparison: Comparison) -> Table:
    methods, sets = comparison.main_methods(), dict(comparison.sets)
    show_each_model("Each model's error", comparison.study.models, methods)
    if shaped := {model.name: model for model in comparison.study.of(SHAPED)}:
        sets["Hard, with `--shape`"] = [shaped.get(model.name, model) for model in sets[HARD]]
        sets["Everyday and hard"] = sets[EVERYDAY] + sets[HARD]
    table = comparison.table(("Models", "Method", *COLUMNS))
    for title, members in sets.items():
        add_set(table, title, members, methods)
    return table


def known_to_peer(comparison: Comparison) -> dict[str, dict[str, ValidationRow]]:
    known = [model for model in comparison.models if model.key in comparison.peer]
    methods = {
        LATHOST: comparison.study.rows(known),
        PEER: comparison.study.rows_from(known, comparison.peer),
        LINE: comparison.study.rows_from(known, comparison.line),
    }
    return {method: {row.model: row for row in rows} for method, rows in methods.items()}


def nn_meter(comparison: Comparison) -> Table:
    methods = known_to_peer(comparison)
    known = [model for model in comparison.models if model.key in comparison.peer]
    show_each_model("Each error on the models that nn-Meter knows", known, methods)
    table = comparison.table(("Models that nn-Meter knows", "Method", *COLUMNS))
    for group in (FRESH, EVERYDAY):
        if members := [model for model in known if model.group == group]:
            add_set(table, group, members, methods)
    add_set(table, "All", known, methods)
    return table


def time(comparison: Comparison) -> Table:
    table = comparison.table(("Models", "Figure", *map(format_duration, comparison.refits)))
    for title, members in comparison.sets.items():
        found = [figures_of(comparison.study.rows(members, refit)) for refit in comparison.refits.values()]
        table.add(title, "Hits", *(percent(each.hits) for each in found))
        table.add("", "Within 5%", *(percent(each.within_5) for each in found))
        table.add("", "Mean error", *(percent(each.mean_error, 1) for each in found))
        table.add("", "Refused", *(each.refused for each in found))
    return table


def plot(comparison: Comparison) -> None:
    from scripts.benchmarks.helpers.plot import draw

    rows, rows_from, every = comparison.study.rows, comparison.study.rows_from, comparison.models
    methods = {LATHOST: rows(every), PEER: rows_from(every, comparison.peer), LINE: rows_from(every, comparison.line)}
    pairs = {
        method: [(row.measured_ms, row.predicted_ms) for row in found if row.measured_ms and row.predicted_ms]
        for method, found in methods.items()
    }
    curves = {}
    for title, members in comparison.sets.items():
        errors = [summarize(rows(members, refit)).mean_error or nan for refit in comparison.refits.values()]
        curves[title.lower()] = dict(zip(comparison.refits, errors))
    retest_error = summarize(rows_from(every, comparison.study.measured[1])).mean_error
    path = comparison.args.plot or PAGE.with_name("accuracy.png")
    draw(path, str(comparison.predictor.target), pairs, curves, retest_error)
    say(f"Drew {path}.")


PARTS = {"models": models, "nn-meter": nn_meter, "time": time, "plot": plot}
DEFAULT_PARTS = ("models",)
