"""The library's speed and memory, beside nn-Meter's where a workspace is given. Run it on one quiet core.

python scripts/library_speed.py PREDICTOR [--workspace DIR]
"""

import argparse
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.files import write_model

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "docs" / "examples")]

import search  # noqa: E402
from peer import Peer  # noqa: E402

from host.networks.zoo import architecture  # noqa: E402
from host.workspace import Series, open_database  # noqa: E402
from predictor import Graph, Network, Predictor  # noqa: E402
from protocol import piece_bytes  # noqa: E402

Line = tuple[str, bool | None]  # what was measured, and whether it meets its target if it has one
CANDIDATES = 10_000
COMPARED = ("mobilenet-v2", "mobilenet-v3", "resnet-18", "resnet-50")

# In a new process, as for nn-Meter.
_START = """
import sys, time
started = time.perf_counter()
from predictor import Predictor
predictor = Predictor.load(sys.argv[1])
print(time.perf_counter() - started)
"""


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def save(graph: Graph, path: Path) -> Path:
    """With zeros for weights."""
    with path.open("wb") as file:
        for piece in write_model(graph, "tflite"):
            file.write(piece) if isinstance(piece, bytes) else file.seek(piece_bytes(piece), os.SEEK_CUR)
        file.truncate()
    return path


def command(*arguments: object) -> tuple[float, float]:
    """A whole lathost process: its seconds and its peak resident megabytes, mapped pages included."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "host", *map(str, arguments)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = status
    if status:
        sys.exit(f"lathost {arguments[0]} failed")
    return time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def chain(operators: int) -> Graph:
    rng, net = random.Random(operators), Network()
    x = net.input(1, 14, 14, 16)
    for _ in range(operators // 4):
        y = net.activate(net.depthwise(net.conv(x, rng.randint(8, 64)), rng.choice((3, 5))), "relu")
        x = net.conv(y, rng.randint(8, 32))
    return net.graph(x)


def files(path: Path, folder: Path) -> Iterator[Line]:
    net = Network()
    x = net.input(1, 4096)
    for _ in range(8):
        x = net.dense(x, 4096, "relu")
    large = save(net.graph(x), folder / "large.tflite")
    took_s, peak_mb = command("predict", path, large, "--layers")
    yield f"a {large.stat().st_size / 1e6:.0f} MB .tflite: {peak_mb:.0f} MB at the peak, {took_s:.2f} s", peak_mb < 150

    small = save(architecture("mobilenet-v2", "int8"), folder / "small.tflite")
    took_s = statistics.median(command("predict", path, small)[0] for _ in range(7))
    yield f"lathost predict on a {small.stat().st_size / 1e6:.1f} MB .tflite: {took_s:.3f} s", took_s < 0.4

    predictor = Predictor.load(path)
    short, long = (save(chain(count), folder / f"{count}.tflite") for count in (1000, 10_000))
    short_s, long_s = (min(seconds(lambda f=f: predictor.predict(f)) for _ in range(3)) for f in (short, long))
    ratio = long_s / short_s
    yield f"1,000 operators: {short_s:.3f} s; 10,000: {long_s:.2f} s, {ratio:.1f} times as long", ratio < 13
    for arguments in (("predict", path, long, "--on-chip", "64K"), ("report", path, long, "-o", folder / "r.html")):
        yield f"lathost {arguments[0]} with layers, on 10,000 operators: {command(*arguments)[0]:.2f} s", None


def candidates(predictor: Predictor) -> Iterator[Line]:
    rng = random.Random(1)
    picks = [[rng.choice(each) for each in search.CHOICES] for _ in range(CANDIDATES)]
    for precision in ("float32", "int8"):
        started = time.perf_counter()
        found = predictor.predict_many(search.build(each, precision) for each in picks)
        rate = CANDIDATES / (time.perf_counter() - started)
        different, layers = len({p.latency_ms for p in found}), statistics.mean(len(p.graph.nodes) for p in found)
        del found
        yield (
            f"{different:,} different {precision} candidates of {layers:.0f} layers: {rate:,.0f} a second",
            rate >= 3000,
        )
    rate = 1000 / seconds(lambda: [predictor.predict(search.build(each)).latency_ms for each in picks[:1000]])
    yield f"the same, one call of predict for each: {rate:,.0f} a second", None
    # The worst case: with every width free, layers seldom repeat.
    widths = [
        [
            rng.randint(min(each), max(each)) if each in search.WIDTHS else pick
            for pick, each in zip(chosen, search.CHOICES)
        ]
        for chosen in picks
    ]
    rate = CANDIDATES / seconds(lambda: predictor.predict_many(map(search.build, widths)))
    yield f"the same with any whole number for each width: {rate:,.0f} a second", None


def unshared(graph: Graph) -> Graph:
    """With nothing remembered from an earlier prediction, and no layer standing for another."""
    return graph._replace(nodes=tuple(node._replace(op=node.op.replace()) for node in graph.nodes))


def beside_peer(path: Path, workspace: Path, folder: Path) -> Iterator[Line]:
    predictor, peer = Predictor.load(path), Peer(folder / "peer")
    with open_database(workspace, create=False) as connection:
        samples = peer.train(Series(connection, predictor.target), predictor.evidence["call_ms"], ("float32",))
    graphs = [architecture(name) for name in COMPARED]
    runs = [peer.predict(graphs, predictor) for _ in range(3)]
    for (index, name), graph in zip(enumerate(COMPARED), graphs):
        fresh = [unshared(graph) for _ in range(21)]
        ours = statistics.median(seconds(lambda g=g: predictor.predict(g)) for g in fresh)
        theirs = statistics.median(run.predict_s[index] for run in runs)
        yield (
            f"one prediction of {name}: {ours * 1e3:.2f} ms against {theirs * 1e3:.0f} ms, {theirs / ours:.0f}x",
            theirs >= 100 * ours,
        )
    first = seconds(lambda p=Predictor.load(path), g=unshared(graphs[0]): p.predict(g))  # noqa: B008
    yield f"the first prediction after loading, which prepares the families it uses: {first * 1e3:.1f} ms", None

    starts = (subprocess.check_output([sys.executable, "-c", _START, path], cwd=ROOT) for _ in range(7))
    ours = statistics.median(map(float, starts))
    theirs = statistics.median(run.import_s + run.load_s["float32"] for run in runs)
    yield (
        f"import and load: {ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms, {theirs / ours:.1f}x",
        theirs >= 10 * ours,
    )
    ours, theirs = path.stat().st_size, peer.stored_bytes("float32")
    sizes = f"{ours / 1e3:.0f} KB for every precision against {theirs / 1e6:.0f} MB for {samples:,} float32 samples"
    yield f"the file: {sizes}, {theirs / ours:.0f}x", theirs >= 500 * ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictor", type=lambda text: Path(text).resolve())
    parser.add_argument("--workspace", type=Path, help="of the predictor's sweep, to train nn-Meter on")
    args = parser.parse_args()
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        # As after an install, new processes find compiled modules, which this one makes.
        os.environ.update(PYTHONPYCACHEPREFIX=scratch, PYTHONDONTWRITEBYTECODE="")
        command("predict", args.predictor, save(chain(4), Path(scratch, "first.tflite")))
        peer = beside_peer(args.predictor, args.workspace, Path(scratch)) if args.workspace else ()
        own = files(args.predictor, Path(scratch)), candidates(Predictor.load(args.predictor))
        for text, met in itertools.chain(*own, peer):
            print({True: "ok    ", False: "MISSED", None: "      "}[met], text, flush=True)
            missed += met is False
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
