"""ONNX's norms, products and recurrent layers that are kept as the file has them."""

from __future__ import annotations

from functools import partial
from math import prod

from ..graph import Operation, Options, Shape, Tensor, constant
from . import einsum, matrices, reductions
from .movement import unread, with_size
from .row import Operands, Operator, Quantities, along, axis_of, operand, runs_of, same_shape

_plain = partial(Operator, integer_kernels=())
REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
INTEGER_ACCURACY = 4  # the `accuracy_level` at which MatMulNBits quantises its input too
_RECURRENT = "hidden_size direction clip activations"


def _on_axis(default: int, op: Operation) -> Quantities:
    shape = op.inputs[0].shape
    axis = axis_of(op.options.get("axis", default), len(shape))
    return {**along(shape, axis), "later_axes": sum(size > 1 for size in shape[axis + 1 :])}


def _from_axis(op: Operation) -> Quantities:
    source = op.inputs[0]
    return runs_of(source.size, prod(source.shape[op.options.get("axis", -1) :]))


def _as_sum(op: Operation) -> Quantities:
    """The reader gives the axes as an attribute, whichever way the file has them."""
    summing = op.replace(inputs=(op.inputs[0], constant(op.options["axes"])), options=_keeping(op.options))
    return reductions.OPERATORS["SUM"].quantities(summing)


def _keeping(options: Options) -> Options:
    return {"keep_dims": options.get("keepdims", 1)}


def _reduce_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return list(reductions.OPERATORS["SUM"].shapes((inputs[0], constant(options["axes"])), _keeping(options)))


def _packed_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [(*inputs[0].shape[:-1], options["N"])]


def _packed(op: Operation) -> Quantities:
    *rows, depth = op.inputs[0].shape
    blocks = -(-depth // op.options["block_size"])
    return {
        "rows": prod(rows),
        "depth": depth,
        "blocks": blocks,
        "block_size": op.options["block_size"],
        "zero_points": operand(op.inputs, 3) is not None,
        "in_integers": op.options.get("accuracy_level") == INTEGER_ACCURACY,
    }


def _lookup_shapes(inputs: Operands, options: Options) -> list[Shape]:
    """Bytes hold several values each, where a type of 4 bits holds one."""
    table, axis = inputs[0], options.get("gather_axis", 0)
    values_in_each = 8 // options.get("bits", 4) if table.dtype == "uint8" else 1
    *rest, last = with_size(table.shape, axis, *inputs[1].shape)
    return [(*rest, last * values_in_each)]


def _state_shapes(states: int, inputs: Operands, options: Options) -> list[Shape]:
    (steps, batch, _), directions, units = inputs[0].shape, inputs[1].shape[0], options["hidden_size"]
    return [(steps, directions, batch, units), *[(directions, batch, units)] * states]


def _recurrent(op: Operation) -> Quantities:
    steps, directions, batch, units = op.outputs[0].shape
    return {"steps": steps, "batch": batch, "units": units, "depth": op.inputs[0].shape[2], "directions": directions}


def _heads(x: Tensor, count: int) -> Shape:
    """As (batch, heads, tokens, size), which an operand of three dimensions has packed together."""
    return x.shape if len(x.shape) == 4 else (x.shape[0], count, x.shape[1], x.shape[2] // count)


def _attention_shapes(inputs: Operands, options: Options) -> list[Shape]:
    """The result, the keys and the values with the past ones, and the scores."""
    batch, heads, tokens, _ = _heads(inputs[0], options.get("q_num_heads", 0))
    keys, values = (_heads(x, options.get("kv_num_heads", 0)) for x in inputs[1:3])
    past = operand(inputs, 4)
    total = keys[2] + (past.shape[2] if past else 0)
    result = (batch, heads, tokens, values[3]) if len(inputs[0].shape) == 4 else (batch, tokens, heads * values[3])
    return [result, with_size(keys, 2, total), with_size(values, 2, total), (batch, heads, tokens, total)]


def _attention(op: Operation) -> Quantities:
    _, keys, values, (batch, heads, tokens, total) = _attention_shapes(op.inputs, op.options)
    return {
        "matrices": batch * heads,
        "rows": tokens,
        "columns": total,
        "depth": keys[3] + values[3],
        "masked": bool(operand(op.inputs, 3) or op.options.get("is_causal")),
        "capped": bool(op.options.get("softcap")),
    }


def _linear_attention_shapes(inputs: Operands, options: Options) -> list[Shape]:
    """The result, the last state, and the state after each token."""
    batch, heads, tokens, depth = _heads(inputs[0], options["q_num_heads"])
    _, states, _, columns = _heads(inputs[2], options.get("v_num_heads") or options["kv_num_heads"])
    state = states, depth, columns
    return [(batch, tokens, max(heads, states) * columns), (batch, *state), (batch, tokens, *state)]


def _linear_attention(op: Operation) -> Quantities:
    result, _, (batch, tokens, states, depth, columns) = _linear_attention_shapes(op.inputs, op.options)
    rule = op.options.get("update_rule", "gated_delta")
    return {
        "matrices": batch * states,
        "rows": tokens,
        "columns": columns,
        "depth": depth,
        "readers": result[2] / (states * columns),
        "gated": "gated" in rule,
        "delta": "delta" in rule,
    }


def _determinant(op: Operation) -> Quantities:
    return {"length": op.inputs[0].shape[-1]}


_PRODUCT = matrices.OPERATORS["BATCH_MATMUL"]
_ATTENTION = "q_num_heads kv_num_heads is_causal scale softcap qk_matmul_output_mode"
_WITHOUT_WINDOW = {"left_window_size": -1, "right_window_size": -1}  # runtimes have no kernel for a window yet
_LINEAR_ATTENTION = "q_num_heads kv_num_heads v_num_heads update_rule scale chunk_size"
_BLOCKS = "K N block_size"

OPERATORS = {
    # A softmax is kept so only along an inner axis.
    "Softmax": Operator(quantities=partial(_on_axis, -1), attributes="axis"),
    **dict.fromkeys(("LogSoftmax", "Hardmax"), _plain(quantities=partial(_on_axis, -1), attributes="axis")),
    "LpNormalization": _plain(quantities=partial(_on_axis, -1), attributes="axis p"),
    "CumProd": _plain(
        same_shape, lambda op: along(op.inputs[0].shape, op.inputs[1].ints[0]), attributes="reverse exclusive"
    ),
    **dict.fromkeys(REDUCTIONS, _plain(_reduce_shapes, _as_sum, attributes="axes keepdims")),
    "MeanVarianceNormalization": _plain(attributes="axes epsilon"),
    "GroupNormalization": _plain(quantities=lambda op: along(op.inputs[0].shape, 1), attributes="epsilon num_groups"),
    "RotaryEmbedding": _plain(quantities=_from_axis, attributes="interleaved rotary_embedding_dim"),
    "Attention": _plain(_attention_shapes, _attention, attributes=_ATTENTION, modes=_WITHOUT_WINDOW),
    "LinearAttention": _plain(_linear_attention_shapes, _linear_attention, attributes=_LINEAR_ATTENTION),
    "BitCast": _plain(attributes="to", only_moves=True),
    "EyeLike": _plain(attributes="k", only_moves=True),
    "Einsum": _plain(einsum.shapes, einsum.quantities, attributes="equation"),
    "SimplifiedLayerNormalization": _plain(quantities=_from_axis, attributes="axis epsilon"),
    "SkipLayerNormalization": _plain(quantities=_from_axis, attributes="epsilon"),
    "SkipSimplifiedLayerNormalization": _plain(quantities=_from_axis, attributes="epsilon"),
    "MatMulNBits": _plain(_packed_shapes, _packed, attributes=f"{_BLOCKS} accuracy_level", modes={"bits": 4}),
    "MatMulBnb4": _plain(_packed_shapes, _packed, attributes=f"{_BLOCKS} quant_type transB"),
    "GatherBlockQuantized": _plain(
        _lookup_shapes, unread, data=2, attributes="bits block_size gather_axis quantize_axis", keeps_scale=True
    ),
    "MatMulInteger": _plain(_PRODUCT.shapes, _PRODUCT.quantities, result_type="int32", attributes=""),
    "DynamicQuantizeLinear": _plain(result_type="uint8", attributes=""),
    "RNN": _plain(partial(_state_shapes, 1), _recurrent, attributes=_RECURRENT),
    "DynamicQuantizeLSTM": _plain(partial(_state_shapes, 2), _recurrent, attributes=_RECURRENT),
    "Det": _plain(lambda inputs, _: [inputs[0].shape[:-2]], _determinant, attributes=""),
    "RandomNormalLike": _plain(result_type="float32", attributes="mean scale seed"),
    "RandomUniformLike": _plain(result_type="float32", attributes="high low seed"),
    "Multinomial": _plain(
        lambda inputs, options: [(inputs[0].shape[0], options.get("sample_size", 1))],
        result_type="int32",
        attributes="sample_size seed",
    ),
}
