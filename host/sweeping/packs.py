"""The sweep for a runtime that takes seconds to compile each model: few models, each holding many kernels.

A compiler builds every entry point of a model anew, and a delegate or a vendor's tool reports only a model's whole
time. So a compile buys one number, and it had better be one that depends on many things.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from host.catalog import PRECISION_SHARES, Family, families
from host.catalog.draw import Draw
from host.devices import Device
from host.fitting.chains import chain_probes
from host.fitting.joint import sampled
from host.measuring.jobs import SLOW_LOAD_S, graph_job, idle_graph, reference_graph, time_reference
from host.measuring.trial import KERNEL, NETWORK, PACK, Pace, Round, Trial, undisturbed
from host.networks.stacks import random_stack
from host.sweeping.schedule import Batch, Entry
from host.sweeping.supply import Offer, work_of
from host.terminal import say
from host.workspace import Outcome, Series
from host.writers import Unwritable
from predictor.graph import NO_ID, Graph, Node, Port
from predictor.operators import family
from predictor.precision import convert
from protocol import Job, Result, RuntimeOptions

Parts = Sequence[Sequence[Graph]]  # a pack's graphs, in the groups that stay together if it has to be halved

# Kernel by kernel, a sweep needs a few thousand models to see each family a few times.
_FEWEST_SINGLE_JOBS = 3000
# A second round would cost a second compile, so the one burst is long, and starts once a GPU's clocks have risen.
_BURST_SHARE = 0.06  # of a compile's time
_MOST_RUNS = 2000
# What each compile of a cycle is spent on. Whole networks weigh most, since they are what gets predicted.
_CYCLE = (NETWORK, "rare", NETWORK, "chains", NETWORK, NETWORK, "common", NETWORK)
_COMMON_SHARE = 0.001  # of real models' time, from which a family gets packs to itself
_RARE_FAMILIES, _RARE_COPIES, _COMMON_COPIES, _CHAINS_PER_PACK = 14, 2, 12, 24
_MOST_BYTES = 160 << 20
_MOST_WORK = {NETWORK: 6e9, PACK: 1e8}  # of a network, and of one kernel in a pack
_GIVE_UP_AFTER = 3  # failures of a precision's networks, with no success


def packs_for(
    device: Device, options: RuntimeOptions, series: Series, precisions: Collection[str], budget_s: float, job_s: float
) -> Packs | None:
    """None where the budget allows timing kernels one by one. A series keeps to the way in which it began."""
    if series.counts(KERNEL):
        return None
    # Many NPUs take only integer models, and leave a float one to the CPU, which has nothing to compile.
    if options.settings and job_s < SLOW_LOAD_S and {"int8", "uint8"} & {*precisions}:
        job = graph_job(convert(reference_graph(), "int8"), series.target.model_format)
        job_s = max(job_s, min(result.total_ns for result in device.run(options, [job, job])) / 1e9)
    if not series.counts(PACK) and job_s < max(SLOW_LOAD_S, budget_s / _FEWEST_SINGLE_JOBS):
        return None
    say(f"{device.spec} takes {job_s:.2g} s to load a model, so each model will hold many kernels.")
    reference_ns = undisturbed(time_reference(device, options).samples_ns)
    return Packs(precisions, series, job_s, device.info.memory_bytes, reference_ns)


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """One model that runs them all. Each keeps inputs of its own, so that no compiler merges or drops any."""
    nodes: list[Node] = []
    ports: list[Port] = []
    outputs: list[int] = []
    first = 0
    for graph in graphs:
        ids = {value: first + index for index, (value, _) in enumerate(graph.tensors())} | {NO_ID: NO_ID}
        nodes += [Node(op, tuple(ids[i] for i in ins), tuple(ids[i] for i in outs)) for op, ins, outs, _ in graph.nodes]
        ports += [Port(f"input{ids[port.id]}", ids[port.id], port.tensor) for port in graph.inputs]
        outputs += [ids[value] for value in graph.outputs]
        first = max(ids.values()) + 1
    return Graph(tuple(nodes), tuple(ports), tuple(outputs))


class Packs:
    """Stands in for a Schedule. However early the budget ends, what was measured is a fair mix."""

    def __init__(
        self, precisions: Collection[str], series: Series, compile_s: float, memory_bytes: int, reference_ns: int
    ) -> None:
        self._draw, self._format, self._compile_s = Draw(random.getrandbits(64)), series.target.model_format, compile_s
        # Timing the reference kernel between models would double the compiles, so its first time stands throughout.
        self._reference_ns, self.pace = reference_ns, Pace.of([reference_ns])
        self._most_bytes = min(_MOST_BYTES, memory_bytes / 8)
        shares = {**PRECISION_SHARES, "float16": 0.04}
        self._precisions = {name: shares[name] ** 0.75 for name in precisions}
        self._networks, self._failed = Counter(series.counts(NETWORK)), Counter[str]()
        self._retries: deque[Parts] = deque()
        self._parts: dict[int, Parts] = {}  # of the packs under way, by their trials' identities
        # A model cannot hold the same variable twice, and few compilers take one at all.
        every = sorted((f for f in families(precisions) if "VARIABLE" not in f.name), key=lambda f: -f.share)
        seen = {family(node.op) for trial in series.trials(PACK) for node in trial.graphs[0].nodes}
        self._supplies: dict[str, Iterator[Parts]] = {
            NETWORK: iter(()),
            "rare": self._rare(sorted(every, key=lambda each: each.name in seen)),
            "common": self._common({f: f.share**0.5 for f in every if f.share >= _COMMON_SHARE or f is every[0]}),
            "chains": self._chains(precisions),
        }
        self._turns = itertools.chain(["idle"], itertools.cycle(_CYCLE))

    def next_batch(self, now_s: float, left_s: float, length_s: float) -> Batch | None:
        cost_s = self._compile_s * (1 + 1.25 * _BURST_SHARE)
        while left_s >= cost_s and self._precisions:
            trial = self._next_trial()
            try:
                job = graph_job(trial.graphs[0], self._format, 1e3 * _BURST_SHARE * self._compile_s, _MOST_RUNS)
            except Unwritable:
                self._refused(trial)
                continue
            jobs = [replace(job, warmup_ms=job.burst_ms / 4, timeout_s=max(600, 200 * self._compile_s))]
            return Batch(jobs, [Entry(Offer(trial, cost_s), jobs, cost_s)], cost_s)
        return None

    def settle(self, batch: Batch, results: Sequence[Result], now_s: float) -> tuple[list[Outcome], int]:
        (entry,), (result,) = batch.layout, results
        assert entry is not None
        trial = entry.offer.trial
        if result.error:
            self._refused(trial)
            return [Outcome(trial, None, error=result.error)], self._reference_ns
        self._parts.pop(id(trial), None)
        timed = Round((undisturbed(result.samples_ns),), self._reference_ns, result.disturbed, result.total_ns)
        return [Outcome(trial, timed, [result.samples_ns])], self._reference_ns

    def _refused(self, trial: Trial) -> None:
        """One operator that the compiler lacks must not cost the others their place."""
        parts, name = self._parts.pop(id(trial), ()), trial.source
        if len(parts) > 1:
            self._retries += [parts[: len(parts) // 2], parts[len(parts) // 2 :]]
        elif trial.role == NETWORK:
            self._failed[name] += 1
            if self._failed[name] >= _GIVE_UP_AFTER and self._networks[name] - self._failed[name] < 2:
                self._precisions.pop(name, None)

    def _next_trial(self) -> Trial:
        turn = next(self._turns)
        if turn == "idle":
            return Trial(PACK, turn, (idle_graph(),))
        # Retries take the rare packs' turns only, so a compiler that refuses much still gets all the rest.
        parts = self._retries.popleft() if turn == "rare" and self._retries else next(self._supplies[turn], None)
        if parts:
            trial = Trial(PACK, PACK, (side_by_side([graph for part in parts for graph in part]),))
            self._parts[id(trial)] = parts
            return trial
        name = min(self._precisions, key=lambda name: (self._networks[name] + 0.5) / self._precisions[name])
        self._networks[name] += 1
        return Trial(NETWORK, name, (self._modest((random_stack(self._draw, name) for _ in range(200)), NETWORK),))

    def _modest(self, graphs: Iterator[Graph], role: str) -> Graph:
        for graph in graphs:
            ops = [node.op for node in graph.nodes]
            size = sum(t.nbytes for op in ops for t in op.inputs if t and t.constant)
            size += 3 * max(tensor.nbytes for _, tensor in graph.tensors())
            if sum(map(work_of, ops)) <= _MOST_WORK[role] and size <= self._most_bytes / (1 if role == NETWORK else 30):
                break
        return graph

    def _kernels(self, of: Family, count: int) -> list[Graph]:
        return [self._modest(sampled(of, self._draw), PACK) for _ in range(count)]

    def _rare(self, every: Sequence[Family]) -> Iterator[list[list[Graph]]]:
        """Every family once, the most used first."""
        for start in range(0, len(every), _RARE_FAMILIES):
            yield [self._kernels(each, _RARE_COPIES) for each in every[start : start + _RARE_FAMILIES]]

    def _common(self, weights: Mapping[Family, float]) -> Iterator[list[list[Graph]]]:
        taken: Counter[Family] = Counter()
        while True:
            chosen = min(weights, key=lambda each: (taken[each] * 3 + 1) / weights[each])
            taken[chosen] += 1
            yield [self._kernels(chosen, _COMMON_COPIES)]

    def _chains(self, precisions: Collection[str]) -> Iterator[list[list[Graph]]]:
        """A pack for each kind of fusion, such as a clamp after a convolution, with every chain of that kind."""
        kinds: dict[str, list[Graph]] = {}
        for chain in chain_probes(precisions):
            kinds.setdefault(chain.kind, []).append(chain.graph)
        for graphs in kinds.values():
            yield [[graph] * -(-_CHAINS_PER_PACK // len(graphs)) for graph in graphs]
