"""Splits a graph into the kernels that a runtime really runs, by its fusion rules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Optional, Tuple

from .graph import NO_ID, Graph
from .operators import ONCE_ONLY, label

FUSED, NOT_FUSED, UNDECIDED = VERDICTS = ("fused", "not fused", "undecided")
FORMS = ("chain", "shared", "option", "gated")  # the loader refuses any other


@dataclass(frozen=True)
class FusionRule:
    """A chain of operators, each reading the one before, with what timing it showed."""

    pattern: Tuple[str, ...]  # labels, such as CONV_2D/float32
    keeps: int  # the member whose time remains when the chain is fused
    # `chain`; `shared`: the first member has a second reader; `option`: the second is the first's own option;
    # `gated`: the last member also reads the first one's input, as in x * sigmoid(x).
    form: str = "chain"
    verdict: str = UNDECIDED
    alone_ms: Tuple[float, ...] = ()
    together_ms: float = 0.0
    saving: Tuple[float, ...] = ()  # low, median and high, as shares of the time of the members that would vanish
    rounds: int = 0


@dataclass
class _Step:
    next: dict[str, _Step] = field(default_factory=dict)
    keeps: Optional[int] = None  # set where a fused pattern ends
    forms: set[str] = field(default_factory=set)


class Splitter:
    def __init__(self, rules: Iterable[FusionRule]) -> None:
        self._first: dict[str, _Step] = {}
        for rule in rules:
            if rule.verdict == FUSED and rule.form != "option":
                step = _Step(self._first)
                for name in rule.pattern:
                    step = step.next.setdefault(name, _Step())
                step.keeps = rule.keeps
                step.forms.add(rule.form)
        self._once_only = {f"{name}/{dtype}" for name in ONCE_ONLY for dtype in ("none", "resource")}

    def absorbed(self, graph: Graph) -> dict[int, Optional[int]]:
        """The nodes that are no kernel of their own, by index, each with the node that does its work, if any."""
        labels = [node.op.label or label(node.op) for node in graph.nodes]
        present = set(labels)
        heads = {name for name in present & self._first.keys() if not present.isdisjoint(self._first[name].next)}
        owners: dict[int, Optional[int]] = {}
        if not present.isdisjoint(self._once_only):
            owners.update((index, None) for index, name in enumerate(labels) if name in self._once_only)
        if not heads:
            return owners
        readers = graph.readers()
        for index, name in enumerate(labels):
            if name in heads and index not in owners:
                members, keeps = self._longest_match(graph, labels, readers, owners, index)
                owners.update((member, members[keeps]) for member in members if member != members[keeps])
        for index, owner in owners.items():
            while owner in owners and owner is not None:
                owners[index] = owner = owners[owner]
        return owners

    def _longest_match(
        self, graph: Graph, labels: list[str], readers: dict[int, list[int]], taken: dict[int, Optional[int]], head: int
    ) -> tuple[list[int], int]:
        chain, step = [head], self._first[labels[head]]
        best = [head], 0
        while len(graph.nodes[chain[-1]].outputs) == 1:
            following = readers.get(graph.nodes[chain[-1]].outputs[0], [])
            for reader in following:
                after = step.next.get(labels[reader]) if reader != NO_ID and reader not in taken else None
                if after is not None and ("shared" in after.forms or len(following) == 1):
                    break
            else:
                break
            assert after is not None
            chain, step = [*chain, reader], after
            if step.keeps is not None and (step.forms != {"gated"} or _is_gated(graph, chain)):
                best = chain, step.keeps
        return best


def _is_gated(graph: Graph, chain: list[int]) -> bool:
    return not ({*graph.nodes[chain[0]].inputs} - {NO_ID}).isdisjoint(graph.nodes[chain[-1]].inputs)
