"""Makes up the next kernel or network: of the kind that is most needed, and of a size that the device can afford."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from host.backends.record import Backend
from host.catalog import Family, main_work, subject
from host.catalog.draw import Draw
from host.workspace.trials import KERNEL, NETWORK, Trial
from predictor import Graph, Predictor
from predictor.latency import KernelModel
from predictor.operators import quantities
from predictor.resolve import with_computed_shapes

_NETWORK_SHARE = 0.27  # of the device's time
# Error falls slowly with samples, so a family's time goes by this power of its share, not by the share itself.
_FOCUS = 0.72
_USUAL_ERROR = 0.05  # a family with another error gets from half to three times its share
_COMPUTED_SHAPES_SHARE = 0.2
# Each family gets its first kernels before any gets more: as many as this share of the jobs buys, within the limits.
_FIRST_SHARE, _FEWEST_KERNELS, _MOST_FIRST_KERNELS = 0.2, 6, 80
# The common families begin this many turns before the rare ones, so that even the shortest sweep knows them.
_HEAD_START = 0.15
_GIVE_UP_AFTER = 4  # failures of a source that has never run

# As shares of the budget: a trial dearer than the first is taken less often, and one dearer than the second never.
_AFFORDABLE = {KERNEL: (1 / 40_000, 1 / 700), NETWORK: (1 / 4000, 1 / 150)}
_MOST_BYTES = 160 << 20
# Loading varies up to this multiple of its least time. Blaming that on a tiny kernel's work would rule out large ones.
_USUAL_LOAD = 1.3
# The first of a kind are small, since a slow path may take a thousand times as long as a fast one.
_FIRST_WORK = {KERNEL: 3e6, NETWORK: 1e8}
_MOST_GROWTH = 30
_WORTH_LOADS = 3  # a trial that costs no more than loading it this many times is never passed over
_MOST_TRIES = 50  # at drawing an affordable trial, before the cheapest of them is taken
_PLENTY_OF_JOBS = 40_000


def is_scarce(backend: Backend, budget_s: float, job_s: float) -> bool:
    """Whether loading leaves so few jobs that a new kernel tells more than a second look at an old one."""
    return backend.has_dear_loads and budget_s / job_s < _PLENTY_OF_JOBS


def work_of(graph: Graph) -> float:
    """A guess at its cost in multiply-adds, loading included, good to within a factor of a few."""
    total = 0.0
    for node in graph.nodes:
        named = quantities(node.op)
        total += main_work(node.op.type, named) + 4 * named["activation_bytes"] + 15 * named["weight_bytes"]
    return total


def bytes_needed(graph: Graph) -> int:
    weight_bytes = sum(t.nbytes for node in graph.nodes for t in node.op.inputs if t and t.constant)
    return weight_bytes + 3 * max(tensor.nbytes for _, tensor in graph.tensors())


def most_bytes(device_bytes: int) -> float:
    """What one generated model may need."""
    return min(_MOST_BYTES, device_bytes / 8)


@dataclass
class Source:
    """One family of kernels or one precision of networks, and what its trials have cost so far."""

    role: str
    name: str
    weight: float  # its claim on the device's time
    family: Family | None = None
    model: KernelModel | None = None
    count: int = 0
    failures: int = 0
    planned_s: float = 0.0
    least_s: float = 0.0  # what even the smallest job costs
    timed_s: float = 0.0  # beyond what loading any job may cost, by all of its trials
    timed_work: float = 0.0
    largest_work: float = 0.0

    def graphs(self, draw: Draw, backend: Backend) -> Iterator[tuple[Graph, ...]]:
        if self.family:
            return self.family.samples(draw)
        return ((backend.network(draw, self.name),) for _ in itertools.count())

    def cost_s(self, work: float, jobs: int) -> float:
        loading_s = _USUAL_LOAD * self.least_s * jobs
        return loading_s + work * self.timed_s / self.timed_work if self.timed_work else loading_s


@dataclass(frozen=True)
class Candidate:
    trial: Trial
    cost_s: float
    source: Source | None = None
    work: float = 0.0


class Sampler:
    def __init__(
        self,
        backend: Backend,
        precisions: Collection[str],
        budget_s: float,
        job_s: float,
        memory_bytes: int,
        counts: Mapping[str, int],
        seed: int,
    ) -> None:
        """`job_s` is what a small job costs on the device, and `counts` are the kernels that it has timed before."""
        self._backend, self._budget_s, self._job_s = backend, budget_s, job_s
        self.minds_computed_shapes = False  # if so, some trials are made part of a model that computes one
        self._most_bytes = most_bytes(memory_bytes)
        self._kernels = [
            Source(KERNEL, each.name, each.share**_FOCUS, each, count=counts.get(each.name, 0), least_s=job_s)
            for each in backend.families(precisions)
        ]
        affordable = _FIRST_SHARE * budget_s / job_s / len(self._kernels)
        self._fewest = min(max(affordable, _FEWEST_KERNELS), _MOST_FIRST_KERNELS)
        shares = backend.network_shares(precisions)
        self._networks = [Source(NETWORK, name, share, least_s=job_s * 10) for name, share in shares.items()]
        # The device decides in which order the sources come, so each has random numbers of its own.
        self._draws = {source.name: Draw(f"{seed} {source.name}") for source in self._kernels + self._networks}
        self._rebalance()

    def steer(self, predictor: Predictor) -> None:
        """From here on, time goes where a family's error times its share of real latency is largest."""
        for source in self._kernels:
            source.model = predictor.kernels.get(source.name)
            if source.model and source.family:
                # The catalog's share counts twice, since real models hold much that the generated networks lack.
                share = (2 * source.family.share + predictor.evidence["shares"].get(source.name, 0)) / 3
                error = min(max(source.model.error, _USUAL_ERROR / 2), 3 * _USUAL_ERROR)
                source.weight = (share * error / _USUAL_ERROR) ** _FOCUS
        self._rebalance()

    def _rebalance(self) -> None:
        for sources, share in ((self._kernels, 1 - _NETWORK_SHARE), (self._networks, _NETWORK_SHARE)):
            total = sum(source.weight for source in sources)
            for source in sources:
                source.weight *= share / total
        self._sources = self._kernels + self._networks
        self._queue = sorted(map(self._place, range(len(self._sources))))

    def _place(self, index: int) -> tuple[float, int]:
        """The source that has had least time for its weight goes next, or a family that lacks its first samples."""
        source = self._sources[index]
        position = (source.planned_s + source.least_s) / source.weight
        if source.role == KERNEL and source.count < self._fewest:
            position = min(position, (source.count + _HEAD_START) * len(self._sources) * self._job_s * 2)
        return position - source.weight * 1e-6, index

    def next(self) -> Candidate | None:
        while self._queue:
            _, index = heapq.heappop(self._queue)
            source = self._sources[index]
            if source.failures < _GIVE_UP_AFTER or source.largest_work:
                candidate = self._affordable(source)
                source.count += 1
                source.planned_s += candidate.cost_s
                heapq.heappush(self._queue, self._place(index))
                return candidate
        return None

    def _affordable(self, source: Source) -> Candidate:
        usual_s, most_s = (share * self._budget_s for share in _AFFORDABLE[source.role])
        if source.role == KERNEL:  # a family with little time does better with many small samples than one large
            usual_s = min(usual_s, source.weight * self._budget_s / 60)
        most_work = max(_FIRST_WORK[source.role], _MOST_GROWTH * source.largest_work)
        candidates, draw = [], self._draws[source.name]
        for graphs in itertools.islice(source.graphs(draw, self._backend), _MOST_TRIES):
            if self.minds_computed_shapes and draw.chance(_COMPUTED_SHAPES_SHARE):
                graphs = tuple(map(with_computed_shapes, graphs))
            work = sum(map(work_of, graphs))
            cost_s = source.cost_s(work, len(graphs))
            candidate = Candidate(Trial(source.role, source.name, graphs), cost_s, source, work)
            fits = bytes_needed(graphs[0]) <= self._most_bytes and work <= most_work and cost_s <= most_s
            worth_s = max(usual_s, _WORTH_LOADS * source.least_s * len(graphs))
            if fits and draw.chance(worth_s / cost_s * self._need(source, candidate.trial)):
                return candidate
            candidates.append(candidate)
        return min(candidates, key=lambda each: each.work)

    def _need(self, source: Source, trial: Trial) -> float:
        """Above 1 in a region that the last fit explains worse than the rest of its family."""
        if source.model is None or source.model.samples < 200:
            return 1.0
        _, spread = source.model.evaluate([quantities(subject(trial.graphs[0], source.name))])
        return min(float(spread[0]) / max(source.model.error, 0.01), 2.0) ** 0.7

    def learn(self, candidate: Candidate, cost_s: float | None) -> None:
        """Takes note of what a trial's first round cost, or with None that it failed."""
        source = candidate.source
        if source is None:
            return
        if cost_s is None:
            source.failures += 1
            return
        source.planned_s += cost_s - candidate.cost_s
        jobs = len(candidate.trial.graphs)
        source.least_s = min(source.least_s, cost_s / jobs)
        source.timed_s += max(cost_s - _USUAL_LOAD * source.least_s * jobs, 0)
        source.timed_work += candidate.work
        source.largest_work = max(source.largest_work, candidate.work)
