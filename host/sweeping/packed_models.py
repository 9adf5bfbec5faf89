"""What to time on a runtime that takes seconds to compile each model: networks, and packs of kernels side by side.

A compiler builds every entry point of a model anew, and a delegate or a vendor's tool reports only a model's whole
time. So a compile buys one number, and it had better be one that depends on many things.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

from host.backends.record import Backend
from host.catalog import Family
from host.catalog.draw import Draw
from host.fitting.slow_compiler import kinds_of_chain
from host.networks.fixed import idle_graph, views_graph
from host.networks.probes import side_by_side
from host.sweeping.sampler import bytes_needed, most_bytes, work_of
from host.workspace import Series
from host.workspace.trials import NETWORK, PACK, Trial
from predictor import Graph
from predictor.operators import family

Groups = Sequence[Sequence[Graph]]  # a pack's graphs, in the groups that stay together if it has to be halved

_COMMON_SHARE = 0.001  # of real models' time, from which a family gets packs to itself
_RARE_FAMILIES, _RARE_COPIES, _COMMON_COPIES, _CHAIN_COPIES = 20, 2, 8, 24  # in one pack
_MOST_NETWORK_WORK, _MOST_KERNEL_WORK = 6e9, 4e8
_KERNELS_IN_MEMORY = 20
_MOST_TRIES = 200
_GIVE_UP_AFTER = 3  # failures of a precision's networks, with no success


class PackedModels:
    """Makes up the next model. However early the budget ends, what was measured is a fair mix."""

    def __init__(
        self, backend: Backend, precisions: Collection[str], series: Series, memory_bytes: int, seed: int
    ) -> None:
        self._backend, self._draw, self._most_bytes = backend, Draw(seed), most_bytes(memory_bytes)
        self._network_shares = backend.network_shares(precisions)
        self._timed, self._failed = Counter(series.counts(NETWORK)), Counter[str]()
        # A model cannot hold the same variable twice, and few compilers take one at all.
        families = [each for each in backend.families(precisions) if "VARIABLE" not in each.name]
        least_share = min(_COMMON_SHARE, max(each.share for each in families))
        self._common = {each: each.share**0.5 for each in families if each.share >= least_share}
        earlier = (trial for role in (NETWORK, PACK) for trial in series.trials(role))
        seen = {family(node.op) for trial in earlier for node in trial.graphs[0].nodes}
        # An operator's precisions go together, so that a slow pack has few operators to blame.
        families.sort(key=lambda each: (-each.entry.share, each.entry.operator))
        self._unseen = deque(each for each in families if each.name not in seen)
        self._halves: deque[Groups] = deque()
        self._groups: dict[int, Groups] = {}  # of the packs under way, by their trials' identities
        self._chains = deque(each.graphs for each in kinds_of_chain(backend).values())
        # Half of the models are networks. The others show each family and each kind of chain once, and then the
        # common families again and again.
        packs = (
            self._unseen_families,
            self._chain,
            self._common_family,
            self._unseen_families,
            self._chain,
            self._retry,
        )
        turns = [turn for pack in packs for turn in (self._network, pack)]
        first = (partial(self._pack, [[graph]]) for graph in (idle_graph(), views_graph(_CHAIN_COPIES)))
        self._turns: Iterator[Callable[[], Trial]] = itertools.chain(first, itertools.cycle(turns))

    def next(self) -> Trial | None:
        return next(self._turns)() if self._network_shares else None

    def learn(self, trial: Trial) -> None:
        """A trial with no round was refused, and one operator that the compiler lacks must not cost the others."""
        groups = self._groups.pop(id(trial), ())
        (self._timed if trial.rounds else self._failed)[trial.source] += 1
        if not trial.rounds and len(groups) > 1:
            self._halves += [groups[: len(groups) // 2], groups[len(groups) // 2 :]]
        elif self._failed[trial.source] >= _GIVE_UP_AFTER and not self._timed[trial.source]:
            self._network_shares.pop(trial.source, None)

    def _network(self) -> Trial:
        precision = self._draw.pick(self._network_shares)
        networks = (self._backend.network(self._draw, precision) for _ in range(_MOST_TRIES))
        return Trial(NETWORK, precision, tuple(self._large(networks, 1, self._most_bytes, _MOST_NETWORK_WORK)))

    def _unseen_families(self) -> Trial:
        taken = [self._unseen.popleft() for _ in range(min(_RARE_FAMILIES, len(self._unseen)))]
        return self._pack([self._kernels(each, _RARE_COPIES) for each in taken]) if taken else self._retry()

    def _chain(self) -> Trial:
        if not self._chains:
            return self._network()
        return self._pack([list(itertools.islice(itertools.cycle(self._chains.popleft()), _CHAIN_COPIES))])

    def _retry(self) -> Trial:
        return self._pack(self._halves.popleft()) if self._halves else self._common_family()

    def _common_family(self) -> Trial:
        return self._pack([self._kernels(self._draw.pick(self._common), _COMMON_COPIES)])

    def _pack(self, groups: Groups) -> Trial:
        trial = Trial(PACK, PACK, (side_by_side([graph for group in groups for graph in group]),))
        self._groups[id(trial)] = groups
        return trial

    def _kernels(self, of: Family, count: int) -> list[Graph]:
        graphs = (graphs[0] for graphs in of.samples(self._draw))
        return self._large(graphs, count, self._most_bytes / _KERNELS_IN_MEMORY, _MOST_KERNEL_WORK)

    def _large(self, graphs: Iterable[Graph], count: int, most_bytes: float, most_work: float) -> list[Graph]:
        """Accelerators are bought for large models, so ours are often the largest of several that fit the limits."""
        fitting = (each for each in graphs if bytes_needed(each) <= most_bytes and work_of(each) <= most_work)
        among = self._draw.pick({1: 2, 3: 1, 8: 1})
        return heapq.nlargest(count, itertools.islice(fitting, count * among), key=work_of)
