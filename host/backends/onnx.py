"""ONNX Runtime, OpenVINO, and any other runtime that loads ONNX files."""

from __future__ import annotations

from functools import partial

from host.backends.onnx_families import in_layout, network_shares, onnx_families, with_and_without
from host.backends.record import Backend
from host.catalog.draw import Draw
from host.networks.probes import Probe, ProbeSize, probes_of
from host.networks.stacks import random_stack
from host.writers import onnx_file
from predictor import Graph, Target
from predictor.lowering import lowering_for
from predictor.lowering.draft import holds
from predictor.lowering.onnx_runtimes import onnx_runtime_of
from predictor.lowering.quantizers import for_onnx_runtime
from predictor.operators import row_of
from predictor.operators.planar import PLANAR
from predictor.operators.row import Kind

_CONVOLUTIONS = "conv, padded depthwise"
PROBES = [
    *probes_of("conv", "skip", precisions=("float32", "int8")),
    *probes_of("conv", "skip", "relu"),
    *probes_of("add scalar", "relu6", "gate", "div scalar", spells="HARD_SWISH"),
    *probes_of("sigmoid", "gate", spells="SWISH"),
    *probes_of("div root", "erf", "add one", "gate", "mul scalar", spells="GELU"),
    *probes_of("standardize", "scale", "shift", spells="LAYER_NORM"),
    *probes_of(_CONVOLUTIONS, "hard_swish, sigmoid, hard_sigmoid, swish, leaky_relu, prelu, relu, batch norm"),
    *probes_of("dense", "relu, sigmoid, tanh, gelu, add"),
    *probes_of("mul scalar", "matmul", keeps=1),
    *probes_of("matmul", "mul scalar, div scalar"),
    *probes_of("add, mul, batch norm", "relu"),
    *probes_of("conv", "relu6, tanh, gelu, shift, scale"),
    *probes_of("padded depthwise", "skip, relu6, shift, scale"),
    *probes_of("conv", "batch norm", "relu, skip"),
    *probes_of("conv", "batch norm", "skip", "relu"),
    *probes_of("pad", "wide conv, depthwise", keeps=1),
    *map(Probe, [("scale", "shift"), ("mul scalar", "add scalar"), ("mul", "add"), ("shift", "relu")]),
    *map(Probe, [("add scalar", "relu6"), ("sub", "mul scalar"), ("add", "sigmoid"), ("mul", "tanh")]),
    *probes_of("max pool, average pool, concat", "relu"),
    *probes_of("dense", "relu6, leaky_relu, swish"),
    *probes_of("conv", "skip", "relu6, sigmoid"),
]
# Sixteen channels are whole blocks on any processor. ONNX Runtime runs some fused activations as a second pass inside
# one kernel, which saves only the kernel's start. That shows on many small copies. A runtime that compiles each kernel
# is too slow to load those, and saves the pass.
_MANY_SMALL = ProbeSize(side=3, integer_side=3, channels=16, few_channels=16, copies=12)
_ONE_LARGE = ProbeSize(side=56, integer_side=56, channels=16, few_channels=16)


def _network(draw: Draw, precision: str) -> Graph:
    form = draw.choice(("int8", "uint8")) if precision == "int8" else precision
    return random_stack(draw, form, for_onnx=True, quantize=for_onnx_runtime)


def _in_place(target: Target, alone: Graph) -> tuple[Graph, ...]:
    op = alone.nodes[0].op
    if op.type == "REORDER":
        return with_and_without(op)
    if row_of(op).kind is Kind.POOL and holds(lowering_for(target)(alone), PLANAR + op.type):
        return in_layout(op, packed=True)
    return (alone,)


def onnx_backend(target: Target) -> Backend:
    runtime = onnx_runtime_of(target)
    return Backend(
        target=target,
        write=onnx_file.write,
        families=partial(onnx_families, runtime),
        network_shares=partial(network_shares, runtime),
        network=_network,
        probes=PROBES,
        probe_size=_MANY_SMALL if runtime.loads_quickly else _ONE_LARGE,
        in_place=partial(_in_place, target),
        # These runtimes plan their memory in the second run, and are 5 to 20% slow for two more.
        warmup_runs=3,
        warmup_ms=0.2,
        has_dear_loads=True,
        halves_networks=True,
    )
