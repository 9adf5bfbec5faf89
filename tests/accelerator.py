"""Simulated accelerators that compile for seconds and run asynchronously, on simulated time.

Their costs are worked out from tensors' shapes, with none of lathost's quantities or terms: a choice between tilings,
whole waves of tiles, a roofline, a cache, a queue, and luck in the compiler's choice for every single kernel.
"""

import dataclasses
import random
import zlib
from math import ceil, prod

from predictor import ModelError, read_model
from protocol import Result, piece_bytes
from tests.simulated import SimulatedDevice

LINEAR = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}
CLAMPS = {"RELU", "RELU6"}
VIEWS = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"}
TRANSCENDENTAL = {"LOGISTIC", "TANH", "GELU", "EXP", "LOG", "SOFTMAX", "RSQRT", "POW", "ELU", "SIN", "COS"}


@dataclasses.dataclass(frozen=True)
class Chip:
    launch_us: float  # the CPU queues one kernel in this long, while earlier ones run
    sync_us: float
    least_us: float  # the shortest kernel
    units: int
    tilings: tuple  # rows, columns and efficiency, of which the compiler takes the best
    macs_per_ns: dict  # of all units together, by type
    depth_steps: dict
    lanes_per_ns: float  # for all that is not a matrix product
    bytes_per_ns: float
    cache_bytes: int
    winograd: float
    epilogues: frozenset  # what a linear layer absorbs, three at most
    on_cpu: frozenset
    edge_bytes_per_ns: float = float("inf")


CHIPS = {
    "gpu": Chip(
        launch_us=9, sync_us=22, least_us=2.5, units=8,
        tilings=((128, 64, 0.9), (64, 64, 0.75), (64, 16, 0.5), (16, 32, 0.3)),
        macs_per_ns={"float32": 450, "int8": 1500, "uint8": 1300}, depth_steps={"float32": 8, "int8": 32, "uint8": 32},
        lanes_per_ns=70, bytes_per_ns=35, cache_bytes=1 << 20, winograd=1.7,
        epilogues=frozenset({*CLAMPS, "ADD", "LEAKY_RELU", "HARD_SWISH"}),
        on_cpu=frozenset({"TFLite_Detection_PostProcess", "TOPK_V2"}),
    ),
    "npu": Chip(
        launch_us=4, sync_us=90, least_us=6, units=2,
        tilings=((48, 32, 0.85), (8, 32, 0.4)),
        macs_per_ns={"float32": 40, "int8": 600, "uint8": 600}, depth_steps={"float32": 4, "int8": 16, "uint8": 16},
        lanes_per_ns=25, bytes_per_ns=9, cache_bytes=400 << 10, winograd=1.0,
        epilogues=frozenset({*CLAMPS, "PRELU", "LOGISTIC"}),
        on_cpu=frozenset({"TFLite_Detection_PostProcess", "TOPK_V2", "ARG_MAX", "GATHER", "GELU"}),
        edge_bytes_per_ns=20,
    ),
}  # fmt: skip


def luck(*key):
    """From -1 to 1, and the same for the same key."""
    return zlib.crc32(repr(key).encode()) / 2**31 - 1


def matrix_ns(chip, count, rows, columns, depth, dtype):
    step, rate = chip.depth_steps.get(dtype, 4), chip.macs_per_ns.get(dtype, chip.macs_per_ns["float32"] / 2)

    def tiled(high, wide, efficiency):
        tiles = count * ceil(rows / high) * ceil(columns / wide)
        parts = max(min(chip.units // tiles, depth // 256), 1)  # idle units share out a long sum
        deep = ceil(depth / parts / step) * step + 12
        return ceil(tiles / chip.units) * high * wide * deep / (rate / chip.units * efficiency)

    return min(tiled(*tiling) for tiling in chip.tilings)


def arithmetic_ns(chip, op):
    out, dtype = op.outputs[0], op.outputs[0].dtype
    columns = out.shape[-1] if out.shape else 1
    lanes = chip.lanes_per_ns * (1 if dtype == "float32" else 1.8)
    if op.type == "CONV_2D":
        _, height, width, depth = op.inputs[1].shape
        groups = op.inputs[0].shape[-1] // depth
        plain = (height, width) == (3, 3) and op.options.get("stride", (1, 1)) == (1, 1) and depth >= 16
        ns = matrix_ns(chip, groups, out.size // columns, columns // groups, height * width * depth, dtype)
        return ns / (chip.winograd if plain and dtype == "float32" else 1)
    if op.type == "TRANSPOSE_CONV":
        source = op.inputs[2]
        return matrix_ns(chip, 1, prod(source.shape[:3]), prod(op.inputs[1].shape[:3]), source.shape[3], dtype)
    if op.type in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        count = prod(out.shape[:-2]) if op.type == "BATCH_MATMUL" else 1
        rows = out.size // columns // count
        depth = max(op.inputs[0].size // (rows * count), 1)
        return min(matrix_ns(chip, count, rows, columns, depth, dtype), out.size * depth / lanes)
    if op.type == "DEPTHWISE_CONV_2D":
        return out.size / columns * ceil(columns / 8) * 8 * (prod(op.inputs[1].shape[1:3]) + 2) / lanes
    steps = (
        prod(op.options["window"])
        if "POOL" in op.type
        else 8
        if op.type in TRANSCENDENTAL or "RESIZE" in op.type
        else 2
    )
    return max(out.size, 0 if "POOL" in op.type or "GATHER" in op.type else op.inputs[0].size) * steps / lanes


def kernel_us(chip, op):
    tensors = [tensor for tensor in (*op.inputs, *op.outputs) if tensor is not None]
    weights = sum(tensor.nbytes for tensor in tensors if tensor.constant) if "GATHER" not in op.type else 0
    activations = sum(tensor.nbytes for tensor in tensors if not tensor.constant)
    cached = min(chip.cache_bytes / max(activations, 1), 1)
    memory_ns = (weights + activations * (1 - 0.6 * cached)) / chip.bytes_per_ns / (0.8 + 0.2 * luck(op.type))
    shorter, longer = sorted((arithmetic_ns(chip, op), memory_ns))
    return (chip.least_us + (longer + 0.15 * shorter) / 1e3) * (1 + 0.12 * luck(op.type, [t.shape for t in tensors]))


def kernels(chip, graph):
    """The operations that are left after fusion."""
    reads = [*graph.outputs, *(value for node in graph.nodes for value in node.inputs)]
    consumers = {value: node.op.type for node in graph.nodes for value in node.inputs}
    room = {}  # for more epilogues, by the value that a kernel ends with
    for op, inputs, outputs, _ in graph.nodes:
        if not outputs or not inputs or op.type in VIEWS:
            continue
        host = next((value for value in inputs if room.get(value) and reads.count(value) == 1), None)
        folds = op.type == "PAD" and reads.count(outputs[0]) == 1 and "CONV_2D" in consumers.get(outputs[0], "")
        if host is not None and op.type in chip.epilogues:
            room[outputs[0]] = room[host] - 1
        elif not (folds and op.inputs[0].shape[-1] == op.outputs[0].shape[-1]):
            room[outputs[0]] = 3 * (op.type in LINEAR)
            yield op


def latency_ms(chip, graph):
    queued = finished = 0.0
    for op in kernels(chip, graph):
        if op.type in chip.on_cpu:
            elements = sum(tensor.size for tensor in op.inputs if tensor and not tensor.constant)
            queued = finished = max(queued, finished) + chip.sync_us + elements * 0.003
        else:
            queued += chip.launch_us
            finished = max(queued, finished) + kernel_us(chip, op)
    edges = {*graph.outputs, *(port.id for port in graph.inputs)}
    copied = sum(tensor.nbytes for value, tensor in graph.tensors() if value in edges)
    return (finished + chip.sync_us + copied / chip.edge_bytes_per_ns / 1e3) / 1e3


class SimulatedAccelerator(SimulatedDevice):
    """Each build of a model comes out up to a few percent faster or slower. It refuses the operators in `lacks`."""

    def __init__(self, chip="gpu", compile_s=5.0, lacks=(), seed=0):
        super().__init__(lambda graph: latency_ms(CHIPS[chip], graph), load_s=compile_s, spec=chip, seed=seed)
        self.lacks, self.compiles = set(lacks), 0

    def run_job(self, job):
        self.compiles += 1
        try:
            graph = read_model(b"".join(p if isinstance(p, bytes) else bytes(piece_bytes(p)) for p in job.model))
            if lacking := self.lacks & {node.op.type for node in graph.nodes}:
                raise ModelError(f"the compiler has no {min(lacking)}")
        except ModelError as error:
            self.spend(self.load_s)
            return Result(job.id, total_ns=round(self.load_s * 1e9), error=str(error))
        ns = self.cost_ms(graph) * 1e6 * random.Random(f"{self.seed} {self.compiles}").lognormvariate(0, 0.015)
        runs = max(job.min_runs, min(job.max_runs, int(job.burst_ms * 1e6 / ns) + 1))
        total_ns = round(self.load_s * 1e9 + job.warmup_ms * 1e6 + ns * (runs + 1))
        self.spend(total_ns / 1e9)
        samples = tuple(round(ns * (1 + abs(self.random.gauss(0, self.noise)))) for _ in range(min(runs, 24)))
        return Result(job.id, samples, round(self.load_s * 1e9), round(ns), total_ns)
