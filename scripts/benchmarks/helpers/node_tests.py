"""The ONNX standard's own tests of single operators, as models to read and as models to time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

# A case is enlarged until its first input has this many values, or any of its tensors the second number.
REALISTIC_SIZE, _MOST_VALUES = 60_000, 2_000_000
_LONGEST_SIDE = 256  # past it, an axis of an image or a matrix grows no further
_STEM_DEPTH, _STEM_WIDTH = 8, 16
_OF_POSITIVE_VALUES = ("Log", "Sqrt", "Pow", "ReduceLogSum", "Bernoulli", "NonMaxSuppression")
_WITH_WEIGHTS = ("Conv", "Gemm", "LSTM", "GRU", "RNN", "Norm", "PRelu")  # parts of names


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]

    @property
    def operator(self) -> str:
        return self.model.graph.node[0].op_type


def results_of(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[Any] | None:
    """None if ONNX Runtime does not run it."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    except Exception:  # its errors have no common base
        return None


def runnable_cases() -> Iterator[tuple[Case, list[Any]]]:
    """Those that ONNX Runtime runs, each with the results that the standard expects."""
    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    for each in found:
        given = (np.asarray(value) if isinstance(value, np.generic) else value for value in each.data_sets[0][0])
        case = Case(each.name, each.model, dict(zip((info.name for info in each.model.graph.input), given)))
        if results_of(case.model, case.inputs) is not None:
            expected = each.data_sets[0][1]
            yield case, [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in expected]


def with_constants(case: Case, fed: set[str]) -> onnx.ModelProto:
    """The case's model with every other input as a constant, and no shape given for any output."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, declared = model.graph, {info.name: info for info in case.model.graph.input}
    del graph.input[:], graph.value_info[:]
    for name, values in case.inputs.items():
        if not isinstance(values, np.ndarray):
            graph.input.append(declared[name])
        elif name in fed:
            graph.input.append(
                helper.make_tensor_value_info(name, declared[name].type.tensor_type.elem_type, values.shape)
            )
        else:
            graph.initializer.append(numpy_helper.from_array(values, name))
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return model


def in_single_precision(case: Case) -> Case:
    """Many tests happen to be written in float64, which no convolution gives."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info in (*model.graph.input, *model.graph.output):
        if info.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    inputs = {name: each.astype(np.float32) if each.dtype == np.float64 else each for name, each in case.inputs.items()}
    return Case(case.name, model, inputs) if results_of(model, inputs) is not None else case


def _doubled(case: Case, axis: int) -> Iterator[Case]:
    """With the first input twice as long there: with the inputs that match it in one of several ways, or alone."""
    first, rank = next(iter(case.inputs.values())), next(iter(case.inputs.values())).ndim
    ways = (
        lambda values, own: values.shape == first.shape and own == axis,
        lambda values, own: values.ndim - own == rank - axis and values.shape[own] == first.shape[axis],
        lambda values, own: values.shape[own] == first.shape[axis] > 1,
        lambda values, own: values.ndim > 1 and own == axis and values.shape[own] == first.shape[axis],
        lambda values, own: values is first and own == axis,
    )
    for matches in ways:
        times = {name: [1 + matches(each, own) for own in range(each.ndim)] for name, each in case.inputs.items()}
        if max(next(iter(times.values()))) > 1:
            yield case._replace(inputs={name: np.tile(each, times[name]) for name, each in case.inputs.items()})


def _runs_and_fits(case: Case) -> bool:
    results = results_of(with_constants(case, {*case.inputs}), case.inputs)
    return results is not None and all(
        getattr(each, "size", 0) <= _MOST_VALUES for each in (*results, *case.inputs.values())
    )


def enlarged(case: Case) -> Case:
    """Keeps doubling the shortest axis that ONNX Runtime lets grow. A batch grows only if nothing else does."""
    stuck: set[int] = set()
    while (first := next(iter(case.inputs.values()))).size < REALISTIC_SIZE and len(stuck) < first.ndim:

        def order(axis: int) -> tuple:
            return (axis == 0 and first.ndim > 2) or first.shape[axis] > _LONGEST_SIDE, first.shape[axis]

        axis = min(set(range(first.ndim)) - stuck, key=order)
        larger = next(filter(_runs_and_fits, _doubled(case, axis)), None)
        if larger is None or not first.size:
            stuck.add(axis)
        case = larger or case
    return case


def after_a_convolution(case: Case) -> onnx.ModelProto:
    """A convolution makes the first input. Other activations are fed, and weights, axes and indices are constants."""
    (name, first), *others = case.inputs.items()
    has_weights = any(part in case.operator for part in _WITH_WEIGHTS)
    fed = {each for each, values in others if values.dtype == np.float32 and values.size > 1024 and not has_weights}
    model = with_constants(case._replace(inputs=dict(others)), fed)
    for opset in model.opset_import:  # before version 5, a Reshape took other operands
        opset.version = max(opset.version, 5) if opset.domain == "" else opset.version
    is_image = first.ndim == 4
    pixels = math.ceil(first.size / _STEM_WIDTH)
    width = max(each for each in range(1, math.isqrt(pixels) + 1) if pixels % each == 0)
    batch, channels, *space = first.shape if is_image else (1, _STEM_WIDTH, pixels // width, width)
    least = 0 if case.operator in _OF_POSITIVE_VALUES or first.dtype != np.float32 else -1
    weights = np.random.default_rng(0).uniform(least, 1, (channels, _STEM_DEPTH, 1, 1)).astype(np.float32) / _STEM_DEPTH
    steps: list[tuple[str, list[Any], dict[str, Any]]] = [("Conv", [weights], {})]
    if batch * channels * math.prod(space) != first.size:
        steps += [("Reshape", [[-1]], {}), ("Slice", [[0], [first.size]], {})]
    if not is_image:
        steps.append(("Reshape", [first.shape], {}))
    if first.dtype != np.float32:
        steps.append(("Cast", [], {"to": helper.np_dtype_to_tensor_dtype(first.dtype)}))
    for index, (type, constants, attributes) in enumerate(steps):
        names = [f"stem{index}.{position}" for position in range(len(constants))]
        model.graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, constants), names))
        result = name if index == len(steps) - 1 else f"stem{index + 1}"
        model.graph.node.insert(index, helper.make_node(type, [f"stem{index}", *names], [result], **attributes))
    model.graph.input.append(
        helper.make_tensor_value_info("stem0", onnx.TensorProto.FLOAT, (batch, _STEM_DEPTH, *space))
    )
    return model
