"""Holds the shapes that lathost's ONNX reader works out to those in the standard's tests."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from predictor import ModelError, read_model
from scripts.benchmarks.helpers.node_tests import Case, with_constants

AGREES, IS_LARGER, DIFFERS, REFUSED = "agrees", "an upper bound", "differs", "refused"
# lathost takes every value to pass their tests.
_SIZED_BY_VALUES = ("NonZero", "NonMaxSuppression", "Unique", "Compress")


def _watched(model: onnx.ModelProto) -> bytes:
    """In place of each output, a computed tensor that is one longer along every axis.

    A reader drops an output that is constant or has no values.
    """
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("watcher", onnx.TensorProto.FLOAT, ()))
    graph.initializer.append(numpy_helper.from_array(np.int64([1]), "one"))
    for output in graph.output:
        name = output.name
        graph.node.append(helper.make_node("Shape", [name], [f"{name}.shape"]))
        graph.node.append(helper.make_node("Add", [f"{name}.shape", "one"], [f"{name}.larger"]))
        graph.node.append(helper.make_node("ConstantOfShape", [f"{name}.larger"], [f"{name}.zeros"]))
        graph.node.append(helper.make_node("Sub", [f"{name}.zeros", "watcher"], [f"{name}.seen"]))
        output.name = f"{name}.seen"
    return model.SerializeToString()


def verdict(case: Case, results: list[Any]) -> tuple[str, str]:
    """One of the four above, and what was read. The first input is fed, unless it has to be known."""
    problem = ""
    for fed in (set(list(case.inputs)[:1]), set()):
        try:
            # Early exporters wrote 0 for an open dimension, so a real one has to be given.
            empty = {name: np.shape(case.inputs[name]) for name in fed if getattr(case.inputs[name], "size", 1) == 0}
            graph = read_model(_watched(with_constants(case, fed)), empty)
        except ModelError as error:
            problem = problem or str(error).splitlines()[0]
            continue
        tensors = dict(graph.tensors())
        ours = [tuple(size - 1 for size in tensors[value].shape) for value in graph.outputs]
        theirs = [np.shape(each) for each in results]
        if ours == theirs:
            return AGREES, ""
        is_bound = case.operator in _SIZED_BY_VALUES and all(
            np.all(np.greater_equal(*pair)) for pair in zip(ours, theirs)
        )
        return IS_LARGER if is_bound else DIFFERS, f"{ours} for {theirs}"
    return REFUSED, problem
