"""lathost, nn-Meter and a FLOPs + memory-traffic line, on the same samples and the same real models.

    LATHOST_CORPUS=FOLDER python scripts/accuracy.py OUT [--threads 2] [--predictor FILE --workspace DIR]

All measuring comes first, and is kept in the folder OUT. Whatever is already there is not measured again, so the
device is free once it says so, and the rest can be repeated anywhere.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from accuracy_rivals import fit_line, fit_until
from environments import ROOT
from peer import Peer

from host import cli
from host.devices import open_device
from host.measuring.validation import validate, well_known
from host.scoring.latency import is_hit, score
from host.system.terminal import format_duration, print_table, say
from host.workspace import Series, open_database
from predictor import Graph, LathostError, Prediction, Predictor, read_model

# Files that leave a dimension open. Each is scored as it stands, which is a refusal, and also with this shape.
SHAPES = {"dilated_conv_dynamic_shape.tflite": {"": (1, 224, 224, 3)}}
SWEEP_TIMES_S = (15, 30, 60, 120, 300)
LATHOST, EXTENDED, PEER, LINE = "lathost", "lathost --for", "nn-Meter", "FLOPs + bytes"

Figures = Mapping[str, float]  # milliseconds by model; one that is missing was refused


class Model(NamedTuple):
    name: str
    group: str
    source: Path | Graph
    shapes: Mapping[str, Sequence[int]] | None = None


@contextmanager
def stage(name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    say(f"[{name}: {format_duration(time.monotonic() - started)}]")


def lathost(*arguments: object) -> None:
    with redirect_stdout(sys.stderr):
        if cli.run([str(each) for each in arguments]):
            sys.exit(1)


def list_models(corpus: Path, predictor: Predictor) -> list[Model]:
    files = [path for group in ("everyday", "hard") for path in sorted((corpus / "models" / group).glob("*.tflite"))]
    return [
        *(Model(path.stem, path.parent.name, path) for path in files),
        *(Model(f"{path.stem} --shape", "shaped", path, SHAPES[path.name]) for path in files if path.name in SHAPES),
        *(Model(name, "generated", graph) for name, graph in well_known(predictor).items()),
    ]


def read_graphs(models: Sequence[Model]) -> dict[str, Graph]:
    graphs = {}
    for name, _, source, shapes in models:
        try:
            graphs[name] = source if isinstance(source, Graph) else read_model(source, shapes)
        except LathostError as error:
            print(f"Refused: {str(error).splitlines()[0]}")
    return graphs


def measure_twice(predictor: Predictor, models: Sequence[Model]) -> list[Figures]:
    """The first pass is what predictions are scored against, and the second shows how well it repeats."""
    groups = [[each for each in models if not each.shapes], *([each] for each in models if each.shapes)]
    with open_device(predictor.target.device) as device:
        return [
            {
                row.model: row.measured_ms
                for group in groups
                for row in validate(predictor, device, [(each.name, each.source) for each in group], group[0].shapes)
                if row.measured_ms
            }
            for _ in range(2)
        ]


def extend_for(original: Path, output: Path, models: Sequence[Model]) -> None:
    """On a copy and with a workspace of its own, so that nothing else that is scored sees these models."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copy(original, Path(scratch) / "predictor.json")
        command = "sweep", "-o", copy, "--workspace", scratch, "--for"
        lathost(*command, *(each.source for each in models if not each.shapes))
        for _, _, source, shapes in models:
            for name, shape in (shapes or {}).items():
                lathost(*command, source, "--shape", f"{name}={'x'.join(map(str, shape))}")
        shutil.copy(copy, output)


def predictions(predictor: Predictor, graphs: Mapping[str, Graph]) -> dict[str, Prediction]:
    found = zip(graphs, predictor.predict_many(graphs.values(), partial=True))
    return {name: each for name, each in found if not each.unmeasured}


def latencies(found: Mapping[str, Prediction]) -> Figures:
    return {name: each.latency_ms for name, each in found.items()}


def scores(names: Sequence[str], measured: Figures, predicted: Figures) -> list[object]:
    found = score((measured.get(name), predicted.get(name)) for name in names)
    error = "-" if found.mean_error is None else f"{found.mean_error:.1%}"
    return [
        found.count,
        sum(name not in predicted for name in names),
        f"{found.hits:.0%}",
        f"{found.within_5:.0%}",
        error,
    ]


def intervals(names: Sequence[str], measured: Figures, found: Mapping[str, Prediction]) -> list[str]:
    known = [(measured[name], found[name]) for name in names if name in found and name in measured]
    if not known:
        return ["", ""]
    holds = mean(each.low_ms <= ms <= each.high_ms for ms, each in known)
    return [f"{holds:.0%}", f"{median((each.high_ms - each.low_ms) / 2 / each.latency_ms for _, each in known):.1%}"]


def print_models(models: Sequence[Model], measured: Figures, methods: Mapping[str, Figures]) -> None:
    def error(name: str, predicted: Figures) -> str:
        if name not in measured or name not in predicted:
            return "-  "
        return f"{predicted[name] / measured[name] - 1:+.1%}" + (
            "  " if is_hit(measured[name], predicted[name]) else " *"
        )

    rows = [
        [
            group,
            name,
            f"{measured[name]:.4g}" if name in measured else "-",
            *(error(name, each) for each in methods.values()),
        ]
        for name, group, _, _ in models
    ]
    print("\nEach model's error. * is a miss, and - a refusal or a model that nn-Meter does not know.")
    print_table(("set", "model", "ms", *methods), rows, right=range(2, 9))


def model_sets(models: Sequence[Model], known_to_peer: Figures) -> dict[str, list[str]]:
    sets = {group: [each.name for each in models if each.group == group] for group in ("everyday", "hard", "generated")}
    shaped = {each.source: each.name for each in models if each.shapes}
    sets["hard, with --shape"] = [shaped.get(each.source, each.name) for each in models if each.group == "hard"]
    sets["everyday and hard"] = sets["everyday"] + sets["hard"]
    if known_to_peer:
        sets["everyday, known to nn-Meter"] = [name for name in sets["everyday"] if name in known_to_peer]
        sets["all known to nn-Meter"] = list(known_to_peer)
    return sets


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--predictor", type=Path, help="score this one and do not sweep")
    parser.add_argument("--workspace", type=Path, help="the one that holds the predictor's single sweep")
    parser.add_argument("--threads", type=int, default=1, help="for the sweep")
    parser.add_argument("--budget", help="for the sweep; default: its own")
    parser.add_argument("--measure-only", action="store_true", help="stop once the device is free")
    parser.add_argument("--skip", nargs="+", default=[], choices=("for", "peer", "line", "curve", "plot"))
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "accuracy.png")
    args = parser.parse_args()
    if "LATHOST_CORPUS" not in os.environ:
        parser.error("set LATHOST_CORPUS to the folder that holds models/")
    if args.predictor and not args.workspace and not {"peer", "line", "curve"} <= set(args.skip):
        parser.error("--predictor needs its --workspace, or else --skip peer line curve")
    return args


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    path, workspace = args.predictor or args.out / "predictor.json", args.workspace or args.out / "workspace"
    stored, extended = args.out / "measured.json", args.out / "extended.json"
    if not args.predictor and not path.exists():
        with stage("sweep"):
            budget = ["--budget", args.budget] if args.budget else []
            lathost("sweep", "-o", path, "--workspace", workspace, "--threads", args.threads, *budget)
    predictor = Predictor.load(path)
    if any(model.corrections for model in predictor.kernels.values()):
        sys.exit(f"{path} was extended with --for, so it may have seen these models")
    print(f"{predictor.target}, swept for {format_duration(predictor.evidence['swept_s'])}")
    models = list_models(Path(os.environ["LATHOST_CORPUS"]), predictor)
    graphs = read_graphs(models)
    if not stored.exists():
        with stage("measuring the models twice"):
            passes = measure_twice(predictor, models)
            stored.write_text(json.dumps({"version": 1, "target": str(predictor.target), "passes": passes}, indent=1))
    if "for" not in args.skip and not extended.exists():
        with stage("sweep --for"):
            extend_for(
                path, extended, [each for each in models if each.group in ("hard", "shaped") and each.name in graphs]
            )
    kept = json.loads(stored.read_text())
    if kept["target"] != str(predictor.target):
        sys.exit(f"{stored} was measured on {kept['target']}: choose another folder")
    say("The device is free.")
    if not args.measure_only:
        report(args, predictor, workspace, models, graphs, *kept["passes"])


def report(
    args: argparse.Namespace,
    predictor: Predictor,
    workspace: Path,
    models: Sequence[Model],
    graphs: Mapping[str, Graph],
    measured: Figures,
    again: Figures,
) -> None:
    ours = {LATHOST: predictions(predictor, graphs)}
    if "for" not in args.skip:
        cut = {name: graphs[name] for name, group, _, _ in models if group in ("hard", "shaped") and name in graphs}
        ours[EXTENDED] = predictions(Predictor.load(args.out / "extended.json"), cut)
    methods = {name: latencies(found) for name, found in ours.items()}
    earlier: dict[float, Figures] = {}
    if not {"peer", "line", "curve"} <= set(args.skip):
        with open_database(workspace, create=False) as connection:
            series = Series(connection, predictor.target)
            if len(series.history()) != 1:
                sys.exit(f"{workspace} must hold exactly one sweep of {predictor.target}")
            if "peer" not in args.skip:
                with stage("nn-Meter"), tempfile.TemporaryDirectory() as forests:
                    peer = Peer(Path(forests))
                    count = peer.train(series, predictor.evidence["call_ms"])
                    run = peer.predict(list(graphs.values()), predictor)
                    methods[PEER] = {name: ms for name, ms, knows in zip(graphs, run.latency_ms, run.knows) if knows}
                    print(
                        f"nn-Meter trained on {count:,} samples, and knows {len(methods[PEER])} of {len(models)} models"
                    )
            if "line" not in args.skip:
                with stage("line"):
                    line = fit_line(series)
                    methods[LINE] = {name: line(graph) for name, graph in graphs.items()}
            for seconds in () if "curve" in args.skip else SWEEP_TIMES_S:
                if seconds < 1.2 * predictor.evidence["swept_s"]:
                    with stage(f"refit at {format_duration(seconds)}"):
                        earlier[seconds] = latencies(predictions(fit_until(connection, series.target, seconds), graphs))

    methods["measured again"] = again
    print_models(models, measured, methods)
    sets, columns = model_sets(models, methods.get(PEER, {})), ("models", "refused", "hits", "within 5%", "mean error")
    rows = [
        [title, method, *scores(names, measured, found), *intervals(names, measured, ours.get(method, {}))]
        for title, names in sets.items()
        for method, found in methods.items()
        if (method != PEER or PEER in title) and (method != EXTENDED or title.startswith("hard"))
    ]
    print("\nA hit is within 10% or 3 µs, and a refusal is a miss. Mean error leaves out models under 30 µs.")
    print_table(("set", "method", *columns, "interval holds", "half-width"), rows, right=range(2, 9))
    curves = {title: sets[title] for title in ("everyday", "hard", "generated") if earlier}
    if curves:
        print("\nRefitted from the samples that this one sweep had stored by each time; no shorter sweep was run.")
        rows = [
            [title, format_duration(seconds), *scores(names, measured, found)]
            for title, names in curves.items()
            for seconds, found in earlier.items()
        ]
        print_table(("set", "time", *columns), rows, right=range(1, 7))
    if "plot" not in args.skip:
        from accuracy_plot import plot

        def error(names: Sequence[str], found: Figures) -> float:
            return score((measured.get(name), found.get(name)) for name in names).mean_error or float("nan")

        pairs = {
            method: [(measured[name], ms) for name, ms in methods[method].items() if name in measured]
            for method in (LATHOST, PEER, LINE)
            if method in methods
        }
        by_time = {title: {at: error(names, found) for at, found in earlier.items()} for title, names in curves.items()}
        plot(args.plot, str(predictor.target), pairs, by_time, error(list(measured), again))


if __name__ == "__main__":
    main()
