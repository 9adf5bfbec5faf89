"""What to time on a runtime that takes seconds to compile each model: few models, each holding many kernels.

A compiler builds every entry point of a model anew, and a delegate or a vendor's tool reports only a model's whole
time. So a compile buys one number, and it had better be one that depends on many things.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence

from host.catalog import PRECISION_SHARES, Family, families
from host.catalog.draw import Draw
from host.catalog.onnx_families import network_shares
from host.fitting.chains import chain_probes
from host.fitting.joint import Doubting, sampled
from host.measuring.jobs import idle_graph
from host.networks.stacks import random_stack
from host.sweeping.sampler import work_of
from host.workspace import Series
from host.workspace.trials import ANY_PACE, NETWORK, PACK, Trial, with_clean_rounds
from predictor.graph import NO_ID, Graph, Node, Port
from predictor.operators import family

Parts = Sequence[Sequence[Graph]]  # a pack's graphs, in the groups that stay together if it has to be halved

_RARE_EVERY = 6  # compiles
_PLANNED, _FEWEST_TO_STEER, _MOST_TO_STEER, _STEERING_STEPS = 16, 24, 400, 9
_PACK_WORTH = 0.4  # of predicting a pack well, beside a network: real models hold what generated networks lack
_COMMON_SHARE = 0.001  # of real models' time, from which a family gets packs to itself
_RARE_FAMILIES, _RARE_COPIES, _COMMON_COPIES, _CHAINS_PER_PACK = 14, 2, 8, 24
_MOST_BYTES = 160 << 20
_MOST_WORK = {NETWORK: 6e9, PACK: 4e8}  # of a network, and of one kernel in a pack
_GIVE_UP_AFTER = 3  # failures of a precision's networks, with no success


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
    """Makes up the next model. However early the budget ends, what was measured is a fair mix."""

    def __init__(self, precisions: Collection[str], series: Series, memory_bytes: int) -> None:
        self._draw = Draw(random.getrandbits(64))
        self._most_bytes = min(_MOST_BYTES, memory_bytes / 8)
        target = series.target
        shares = {**PRECISION_SHARES, "float16": 0.08}
        onnx = target.model_format == "onnx"
        self._precisions = network_shares(target, precisions) if onnx else {name: shares[name] for name in precisions}
        self._timed = [trial for role in (NETWORK, PACK) for trial in with_clean_rounds(series.trials(role), ANY_PACE)]
        self._failed: Counter[str] = Counter()
        self._retries: deque[Parts] = deque()
        self._parts: dict[int, Parts] = {}  # of the packs under way, by their trials' identities
        # A model cannot hold the same variable twice, and few compilers take one at all.
        every = sorted((f for f in families(precisions, target) if "VARIABLE" not in f.name), key=lambda f: -f.share)
        seen = {family(node.op) for trial in self._timed for node in trial.graphs[0].nodes}
        # An operator's precisions go together, so that a slow pack has few operators to blame.
        unseen = (each for each in every if each.name not in seen)
        self._rare = deque(sorted(unseen, key=lambda each: (-each.entry.share, each.entry.operator)))
        self._common = {f: f.share**0.5 for f in every if f.share >= _COMMON_SHARE or f is every[0]}
        self._operators: dict[str, list[Family]] = {}
        for each in (each for each in every if each.share >= _COMMON_SHARE / 4):
            self._operators.setdefault(each.entry.operator, []).append(each)
        kinds: dict[str, list[Graph]] = {}
        for chain, graph in chain_probes(precisions):
            kinds.setdefault(chain.kind, []).append(graph)
        self._chains = {kind: graphs * -(-_CHAINS_PER_PACK // len(graphs)) for kind, graphs in kinds.items()}
        self._doubting, self._turns = Doubting(target, _STEERING_STEPS), itertools.count()
        self._planned: deque[tuple[Trial, Parts]] = deque([(Trial(PACK, "idle", (idle_graph(),)), ())])
        if not self._timed:
            for kind in (kind for kind in self._chains if kind.endswith("linear")):
                self._planned += [(self._network(), ()), _pack([self._chains[kind]])]

    def next(self) -> Trial | None:
        if not self._precisions:
            return None
        trial, self._parts[id(trial)] = self._next_trial()
        return trial

    def learn(self, trial: Trial) -> None:
        """A trial with no round was refused, and one operator that the compiler lacks must not cost the others."""
        parts, name = self._parts.pop(id(trial)), trial.source
        if trial.rounds:
            self._timed += with_clean_rounds([trial], ANY_PACE)
        elif len(parts) > 1:
            self._retries += [parts[: len(parts) // 2], parts[len(parts) // 2 :]]
        elif trial.role == NETWORK:
            self._failed[name] += 1
            if self._failed[name] >= _GIVE_UP_AFTER and not any(each.source == name for each in self._timed):
                self._precisions.pop(name, None)
                self._planned = deque(plan for plan in self._planned if plan[0].source != name)

    def _next_trial(self) -> tuple[Trial, Parts]:
        """Every family is timed once, the most used first, between the models that tell most."""
        turn = next(self._turns)
        if turn % _RARE_EVERY == 1 and (self._rare or self._retries):
            # Retries share these turns, so a compiler that refuses much still gets all the rest.
            if self._retries and (turn % (2 * _RARE_EVERY) == 1 or not self._rare):
                return _pack(self._retries.popleft())
            taken = [self._rare.popleft() for _ in range(min(_RARE_FAMILIES, len(self._rare)))]
            return _pack([self._kernels(each, _RARE_COPIES) for each in taken])
        if not self._planned:
            self._planned += self._plan()
        return self._planned.popleft()

    def _plan(self) -> list[tuple[Trial, Parts]]:
        """The next few models: at first any, and then those of many that a rough fit says would tell most."""
        count = max(_PLANNED, len(self._timed) // 6)
        if sum(trial.role == NETWORK for trial in self._timed) < _FEWEST_TO_STEER:
            return [(self._network(), ()) for _ in range(count)]
        offered: list[tuple[Trial, Parts]] = [(self._network(), ()) for _ in range(8 * count)]
        offered += [_pack([self._kernels(self._draw.pick(self._common), _COMMON_COPIES)]) for _ in range(2 * count)]
        offered += [_pack([self._kernels(each, _RARE_COPIES) for each in alike]) for alike in self._operators.values()]
        offered += [_pack([graphs]) for graphs in self._chains.values()]
        self._doubting.fit(self._timed[-_MOST_TO_STEER:])
        models, _ = self._doubting.models_of([trial for trial, _ in offered])
        worth = [_PACK_WORTH if model.is_pack else 1.0 for model in models]
        return [offered[index] for index in self._doubting.sums.most_telling(models, worth, count)]

    def _network(self) -> Trial:
        precision = self._draw.pick(self._precisions)
        stacks = (random_stack(self._draw, precision) for _ in range(200))
        return Trial(NETWORK, precision, (self._modest(stacks, NETWORK, self._effort()),))

    def _effort(self) -> int:
        """Accelerators are bought for large models, so many of ours are the largest of several."""
        return self._draw.pick({1: 3, 3: 1, 8: 1})

    def _kernels(self, of: Family, count: int) -> list[Graph]:
        effort = self._effort()
        return [self._modest(sampled(of, self._draw), PACK, effort) for _ in range(count)]

    def _modest(self, graphs: Iterator[Graph], role: str, effort: int) -> Graph:
        """The one with the most work among the first `effort` that the device can afford."""
        most_bytes, found = self._most_bytes / (1 if role == NETWORK else 20), []
        for graph in graphs:
            ops = [node.op for node in graph.nodes]
            size = sum(t.nbytes for op in ops for t in op.inputs if t and t.constant)
            size += 3 * max(tensor.nbytes for _, tensor in graph.tensors())
            if size <= most_bytes and (work := sum(map(work_of, ops))) <= _MOST_WORK[role]:
                found.append((work, graph))
            if len(found) == effort:
                break
        return max(found, key=lambda each: each[0])[1] if found else graph


def _pack(parts: Parts) -> tuple[Trial, Parts]:
    return Trial(PACK, PACK, (side_by_side([graph for part in parts for graph in part]),)), parts
