"""ONNX's norms, products and recurrent layers that are kept as the file has them."""

from __future__ import annotations

from functools import partial
from typing import Any

from host.catalog.draw import Draw, indices
from host.catalog.entry import FLOAT, Entry, variants_of, with_types
from host.catalog.forms import BLOCK_SIZES
from host.catalog.matrices import DENSE_TERMS, MATMUL_TERMS, dense_sizes
from host.catalog.planar import RECURRENT_TERMS, recurrent_sizes
from host.catalog.reductions import REDUCTION_TERMS, reduced
from predictor import Value
from predictor.builder import Network
from predictor.building import factors, operation, weights
from predictor.graph import Constant, Shape, Tensor, constant
from predictor.lowering.quantizers import packed_product
from predictor.operators import onnx_own
from predictor.readers.onnx_proto import TYPE_CODES

# As attention, relative positions and mixing layers spell their products.
_EQUATIONS = (
    *("bhid,bhjd->bhij", "bhij,bhjd->bhid", "bihd,bjhd->bhij", "bhij,bjhd->bihd", "bhid,ijd->bhij", "bhid,jd->bhij"),
    *("bid,bjd->bij", "bid,bdj->bij", "bid,dj->bij", "bdi,bdj->bij", "bid,bid->bi", "bi,bj->bij"),
    *("bij->bji", "bij->bi", "bid,bid->b"),
)


def _bytes(*shape: int, dtype: str = "uint8") -> Tensor:
    return Tensor(shape, dtype, Constant(low=1, high=100))


def _tokens(draw: Draw) -> Shape:
    return 1, draw.size(1, 3000), draw.channels(200)


def _on_axis(operator: str, net: Network, draw: Draw) -> None:
    """A softmax along the last axis is another operator."""
    bins, in_heads = (
        (1, draw.size(2, 32), 4, draw.size(100, 10_000)),
        (1, draw.size(1, 8), draw.size(16, 4000), draw.size(8, 64)),
    )
    other = draw.shape(1e6, (2, 3, 3, 4))
    any_axis = draw.randrange(len(other) - operator.endswith("Softmax"))
    shape, axis = draw.choice(((draw.planes(), 1), (bins, 1), (in_heads, 2), (other, any_axis)))
    if not operator.endswith("Softmax") and draw.chance(0.4):
        axis = len(shape) - 1
    if operator == "CumProd":
        net.apply(operator, draw.feed(net, shape), constant(axis))
    else:
        net.apply(operator, draw.feed(net, shape), axis=axis)


def _reduce(operator: str, net: Network, draw: Draw) -> None:
    shape, axes = reduced(draw, 0.3)
    net.apply(operator, draw.feed(net, shape), axes=axes, keepdims=draw.randint(0, 1))


def _of_planes(operator: str, net: Network, draw: Draw) -> None:
    groups = draw.choice((1, 4, 8, 32))
    x = net.input(*draw.planes(channels=groups * draw.size(1, 32)))
    if operator == "GroupNormalization":
        net.apply(operator, x, factors(x.shape[1]), factors(x.shape[1]), num_groups=groups)
    else:
        net.apply(operator, x)


def _norm(operator: str, net: Network, draw: Draw) -> None:
    shape = _tokens(draw)
    terms = [net.input(*shape) for _ in range(1 + operator.startswith("Skip"))]
    net.apply(operator, *terms, *[factors(shape[-1])] * (1 if "Simplified" in operator else 2))


def _rotary(net: Network, draw: Draw) -> None:
    tokens, size = draw.size(1, 1000), draw.choice((8, 16, 32, 64, 64, 128))
    x, angles = net.input(1, draw.size(1, 32), tokens, size), factors(tokens, size // 2)
    net.apply(
        "RotaryEmbedding", x, indices((1, tokens), tokens, "int64"), angles, angles, interleaved=draw.randint(0, 1)
    )


def _attention(net: Network, draw: Draw) -> None:
    heads, size, total = draw.size(1, 32), draw.choice((64, 64, 32, 128, draw.size(4, 128))), draw.typical(4, 100, 1000)
    tokens, shared = draw.choice((total, total, 1, draw.size(1, total))), draw.choice((heads, heads, 1))
    fresh = tokens if draw.chance(0.5) else total
    options: dict[str, Any] = {"is_causal": int(draw.chance(0.3)), "softcap": 30.0 * draw.chance(0.2)}
    if draw.chance(0.5):
        shapes: list[Shape] = [(1, heads, tokens, size), *[(1, shared, fresh, size)] * 2]
    else:
        shapes = [(1, tokens, heads * size), *[(1, fresh, shared * size)] * 2]
        options.update(q_num_heads=heads, kv_num_heads=shared)
    past = [net.input(1, shared, total - fresh, size) for _ in range(2 * (fresh < total))]
    operands = [*(net.input(*shape) for shape in shapes), net.input(tokens, total) if draw.chance(0.4) else None, *past]
    op = operation("Attention", [each and each.tensor for each in operands], **options)
    net.append(op.replace(outputs=op.outputs[: 1 + len(past)]), operands)


def _linear_attention(net: Network, draw: Draw) -> None:
    batch, tokens = draw.choice((1, 1, 2)), draw.choice((1, draw.size(2, 64), draw.size(16, 512)))
    states, readers, size = draw.size(1, 16), draw.choice((1, 1, 2, 4)), draw.choice((8, 16, 32, 64, 128))
    rule = draw.choice(("linear", "gated", "delta", "gated_delta", "gated_delta"))
    operands = (
        *(net.input(batch, tokens, heads * size) for heads in (states * readers, states, states)),
        net.input(batch, states, size, size) if draw.chance(0.5) else None,
        net.input(batch, tokens, states * draw.choice((1, size))) if "gated" in rule else None,
        net.input(batch, tokens, states) if "delta" in rule else None,
    )
    tensors = [each and each.tensor for each in operands]
    op = operation("LinearAttention", tensors, q_num_heads=states * readers, kv_num_heads=states, update_rule=rule)
    net.append(op.replace(outputs=op.outputs[:2]), operands)


def _bit_cast(net: Network, draw: Draw) -> None:
    dtype = {"float32": "int32", "int64": "uint64"}[draw.precision]
    net.apply("BitCast", draw.feed(net, draw.shape(1e6)), to=TYPE_CODES[dtype])
    with_types(net, dtype)


def _einsum(net: Network, draw: Draw) -> None:
    equation, tokens = draw.choice(_EQUATIONS), draw.size(8, 400)
    sizes = {"b": draw.size(1, 4), "h": draw.size(1, 12), "d": draw.channels(48, 256), "i": tokens}
    sizes["j"] = draw.choice((tokens, draw.size(8, 400)))
    terms = equation.partition("->")[0].split(",")
    net.apply("Einsum", *(net.input(*(sizes[letter] for letter in term)) for term in terms), equation=equation)


def _packed(operator: str, net: Network, draw: Draw) -> None:
    (rows, depth, units), block_size = dense_sizes(draw), draw.choice(BLOCK_SIZES)
    x = net.input(1, rows, depth + -depth % 32)
    if operator == "MatMulNBits":
        level = draw.choice((0, onnx_own.INTEGER_ACCURACY))
        packed_product(net, x, units, block_size, draw.chance(0.5), accuracy_level=level, **draw.modes())
    else:
        count, sizes = units * x.channels, {"K": x.channels, "N": units, "block_size": block_size}
        net.apply(operator, x, _bytes(count // 2), factors(-(-count // block_size)), quant_type=1, **sizes)


def _packed_lookup(net: Network, draw: Draw) -> None:
    words, blocks = draw.size(16, 4000), draw.size(1, 32)
    table, chosen = _bytes(words, 16 * blocks), net.input(1, draw.size(1, 512), dtype="int64")
    net.apply("GatherBlockQuantized", table, chosen, factors(words, blocks), block_size=32)


def _integer_product(net: Network, draw: Draw) -> None:
    rows, depth, units = dense_sizes(draw)
    right: Value | Tensor = net.input(depth, units, dtype="uint8") if draw.chance(0.5) else _bytes(depth, units)
    net.apply("MatMulInteger", net.input(rows, depth, dtype="uint8"), right)


def _recurrent(operator: str, net: Network, draw: Draw) -> None:
    steps, batch, depth, units = recurrent_sizes(draw)
    directions = draw.choice((1, 1, 2))
    options = {"hidden_size": units, "direction": "bidirectional" if directions > 1 else "forward"}
    x = net.input(steps, batch, depth)
    if operator == "RNN":
        net.apply(operator, x, *(weights(directions, units, size, fan_in=size) for size in (depth, units)), **options)
    else:
        matrices = (_bytes(directions, size, 4 * units, dtype="int8") for size in (depth, units))
        scales = [constant([0.0002] * directions, "float32"), constant([0] * directions, "int8")] * 2
        net.apply(operator, x, *matrices, weights(directions, 8 * units), *[None] * 4, *scales, **options)


def _determinant(net: Network, draw: Draw) -> None:
    side = draw.size(2, 300)
    net.apply("Det", net.input(draw.size(1, 1 + 2000 // side), side, side))


def _of_anything(operator: str, net: Network, draw: Draw) -> None:
    net.apply(operator, net.input(*draw.shape(1e6)))


def _multinomial(net: Network, draw: Draw) -> None:
    net.apply("Multinomial", net.input(draw.size(1, 8), draw.size(2, 50_000)), sample_size=draw.size(1, 100))


_AXIS_TERMS = ("out", "lanes", "runs", "lanes length:C")
_NORM_TERMS = ("runs inner:C", "runs")
_EINSUM_TERMS = (
    "matrices rows columns:C depth",
    "matrices columns depth",
    "moved",
    "moved_out",
    "matrices",
    "matrices depth",
)
_ATTENTION_TERMS = (
    *(
        "matrices rows columns:C depth",
        "matrices rows columns:C",
        "matrices columns depth",
        "matrices rows",
        "matrices",
    ),
    *("matrices rows columns masked", "matrices rows columns capped", "rows columns masked"),
)
_LINEAR_ATTENTION_TERMS = (
    *(f"matrices rows columns depth {more}" for more in ("", "readers", "gated", "delta")),
    *("matrices rows depth gated", "matrices rows columns", "matrices rows", "rows", "rows gated", "rows delta"),
)
_PACKED_TERMS = (*DENSE_TERMS, "channels blocks block_size", "rows:R channels:C blocks block_size")
_rare = partial(Entry, precisions=FLOAT, share=0.0002)
ENTRIES = [
    _rare("Softmax", partial(_on_axis, "Softmax"), _AXIS_TERMS, precisions=("float32", "int8"), share=0.008),
    *(
        _rare(name, partial(_on_axis, name), _AXIS_TERMS)
        for name in ("LogSoftmax", "Hardmax", "LpNormalization", "CumProd")
    ),
    *(_rare(name, partial(_reduce, name), REDUCTION_TERMS, share=0.0005) for name in onnx_own.REDUCTIONS),
    *(_rare(name, partial(_of_planes, name)) for name in ("GroupNormalization", "MeanVarianceNormalization")),
    _rare("SkipLayerNormalization", partial(_norm, "SkipLayerNormalization"), _NORM_TERMS, share=0.01),
    *(
        _rare(name, partial(_norm, name), _NORM_TERMS, share=0.001)
        for name in ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
    ),
    _rare("RotaryEmbedding", _rotary, _NORM_TERMS),
    _rare("Attention", _attention, _ATTENTION_TERMS, share=0.01),
    _rare("LinearAttention", _linear_attention, _LINEAR_ATTENTION_TERMS, share=0.002),
    _rare("BitCast", _bit_cast, precisions=(*FLOAT, "int64"), share=0.00003),
    _rare("EyeLike", lambda net, draw: net.apply("EyeLike", net.input(draw.size(2, 1000), draw.size(2, 1000)))),
    _rare("Einsum", _einsum, _EINSUM_TERMS, share=0.008),
    _rare(
        "MatMulNBits",
        partial(_packed, "MatMulNBits"),
        _PACKED_TERMS,
        precisions=(*FLOAT, *variants_of("float32", "bits=8")),
        share=0.02,
    ),
    _rare("MatMulBnb4", partial(_packed, "MatMulBnb4"), _PACKED_TERMS),
    _rare("GatherBlockQuantized", _packed_lookup),
    _rare("MatMulInteger", _integer_product, MATMUL_TERMS, precisions=("uint8",)),
    *(_rare(name, partial(_recurrent, name), RECURRENT_TERMS, share=0.002) for name in ("RNN", "DynamicQuantizeLSTM")),
    _rare("Det", _determinant, ("in length", "in", "out")),
    *(
        _rare(name, partial(_of_anything, name))
        for name in ("DynamicQuantizeLinear", "RandomNormalLike", "RandomUniformLike")
    ),
    _rare("Multinomial", _multinomial, ("in",)),
]
