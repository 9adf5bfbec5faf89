"""Fusion where only whole models were timed: which kernels might vanish, and the rules for those that do."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from host.sweeping.probes import every_probe, probe_trials
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED, FusionRule
from predictor.graph import NO_ID, Graph, Operation
from predictor.operators import OPERATORS, label

Pattern = tuple[str, ...]

_PRECISIONS = ("float32", "int8", "uint8")
# Compilers treat these alike, so what one shows counts for the others.
_ALIKE = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"), "linear"),
    **dict.fromkeys(("RELU", "RELU6"), "clamp"),
}


def _operator(name: str) -> str:
    return name.rpartition("/")[0]


def _kind(name: str) -> str:
    operator = _operator(name).partition(":")[0]
    return _ALIKE.get(operator, operator)


class Chain(NamedTuple):
    """Its last member may vanish or, if it `keeps` that one, its first."""

    pattern: Pattern
    keeps: int = 0

    @property
    def kind(self) -> str:
        if len(self.pattern) > 2:
            return "a second step into linear"
        vanishing, kept = _kind(self.pattern[1 - self.keeps]), _kind(self.pattern[self.keeps])
        return f"{vanishing} {'before' if self.keeps else 'into'} {'linear' if kept == 'linear' else 'other'}"

    @property
    def effects(self) -> tuple[tuple, ...]:
        """The parameters that decide it, from the most widely shared to its own."""
        operators = ("linear", *map(_kind, self.pattern[1:])) if len(self.pattern) > 2 else map(_operator, self.pattern)
        return ("fusion kind", self.kind), ("fusion pair", *operators), ("fusion", *self.pattern)


def chain_probes(precisions: Collection[str]) -> Iterator[tuple[Chain, Graph]]:
    """In every main precision, since a chain more costs nothing in a pack."""
    plain = [probe for probe in every_probe() if probe.form == "chain" and len(probe.steps) <= 3]
    probes = [replace(probe, precisions=tuple(dict.fromkeys((*probe.precisions, *_PRECISIONS)))) for probe in plain]
    for trial in probe_trials(precisions, probes):
        pattern, keeps, _ = json.loads(trial.source)
        if len(pattern) <= 3:  # converting adds operators where there is no integer kernel
            yield Chain(tuple(pattern), keeps), trial.graphs[0]


@cache
def _probed() -> dict[Pattern, int]:
    pairs = (chain for chain, _ in chain_probes(["float32"]) if len(chain.pattern) == 2)
    return {tuple(map(_operator, chain.pattern)): chain.keeps for chain in pairs}


def _is_epilogue(before: Operation, op: Operation) -> bool:
    row = OPERATORS.get(op.type)
    same_shape = len(op.outputs) == 1 and op.outputs[0].shape == before.outputs[0].shape
    return same_shape and row is not None and not row.weights and not row.keeps_scale and "window" not in op.options


def candidates(graph: Graph, fused: Collection[Pattern]) -> dict[int, Chain]:
    """The nodes that might vanish, by index: in a pair that is probed, or as a linear layer's epilogue.

    A second step of an epilogue is one only if both steps are `fused` with that layer on their own.
    """
    readers: dict[int, list[int]] = {value: [NO_ID] for value in graph.outputs}
    for index, node in enumerate(graph.nodes):
        for value in node.inputs:
            readers.setdefault(value, []).append(index)
    found: dict[int, Chain] = {}
    for index, (op, _, outputs, _) in enumerate(graph.nodes):
        following = [reader for value in outputs for reader in readers.get(value, ())]
        if len(following) != 1 or following[0] == NO_ID:
            continue
        after, own = graph.nodes[following[0]].op, found.get(index)
        pair = label(op), label(after)
        keeps = _probed().get(tuple(map(_operator, pair)))
        if own and len(own.pattern) == 2 and own.pattern in fused:
            if (own.pattern[0], pair[1]) in fused and len(op.inputs) > 1:
                found.setdefault(following[0], Chain((*own.pattern, pair[1])))
        elif keeps:
            found.setdefault(index, Chain(pair, keeps))
        elif _kind(pair[0]) == "linear" and (keeps == 0 or _is_epilogue(op, after)):
            found[following[0]] = Chain(pair)
        elif keeps == 0:
            found.setdefault(following[0], Chain(pair))
    return found


def rules_of(seen: Iterable[Chain], saving: Callable[[Chain], tuple[float, float]]) -> tuple[FusionRule, ...]:
    """`saving` is the share that vanishes, with its standard error. What was never seen goes by its like."""

    def rule(chain: Chain) -> FusionRule:
        share, error = saving(chain)
        verdict = FUSED if share - error / 2 > 0.5 else NOT_FUSED if share + error / 2 < 0.5 else UNDECIDED
        return FusionRule(*chain, verdict=verdict, saving=tuple(round(share + side * error, 2) for side in (-1, 0, 1)))

    def precision(name: str) -> str:
        return name.rpartition("/")[2].replace("dynamic", "float32")

    chains = set(seen)
    pairs = [chain.pattern for chain in chains if len(chain.pattern) == 2 and not chain.keeps]
    heads = {head for head, _ in pairs if _kind(head) == "linear"}
    tails = {tail for head, tail in pairs if head in heads}
    alike = {Chain((head, tail)) for head in heads for tail in tails if precision(head) == precision(tail)}
    rules = {chain: rule(chain) for chain in {*chains, *alike} if len(chain.pattern) == 2}
    fused = [chain.pattern for chain in alike if rules[chain].verdict == FUSED]
    steps = {_kind(chain.pattern[1]) for chain in chains if len(chain.pattern) > 2}
    for head, first in (pair for pair in fused if _kind(pair[1]) in steps):
        longer = (Chain((head, first, second)) for other, second in fused if other == head)
        rules.update((chain, rule(chain)) for chain in longer)
    kept = (each for chain, each in rules.items() if chain in chains or each.verdict == FUSED)
    return tuple(sorted(kept, key=lambda each: (each.pattern[0].rpartition("/")[2], each.pattern)))
