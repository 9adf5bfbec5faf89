"""The predictor: a target's fusion rules and latency models, applied to graphs."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Iterable, Mapping, Optional, Sequence, Tuple, Union

import numpy as np

from .advice import Asked, unmeasured_error
from .context import Context
from .costing import Kernels
from .errors import ModelError, PredictorFileError
from .forms import RIVALS, FormHint, form_hint, stored_precisions
from .fusion import FusionRule, Splitter
from .graph import Graph
from .hints import Hint, hints_for
from .latency import KernelModel
from .lowering import Lowering, lowering_for
from .prediction import Prediction
from .readers import (
    ModelSource,
    ReadModel,
    Shapes,
    read_with_format,
    source_name,
)
from .resolve import MISFITS
from .storage import parse_predictor, predictor_text, read_predictor_file
from .target import Target

UNTIMEABLE = "untimeable"  # a key of the evidence
Model = Union[ModelSource, Graph]
_SOURCES = (str, os.PathLike, bytes, bytearray, memoryview)

# Graphs costed in one go: enough to share the work on equal layers, few enough to keep memory flat.
_CHUNK = 2048
# Constants up to this size may be shapes, axes or margins, which a kernel's time depends on.
_SMALL_BYTES = 1024


def let_go_of_file(graph: Graph) -> None:
    """Every view of a mapped file holds a descriptor, of which a process may have as few as 256."""
    ops = [node.op for node in graph.nodes]
    for op in ops:
        op.native = op.native and {}
        ops += [node.op for inner in op.options.values() if isinstance(inner, Graph) for node in inner.nodes]
        for values in (tensor.constant for tensor in op.inputs if tensor is not None and tensor.constant):
            if values.data is not None:
                kept = values.sparsity is not None or memoryview(values.data).nbytes <= _SMALL_BYTES
                values.data = bytes(values.data) if kept else None
            values.sparsity = values.sparsity and True
            if values.origin is not None:
                ops.append(values.origin)


@dataclass(frozen=True)
class Predictor:
    target: Target
    kernels: Mapping[str, KernelModel]  # by family
    fusions: Tuple[FusionRule, ...] = ()
    context: Context = field(default_factory=Context)
    hot_slowdown: Optional[float] = None  # time when hot over time when cool
    # How it was measured and how well it did on held-out samples. For people: no prediction depends on it.
    evidence: Mapping[str, Any] = field(default_factory=dict)
    source: str = field(default="the predictor", compare=False)  # what messages call it

    @classmethod
    def load(cls, path: Union[str, os.PathLike[str]]) -> Predictor:
        """Raises PredictorFileError. Nothing in the file is executed."""
        return cls.from_json(read_predictor_file(path), os.fspath(path))

    @classmethod
    def from_json(cls, text: Union[str, bytes], source: str = "the predictor") -> Predictor:
        return cls(**parse_predictor(text, source), source=source)

    def to_json(self) -> str:
        return predictor_text(self)

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.fusions)

    @cached_property
    def lower(self) -> Lowering:
        swept = {name for name, model in self.kernels.items() if not model.corrected_only}
        return lowering_for(self.target, self.fusions, swept)

    def noted(self, *path: str) -> Any:
        """What the evidence has under these keys, or None. A file's evidence may hold anything."""
        found: Any = self.evidence
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def noted_amount(self, *path: str) -> Optional[float]:
        found = self.noted(*path)
        return found if type(found) in (int, float) and found >= 0 else None

    @property
    def call_ms(self) -> float:
        """What a call that does nothing took in the sweep."""
        return self.noted_amount("call_ms") or self.context.invoke_ms

    @property
    def untimeable(self) -> Mapping[str, str]:
        """The families that `sweep --for` has tried to time and could not, each with the reason."""
        noted = self.evidence.get(UNTIMEABLE)
        return {name: str(reason) for name, reason in noted.items()} if isinstance(noted, dict) else {}

    def predict(
        self,
        model: Model,
        *,
        shapes: Shapes = None,
        signature: Optional[str] = None,
        precision: Optional[str] = None,
        partial: bool = False,
    ) -> Prediction:
        """Predicts a model given as a path, as bytes or as a graph.

        `shapes` sets a file's inputs by name and `signature` picks its entry point. `precision` asks what a float
        model would take if it were converted. An operator that was never measured raises UnmeasuredError, unless
        `partial` asks for a lower bound without it.
        """
        asked = Asked(shapes, signature, precision)
        return self._checked([model], [self._read(model, *asked)], asked, partial)[0]

    def predict_many(
        self,
        models: Iterable[Model],
        *,
        shapes: Shapes = None,
        signature: Optional[str] = None,
        precision: Optional[str] = None,
        partial: bool = False,
    ) -> list[Prediction]:
        """As `predict` for each model, but far quicker where they have layers in common.

        The graphs of files keep no weights, so that any number of files can be predicted with none left open.
        """
        if isinstance(models, (Graph, *_SOURCES)) or not isinstance(models, Iterable):
            raise ModelError("predict_many takes several models, such as a list\n  For one, call predict.")
        predictions: list[Prediction] = []
        remaining = iter(models)
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            read = []
            for model in chunk:
                read.append(self._read(model, shapes, signature, precision))
                if not isinstance(model, Graph):
                    let_go_of_file(read[-1].graph)
            predictions += self._checked(chunk, read, Asked(shapes, signature, precision), partial)
        return predictions

    def hints(self, prediction: Prediction) -> list[Hint]:
        """Widths in the predicted model that sit badly on this target's tiles, the largest saving first."""
        return hints_for(prediction, self.kernels, self.target.channel_block)

    def form_hint(
        self, model: Model, *, shapes: Shapes = None, signature: Optional[str] = None, precision: Optional[str] = None
    ) -> Optional[FormHint]:
        """For a model that is quantised, or asked about as if it were: the precision to use, if that is much faster."""
        graph = model if isinstance(model, Graph) else read_with_format(model, shapes, signature).graph
        rivals = RIVALS.get(self.target.model_format, ())
        return form_hint(graph, precision, rivals, lambda each, asked: self._predict([self.lower(each, asked)])[0])

    def _read(self, model: Model, shapes: Shapes, signature: Optional[str], precision: Optional[str]) -> ReadModel:
        """With its graph as the target's runtime runs it."""
        if isinstance(model, Graph):
            if shapes or signature:
                raise ModelError("a graph's shapes are fixed\n  Give shapes and a signature with a model file only.")
            return ReadModel(self.lower(model, precision or "float32"), self.target.model_format)
        if not isinstance(model, _SOURCES):
            next_step = "Give a path, a file's bytes, or what a Network's graph(output) returns."
            raise ModelError(f"a {type(model).__name__} is not a model\n  {next_step}")
        graph, found = read_with_format(model, shapes, signature)
        quantised = stored_precisions(graph) if precision else []
        if quantised and precision not in quantised:
            cause = f"is already quantised ({', '.join(quantised)}), so it cannot be made {precision}"
            raise ModelError(f"{source_name(model)} {cause}\n  Give the float model.")
        return ReadModel(self.lower(graph, precision if precision and not quantised else "float32"), found)

    def _checked(
        self, models: Sequence[Model], read: Sequence[ReadModel], asked: Asked, partial: bool
    ) -> list[Prediction]:
        predictions = self._predict([each.graph for each in read])
        for index, (model, (_, found)) in enumerate(zip(models, read)):
            if found != self.target.model_format:
                predictions[index] = replace(predictions[index], converted_from=found)
            if predictions[index].unmeasured and not partial:
                raise unmeasured_error(model, asked, predictions[index], self.target, self.source, self.untimeable)
        return predictions

    def _predict(self, graphs: Sequence[Graph]) -> list[Prediction]:
        try:
            kernels = Kernels(graphs, self.splitter)
        except MISFITS as error:  # a reader has tried each operator already, but `Network.apply` takes anything
            raise ModelError(f"an operator lacks an operand or an option, or has a wrong one: {error}") from error
        try:
            modelled, spread = kernels.modelled(self.kernels)
        except KeyError as error:
            cause = f"{self.source} uses a quantity, {error}, that this lathost does not know for its operator"
            raise PredictorFileError(f"{cause}\n  Upgrade lathost, or refit: lathost fit") from error
        kernel_ms = kernels.in_context(modelled, self.context)
        missing = np.isnan(kernel_ms)
        known_ms = np.where(missing, 0, kernel_ms)
        total = np.maximum(kernels.per_graph(known_ms), max(self.context.invoke_ms, 1e-9))
        mean_spread = kernels.per_graph(known_ms * spread) / total
        widening = 1 + np.hypot(self.context.interval_base, self.context.interval_per_spread * mean_spread)
        unmeasured: list[Mapping[str, int]] = [{}] * len(graphs)
        if missing.any():
            names = np.empty(len(missing), object)
            for name, members in kernels.members().items():
                names[members] = name
            unmeasured = [Counter(names[a:b][missing[a:b]]) for a, b in zip(kernels.bounds, kernels.bounds[1:])]
        hot = self.hot_slowdown
        return [
            Prediction(ms, ms / wide, ms * wide, hot and ms * hot, left_out, graph, absorbed, kernel_ms[start:end])
            for ms, wide, left_out, graph, absorbed, start, end in zip(
                total.tolist(),
                widening.tolist(),
                unmeasured,
                graphs,
                kernels.absorbed,
                kernels.bounds,
                kernels.bounds[1:],
            )
        ]
