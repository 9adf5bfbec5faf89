"""The fused operators of transformers: the standard's, and those that ONNX Runtime's optimiser writes.

ONNX Runtime's own attention is read as the products, the softmax and the copies that its kernel is made of.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, Optional, Sequence

from ..building import Value, fixed, made_up
from ..graph import Constant, Tensor
from ..lowering.draft import Draft
from . import onnx_operators
from .onnx_call import Call, Rule, placeholder
from .onnx_layers import conv, gemm
from .onnx_quantized import floats_of


class _Attended(NamedTuple):
    result: Value  # (batch, heads, tokens, size)
    keys: Value  # with the past ones
    values: Value
    scores: Value


def _padded(given: Sequence[Optional[Value]], count: int) -> list[Any]:
    return [*given, *[None] * count][:count]


def _in_heads(draft: Draft, x: Value, heads: int) -> Value:
    """From (batch, tokens, width), unless it is in heads already."""
    if len(x.shape) == 4:
        return x
    return draft.transpose(draft.reshape(x, (*x.shape[:2], heads, x.channels // heads)), (0, 2, 1, 3))


def _joined(draft: Draft, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return draft.reshape(draft.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))


def _parts(x: Value, widths: Sequence[int]) -> list[Value]:
    """A kernel reads each part of a packed projection where it lies."""
    return [Value(x.id, x.tensor._replace(shape=(*x.shape[:2], width))) for width in widths]


def _attend(call: Call, query: Value, fresh: Sequence[Value], past: Sequence[Any], is_masked: Any) -> _Attended:
    """`fresh` and `past` are keys and values, in heads. Several heads of the query may share one of theirs."""
    draft = call.draft
    keys, values = (
        draft.apply("CONCATENATION", old, new, axis=2) if old and old.tensor.size else new
        for old, new in zip(past, fresh)
    )
    (batch, heads, tokens, _), shared, total = query.shape, keys.shape[1], keys.shape[2]

    def by_group(x: Value, copies: int = 1) -> Value:
        return Value(x.id, x.tensor._replace(shape=(batch * shared, copies, *x.shape[2:])))

    scores = draft.apply("BATCH_MATMUL", by_group(query, heads // shared), by_group(keys), adj_y=True)
    scores = draft.apply("TANH", scores) if call.get("softcap") else scores
    scores = draft.apply("ADD", scores, made_up(scores, tokens, total)) if is_masked else scores
    mixed = draft.apply("BATCH_MATMUL", draft.apply("SOFTMAX", scores, beta=1.0), by_group(values))
    result = draft.reshape(mixed, (batch, heads, tokens, values.channels))
    return _Attended(result, keys, values, draft.reshape(scores, (batch, heads, tokens, total)))


def _standard_attention(call: Call, query: Value, key: Value, value: Value, *given: Optional[Value]) -> list[Value]:
    draft, (mask, *past) = call.draft, _padded(given, 3)
    fresh = [_in_heads(draft, x, call.get("kv_num_heads")) for x in (key, value)]
    found = _attend(call, _in_heads(draft, query, call.get("q_num_heads")), fresh, past, mask or call.get("is_causal"))
    return [found.result if len(query.shape) == 4 else _joined(draft, found.result), *found[1:]]


def _multi_head(call: Call, query: Value, key: Value, value: Value, *given: Optional[Value]) -> list[Value]:
    draft, (_, padding, bias, *past) = call.draft, _padded(given, 5)
    query, *fresh = (_in_heads(draft, x, call.attributes["num_heads"]) for x in (query, key, value))
    found = _attend(call, query, fresh, past, padding or bias or call.get("unidirectional"))
    return [_joined(draft, found.result), *found[1:]]


def _grouped(call: Call, query: Value, *given: Any) -> list[Value]:
    """All of the past that is given is taken to be in use."""
    draft, (key, value, *past) = call.draft, _padded(given, 4)
    heads, shared = call.attributes["num_heads"], call.attributes["kv_num_heads"]
    if not key:
        size = query.channels // (heads + 2 * shared)
        query, key, value = _parts(query, [count * size for count in (heads, shared, shared)])
    query, key, value = _in_heads(draft, query, heads), _in_heads(draft, key, shared), _in_heads(draft, value, shared)
    if call.get("do_rotary"):
        query, key = (_rotated(call, x, call.get("rotary_interleaved", 0)) for x in (query, key))
    found = _attend(call, query, (key, value), past, False)
    return [_joined(draft, found.result), *found[1:]]


def _projecting(call: Call, x: Value, weights: Value, bias: Value, mask: Any, past: Any) -> list[Value]:
    """Its past holds the keys and the values in one tensor."""
    draft, packed = call.draft, gemm(call, floats_of(call, x) or x, weights, bias)
    widths, heads = call.get("qkv_hidden_sizes") or [packed.channels // 3] * 3, call.attributes["num_heads"]
    # Each head is projected on its own, so nothing is transposed.
    query, *fresh = (
        Value(part.id, part.tensor._replace(shape=(x.shape[0], heads, x.shape[1], part.channels // heads)))
        for part in _parts(packed, widths)
    )
    old = past and Value(past.id, past.tensor._replace(shape=past.shape[1:]))
    found = _attend(call, query, fresh, (old, old), mask or call.get("unidirectional"))
    return [
        _joined(draft, found.result),
        Value(found.keys.id, found.keys.tensor._replace(shape=(2, *found.keys.shape))),
    ]


def _rotated(call: Call, x: Value, interleaved: int) -> Value:
    """Of a tensor in heads. The positions and the tables of angles are made up."""
    batch, _, tokens, size = x.shape
    turned = call.get("rotary_embedding_dim") or size
    positions, angles = (
        fixed(Tensor((batch, tokens), "int64", Constant(low=0, high=0))),
        made_up(x, tokens, turned // 2),
    )
    return call.keep(x, positions, angles, angles, type="RotaryEmbedding", interleaved=interleaved)[0]


def _rotary(call: Call, x: Value, *given: Value) -> Value:
    """The standard and ONNX Runtime order their operands differently, but either has a table of angles third."""
    heads = x.shape[1] if len(x.shape) == 4 else call.get("num_heads") or x.channels // (2 * given[1].channels)
    shape = x.shape if len(x.shape) == 4 else (x.shape[0], heads, x.shape[1], x.channels // heads)
    turned = _rotated(call, Value(x.id, x.tensor._replace(shape=shape)), call.get("interleaved", 0))
    return Value(turned.id, x.tensor)


def _skip_norm(call: Call, x: Value, skip: Value, *_: Value) -> Any:
    """Its scale, shift and bias take the same time whatever they are."""
    factors = [made_up(x, x.channels)] * (1 if "Simplified" in call.type else 2)
    return call.keep(x, skip, *factors)


def _embedding(call: Call, words: Value, kinds: Optional[Value], *tables: Any) -> list[Value]:
    draft, like = call.draft, Value(words.id, Tensor(()))
    rows = [draft.apply("GATHER", made_up(like, *table.shape), words) for table in tables[:3] if table]
    total = onnx_operators.OPERATORS["Sum"](call, *rows)
    factor = made_up(like, total.channels)
    return [draft.apply("LAYER_NORM", total, factor, factor, axis=2), placeholder(words.shape[:1], "int32"), total]


def _gelu(call: Call, x: Value, bias: Optional[Value] = None) -> Value:
    return call.draft.apply(
        "GELU", call.draft.apply("ADD", x, bias) if bias else x, approximate=call.type == "FastGelu"
    )


def _fused_product(call: Call, x: Value, y: Value) -> Value:
    return call.draft.apply("BATCH_MATMUL", x, y, adj_x=bool(call.get("transA")), adj_y=bool(call.get("transB")))


def _activated(layer: Rule) -> Rule:
    def apply(call: Call, x: Value, weights: Value, *given: Optional[Value]) -> Value:
        bias, shortcut = _padded(given, 2)
        x = layer(call, x, weights, bias)
        x = call.draft.apply("ADD", x, shortcut) if shortcut else x
        return onnx_operators.OPERATORS[call.get("activation", "Identity")](call, x)

    return apply


OPERATORS: dict[str, Rule] = {
    "Attention": partial(Call.keep, spelled=_standard_attention),
    "MultiHeadAttention": _multi_head,
    "GroupQueryAttention": _grouped,
    "QAttention": lambda call, x, weights, bias, *more: _projecting(call, x, weights, bias, *_padded(more, 6)[2::3]),
    "RotaryEmbedding": _rotary,
    "RMSNormalization": lambda call, x, scale: call.keep(x, scale, type="SimplifiedLayerNormalization"),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embedding),
    **dict.fromkeys(("FastGelu", "BiasGelu"), _gelu),
    "FusedMatMul": _fused_product,
    "FusedGemm": _activated(gemm),
    "FusedConv": _activated(conv),
}
# ONNX Runtime's operators that have the name of another in the standard.
CONTRIBUTED: dict[str, Rule] = {
    "Attention": lambda call, x, weights, *more: _projecting(call, x, weights, *_padded(more, 3)),
}
