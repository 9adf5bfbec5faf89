"""Devices with known costs, for testing statistics. They take the same jobs as real ones, on simulated time."""

import dataclasses
import random

from host.devices import Condition, DeviceInfo, RuntimeInfo
from host.measuring.targets import target_of
from host.sweeping.runner import Clock
from host.sweeping.sweep import SweepSetup
from host.workspace import Series
from predictor import ModelError, read_model
from predictor.operators import quantities
from protocol import Result, RuntimeOptions, piece_bytes

SPEEDUPS = {"float32": 1.0, "int8": 2.0, "uint8": 1.5}


def kernel_ms(op, speedups=SPEEDUPS):
    """Matrix work in tiles of 16 channels at 20 multiply-adds a nanosecond, plus memory traffic."""
    named = quantities(op)
    lanes = -(-named.get("filters", named["channels"]) // 16) * 16
    work = {
        "CONV_2D": lambda: named["rows"] * lanes * named["patch"] * named["groups"],
        "DEPTHWISE_CONV_2D": lambda: named["rows"] * lanes * named["window"] * 3,
        "FULLY_CONNECTED": lambda: named["rows"] * lanes * named["depth"],
    }.get(op.type, lambda: 0)()
    speedup = speedups.get(op.outputs[0].dtype, 1.0) if op.outputs else 1.0
    return (200 + work / 20 / speedup + named["bytes"] / 20) / 1e6


def graph_ms(graph, fused=(), speedups=SPEEDUPS):
    """`fused` holds pairs of operators of which the second is free when it alone reads the first."""
    producers = {value: node.op.type for node in graph.nodes for value in node.outputs}
    reads = [value for node in graph.nodes for value in node.inputs]
    total = 0.001
    for node in graph.nodes:
        source = node.inputs[0] if node.inputs else None
        if (producers.get(source), node.op.type) not in fused or reads.count(source) > 1:
            total += kernel_ms(node.op, speedups)
    return total


class SimulatedDevice:
    """`cost_ms` takes a graph. For a `slow_share` of the time, in phases of seconds, everything takes 30% longer."""

    is_local = False
    reconnects = 0
    waited_s = 0.0

    def __init__(self, cost_ms=graph_ms, *, load_s=0.002, noise=0.01, slow_share=0.0, spec="simulated", seed=0):
        self.cost_ms, self.load_s, self.noise, self.slow_share, self.spec = cost_ms, load_s, noise, slow_share, spec
        runtime = RuntimeInfo("tflite", "simulated", "1", "tflite")
        self.info = DeviceInfo(spec, spec, "Simulated", "simulated", "none", (0,), (0,), 2**31, runtimes=(runtime,))
        self.last_condition = Condition()
        self.seconds, self.seed, self.random = 0.0, seed, random.Random(seed)
        self.clock = Clock(lambda: self.seconds, self.spend)
        self.known_ms = {}

    def spend(self, seconds):
        self.seconds += seconds

    def runtime(self, name):
        return self.info.runtimes[0]

    def resolve(self, options):
        return dataclasses.replace(options, cores=(0,))

    def slowdown(self):
        return 1.3 if random.Random(f"{self.seed} {self.seconds // 2}").random() < self.slow_share else 1.0

    def run(self, options, jobs, wait_for_cool=True):
        return [self.run_job(job) for job in jobs]

    def run_job(self, job):
        if job.model not in self.known_ms:
            data = b"".join(piece if isinstance(piece, bytes) else bytes(piece_bytes(piece)) for piece in job.model)
            try:
                self.known_ms[job.model] = self.cost_ms(read_model(data))
            except ModelError as error:
                return Result(job.id, error=str(error))
        ns = self.known_ms[job.model] * 1e6 * self.slowdown() * (1 + abs(self.random.gauss(0, self.noise)))
        runs = max(job.min_runs, min(job.max_runs, int(job.burst_ms * 1e6 / ns) + 1))
        total_ns = round(self.load_s * 1e9 + ns * (runs + 1))
        self.spend(total_ns / 1e9)
        return Result(job.id, (round(ns),) * min(runs, 24), round(self.load_s * 1e9), round(ns), total_ns)


class SlowedDevice:
    """A real device, as it would be if everything on it took `factor` times as long, setting up a model included."""

    is_local = False

    def __init__(self, device, factor):
        self.device, self.factor, self.seconds = device, factor, 0.0
        self.clock = Clock(lambda: self.seconds, self.spend)

    def spend(self, seconds):
        self.seconds += seconds

    def __getattr__(self, name):
        return getattr(self.device, name)

    def run(self, options, jobs, wait_for_cool=True):
        shortened = [
            dataclasses.replace(job, burst_ms=job.burst_ms / self.factor, warmup_ms=job.warmup_ms / self.factor)
            for job in jobs
        ]
        results = [self.slowed(result) for result in self.device.run(options, shortened)]
        self.spend(sum(result.total_ns for result in results) / 1e9)
        return results

    def slowed(self, result):
        times = {name: getattr(result, name) * self.factor for name in ("load_ns", "first_run_ns", "total_ns")}
        return dataclasses.replace(result, samples_ns=tuple(ns * self.factor for ns in result.samples_ns), **times)


def bench_of(device, connection, fresh=False):
    options = device.resolve(RuntimeOptions())
    return SweepSetup([device], options, Series(connection, target_of(device, options), fresh), device.clock)
