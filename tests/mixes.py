"""Tuning problems with known answers, for the tuner's tests and its benchmark."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tflite

from host.sweeping.sweep import sweep
from host.tuning.judge import Data, Split
from host.tuning.search import Budget
from host.tuning.tune import start_search
from host.workspace import open_database
from predictor import Network
from tests.simulated import SimulatedDevice, bench_of, graph_ms
from tests.trained import model_file

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
QUICK_INT8 = partial(graph_ms, speedups={"int8": 3.0})


def quick_int8_predictor():
    """From a sweep of a simulated device on which int8 arithmetic is three times as fast as float."""
    with tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as connection:
        return sweep(bench_of(SimulatedDevice(QUICK_INT8), connection), 20, ("float32", "dynamic", "int8"))


def convolutions(widths, seed=0, side=12):
    net = Network()
    x = net.input(1, side, side, 16)
    for position, width in enumerate(widths, 1):
        x = net.conv(x, width, 3, activation="relu" if position < len(widths) else None)
    return model_file(net.graph(x), seed)


def inputs(count, seed=0, side=12, outlier=1.0):
    """With an `outlier`, one value of each sample is that much larger, which int8 at the input takes badly."""
    values = np.random.default_rng(seed).normal(size=(count, side, side, 16)).astype("float32")
    values[:, 0, 0, 0] *= outlier
    return values


def split_of(values):
    samples = [{"input0": each[None]} for each in values]
    return Split(*(Data(samples[part::3], None) for part in range(3)))


def gaps_to_the_best(model, split, predictor, host, shares, goal="latency"):
    """For budgets that are these shares of all-int8's error: how much worse the search is than trying every mix."""
    every = start_search(model, split, predictor, host)
    for mix in itertools.product(*every.options()):
        every.attempt(mix)
    worst = max(trial.error.bound for trial in every.trials.values())
    for share in shares:
        budget, search = Budget(worst * share, goal=goal), start_search(model, split, predictor, host)
        search.run(budget)
        found, best = (each.within(budget)[0].cost(goal) for each in (search, every))
        yield found / best - 1, len(search.trials), len(every.trials)


def precisions_in(data):
    """Each weighted operator's precision, read with the schema alone."""
    model = tflite.Model.GetRootAs(data, 0)
    graph, kinds = model.Subgraphs(0), tflite.TensorType
    operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]
    sources = {op.Outputs(0): op.Inputs(0) for op in operators}
    found = []
    for op in operators:
        code = model.OperatorCodes(op.OpcodeIndex())
        if tflite.opcode2name(max(code.BuiltinCode(), code.DeprecatedBuiltinCode())) in WEIGHTED:
            stored = sources.get(op.Inputs(1), op.Inputs(1))
            types = graph.Tensors(op.Inputs(0)).Type(), graph.Tensors(stored).Type()
            names = {kinds.FLOAT32: "float32", kinds.FLOAT16: "float16", kinds.INT8: "dynamic"}
            found.append("int8" if types == (kinds.INT8, kinds.INT8) else names[types[1]])
    return found


def claimed_precisions(described):
    return [layer["precision"] for layer in described["layers"] if layer["operator"] in WEIGHTED]


def outputs_of(path, values):
    """From LiteRT itself, by output name."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=Path(path).read_bytes(), num_threads=1)
    interpreter.allocate_tensors()
    found = {each["name"]: [] for each in interpreter.get_output_details()}
    for sample in values:
        interpreter.reset_all_variables()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample[None])
        interpreter.invoke()
        for each in interpreter.get_output_details():
            found[each["name"]].append(interpreter.get_tensor(each["index"]))
    return {name: np.concatenate(parts) for name, parts in found.items()}


def relative_error(actual, expected):
    assert list(actual) == list(expected)
    return max(np.abs(actual[name] - expected[name]).mean() / np.abs(expected[name]).mean() for name in expected)
