"""A predictor whose costs can be worked out by hand, and small models for it."""

import dataclasses

from host import cli
from predictor import Network, Predictor, Target
from predictor.context import Context
from predictor.fusion import FusionRule
from predictor.latency import KernelModel, Region
from protocol import piece_bytes
from tests.files import write_model


def _model(term, ns):
    return KernelModel((term,), Region((0,), (ns,), 0.0), {}, samples=10, error=0.02)


def known_predictor(**changes):
    """Channels go in tiles of 16, int8 takes half the time, and the interval is always a tenth either way."""
    kernels = {}
    for precision, ns in (("float32", 1.0), ("int8", 0.5)):
        kernels[f"CONV_2D/{precision}"] = _model("rows filters:16 patch groups", ns)
        kernels[f"DEPTHWISE_CONV_2D/{precision}"] = _model("rows channels:16 window", ns)
        kernels[f"FULLY_CONNECTED/{precision}"] = _model("rows channels:16 depth", ns)
        for name in ("ADD", "MUL", "RELU", "MEAN", "PAD", "SOFTMAX", "RESHAPE", "LOGISTIC", "CONCATENATION"):
            kernels[f"{name}/{precision}"] = _model("in", ns)
    fusions = (
        FusionRule(("CONV_2D/float32", "RELU/float32"), 0, verdict="fused"),
        FusionRule(("PAD/float32", "CONV_2D/float32"), 1, verdict="fused"),
        FusionRule(("ADD/float32", "RELU/float32"), 0, verdict="not fused"),
    )
    predictor = Predictor(Target("desk", cpu="Known"), kernels, fusions, Context(interval_base=0.1))
    return dataclasses.replace(predictor, **changes)


def block(hidden=136, precision="float32", name=None):
    """A residual block. In float32 with 136 channels: 115,200 + 129,600 + 217,600 + 800 ns."""
    net = Network()
    x = net.input(1, 10, 10, 8)
    y = net.conv(net.depthwise(net.activate(net.conv(x, hidden), "relu"), activation="relu6"), 8)
    graph = net.graph(net.add(x, y), precision=precision)
    return graph if name is None else graph._replace(nodes=tuple(node._replace(name=name) for node in graph.nodes))


def unmeasured_model():
    net = Network()
    return net.graph(net.activate(net.conv(net.input(1, 10, 10, 8), 16), "tanh"))


def save(what, path):
    if isinstance(what, Predictor):
        path.write_text(what.to_json())
    else:
        pieces = write_model(what, "tflite")
        path.write_bytes(b"".join(each if isinstance(each, bytes) else bytes(piece_bytes(each)) for each in pieces))
    return path


def lathost(capsys, *arguments):
    """The exit code, stdout and stderr."""
    capsys.readouterr()
    return cli.run(list(map(str, arguments))), *capsys.readouterr()
