"""Fusion where only whole models were timed: which kernels might vanish, and the rules for those that do."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from host.sweeping.probes import every_probe, probe_trials
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED, FusionRule
from predictor.graph import NO_ID, Graph
from predictor.operators import label

Pattern = tuple[str, ...]

_PRECISIONS = ("float32", "int8", "uint8")
# Compilers treat these alike, so what one shows counts for the others.
_ALIKE = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"), "linear"),
    **dict.fromkeys(("RELU", "RELU6"), "clamp"),
}


class Chain(NamedTuple):
    pattern: Pattern
    keeps: int
    graph: Graph

    @property
    def operators(self) -> Pattern:
        return tuple(name.rpartition("/")[0] for name in self.pattern)

    @property
    def kind(self) -> str:
        """What would vanish, and whether into a linear layer."""
        names = [_ALIKE.get(name, name) for name in self.operators]
        return f"{names[-1 if self.keeps == 0 else 0]} into {'linear' if names[self.keeps] == 'linear' else 'other'}"


def chain_probes(precisions: Collection[str], longest: int = 2) -> list[Chain]:
    """In every main precision, since a chain more costs nothing in a pack."""
    plain = [probe for probe in every_probe() if probe.form == "chain" and len(probe.steps) <= longest]
    probes = [replace(probe, precisions=tuple({*probe.precisions, *_PRECISIONS})) for probe in plain]
    chains = []
    for trial in probe_trials(precisions, probes):
        pattern, keeps, _ = json.loads(trial.source)
        if len(pattern) <= longest:  # converting adds operators where there is no integer kernel
            chains.append(Chain(tuple(pattern), keeps, trial.graphs[0]))
    return sorted(chains, key=lambda chain: (chain.kind.endswith("other"), chain.pattern[0].endswith("uint8")))


def candidates(graph: Graph, pairs: Mapping[Pattern, Chain]) -> dict[int, Chain]:
    """The nodes that would vanish if a pair were fused, by index."""
    readers: dict[int, list[int]] = {value: [NO_ID] for value in graph.outputs}
    for index, node in enumerate(graph.nodes):
        for value in node.inputs:
            readers.setdefault(value, []).append(index)
    found: dict[int, Chain] = {}
    for index, node in enumerate(graph.nodes):
        following = [reader for value in node.outputs for reader in readers.get(value, ())]
        if len(following) == 1 and following[0] != NO_ID:
            chain = pairs.get((label(node.op), label(graph.nodes[following[0]].op)))
            if chain:
                found.setdefault(index if chain.keeps else following[0], chain)
    return found


def rules_of(chains: Sequence[Chain], savings: Mapping[Pattern, tuple[float, float]]) -> tuple[FusionRule, ...]:
    """`savings` holds each pair's share saved, with its standard error. A longer chain needs each of its links."""
    rules = {}
    for chain in chains:
        if chain.pattern in savings:
            share, error = savings[chain.pattern]
            verdict = FUSED if share - error > 0.5 else NOT_FUSED if share + error < 0.5 else UNDECIDED
            interval = tuple(round(share + side * error, 2) for side in (-1, 0, 1))
            rules[chain.pattern] = FusionRule(chain.pattern, chain.keeps, verdict=verdict, saving=interval)
    fused = {pattern for pattern, rule in rules.items() if rule.verdict == FUSED and rule.keeps == 0}
    for chain in chains:
        if len(chain.pattern) > 2 and fused.issuperset(itertools.pairwise(chain.pattern)):
            rules[chain.pattern] = FusionRule(chain.pattern, chain.keeps, verdict=FUSED)
    return tuple(sorted(rules.values(), key=lambda rule: (rule.pattern[0].rpartition("/")[2], rule.pattern)))
