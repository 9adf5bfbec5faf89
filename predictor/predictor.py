"""The predictor: a target's fusion rules and latency models, applied to graphs."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Iterable, Mapping, Optional, Sequence, Tuple, Union

import numpy as np

from .context import Context
from .costing import Kernels
from .errors import ModelError, PredictorFileError, UnmeasuredError
from .fusion import FusionRule, Splitter
from .graph import Graph
from .latency import KernelModel
from .precision import convert
from .prediction import Prediction
from .readers import ModelSource, Shapes, read_model, source_name
from .storage import parse_predictor, predictor_text, read_predictor_file
from .target import Target

Model = Union[ModelSource, Graph]

# Graphs costed in one go: enough to share the work on equal layers, few enough to keep memory flat.
_CHUNK = 2048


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
        return self.predict_many([model], shapes=shapes, signature=signature, precision=precision, partial=partial)[0]

    def predict_many(
        self,
        models: Iterable[Model],
        *,
        shapes: Shapes = None,
        signature: Optional[str] = None,
        precision: Optional[str] = None,
        partial: bool = False,
    ) -> list[Prediction]:
        """As `predict` for each model, but far quicker where they have layers in common."""
        predictions: list[Prediction] = []
        remaining = iter(models)
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            graphs = [self._graph(model, shapes, signature, precision) for model in chunk]
            for model, prediction in zip(chunk, self._predict(graphs)):
                if prediction.unmeasured and not partial:
                    raise UnmeasuredError(self._unmeasured_message(model, prediction.unmeasured))
                predictions.append(prediction)
        return predictions

    def _graph(self, model: Model, shapes: Shapes, signature: Optional[str], precision: Optional[str]) -> Graph:
        if not isinstance(model, Graph):
            model = read_model(model, shapes, signature)
        elif shapes or signature:
            raise ModelError("a graph's shapes are fixed\n  Give shapes and a signature with a model file only.")
        return convert(model, precision) if precision else model

    def _predict(self, graphs: Sequence[Graph]) -> list[Prediction]:
        kernels = Kernels(graphs, self.splitter)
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
            names = np.array(kernels.families, object)[kernels.family_index()]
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

    def _unmeasured_message(self, model: Model, unmeasured: Mapping[str, int]) -> str:
        name = source_name(model)
        listed = ", ".join(
            family.replace("/", " in ") + (f" (x{count})" if count > 1 else "") for family, count in unmeasured.items()
        )
        count = f"{len(unmeasured)} operator{'s' * (len(unmeasured) > 1)}"
        file = name if isinstance(model, (str, os.PathLike)) else "MODEL"
        output = self.source if self.source.endswith(".json") else "PREDICTOR"
        return (
            f"{name} uses {count} that {self.source} has not measured: {listed}\n"
            f"  Measure them (about 10 s): lathost sweep -o {output} --for {file}"
        )
