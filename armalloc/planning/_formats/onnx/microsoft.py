"""Rules for the operators that ONNX Runtime's quantiser and optimisers write, which ONNX lacks."""

from dataclasses import replace

from onnx import TensorProto

from armalloc.planning._formats.onnx.rules import (
    Call,
    Rule,
    Shape,
    broadcast,
    joined,
    pool,
    same,
    slid,
    with_extent,
)
from armalloc.planning._formats.onnx.values import Tensor, Value, either, mapped

_FLOAT = TensorProto.FLOAT
_CHANNEL_BLOCKS = (4, 8, 16)  # of the NCHWc layout; the processor decides which


def _element(call: Call, position: int, default: int) -> int:
    return tensor.element if (tensor := call.optional(position)) else default


def _product(call: Call, left: Shape, right: Shape) -> Shape:
    """The shape of a matrix product, after the transposes that the node asks for."""

    def turned(shape: Shape, side: str) -> Shape:
        if call.attribute(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[:-3:-1]) if call.attribute(f"trans{side}") else shape

    left, right = turned(left, "A"), turned(right, "B")
    if left[-1] != right[-2:][0]:
        raise ValueError("the matrices' inner dimensions differ")
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])


def _matmul(call: Call) -> Tensor:
    return call.result(*_product(call, call[0].shape, call[1].shape))


def _gemm(call: Call, right: int) -> Shape:
    """A vector on the left is a matrix of one row."""
    return _product(call, (1, *call[0].shape)[-2:], call[right].shape)


def _packed_matmul(call: Call) -> Tensor:
    return call.result(*call[0].shape[:-1], call.attribute("N"))


def _conv(weights: int) -> Rule:
    def rule(call: Call) -> Tensor:
        (batch, _, *image), (channels, _, *kernel) = call[0].shape, call[weights].shape
        return call.result(batch, channels, *slid(call, tuple(image), kernel))

    return rule


def _global_pool(call: Call) -> Tensor:
    return call.result(*call[0].shape[:2], *(1 for _ in call[0].shape[2:]))


def _channels_last(rule: Rule, always: bool = False) -> Rule:
    """`rule`, for an operator whose input and result may have their channels on the last axis."""

    def turned(call: Call) -> Value | list[Value] | None:
        if not (always or call.attribute("channels_last")):
            return rule(call)
        results = rule(replace(call, inputs=[_to_first(call[0]), *call.inputs[1:]]))
        result = results[0] if isinstance(results, list) else results
        return result and mapped(result, _to_last)

    return turned


def _to_first(x: Tensor) -> Tensor:
    return Tensor(x.element, (x.shape[0], x.shape[-1], *x.shape[1:-1]))


def _to_last(x: Tensor) -> Tensor:
    return Tensor(x.element, (x.shape[0], *x.shape[2:], x.shape[1]))


def _nhwc_conv(call: Call) -> Tensor:
    """Its weights have their channels last too."""
    (batch, *image, _), (channels, *kernel, _) = call[0].shape, call[1].shape
    return call.result(batch, *slid(call, tuple(image), kernel), channels)


def _reorder_input(call: Call) -> Value:
    shape = (_to_first(call[0]) if call.attribute("channels_last") else call[0]).shape
    padded = (-(-shape[1] // block) * block for block in _CHANNEL_BLOCKS)
    return either(call.result(*with_extent(shape, 1, channels)) for channels in padded)


def _reorder_output(call: Call) -> Tensor:
    result = call.result(*with_extent(call[0].shape, 1, call.attribute("channels")))
    return _to_last(result) if call.attribute("channels_last") else result


def _upsample(call: Call) -> Tensor:
    scales = call.attribute("scales")
    return call.result(*(n * scale for n, scale in zip(call[0].shape, scales, strict=True)))


def _gather_blocks(call: Call) -> Tensor:
    shape = call[0].shape
    if call[0].element == TensorProto.UINT8:  # several numbers to a byte, along the last axis
        shape = with_extent(shape, -1, shape[-1] * 8 // call.attribute("bits", 4))
    axis = call.attribute("gather_axis", 0)
    return Tensor(call[2].element, with_extent(shape, axis, *call[1].shape))


def _lstm(call: Call) -> list[Value]:
    steps, batch, _ = call[0].shape
    state = (call[1].shape[0], batch, call.attribute("hidden_size"))
    return [call.result(steps, *state), call.result(*state), call.result(*state)]


def _layer_norm(call: Call) -> list[Value]:
    shape = call[0].shape
    axis = range(len(shape))[call.attribute("axis", -1)]
    statistic = Tensor(
        call.attribute("stash_type", _FLOAT), shape[:axis] + (1,) * len(shape[axis:])
    )
    return [same(call), statistic, statistic]


def _skip_layer_norm(call: Call) -> list[Value]:
    statistic = Tensor(_FLOAT, (*call[0].shape[:-1], 1))
    return [same(call), statistic, statistic, same(call)]


def _embedding(call: Call, element: int) -> list[Value]:
    embedded = Tensor(element, (*call[0].shape, call[2].shape[1]))
    return [embedded, Tensor(TensorProto.INT32, call[0].shape[:1]), embedded]


def _attention(call: Call, element: int, past: Tensor | None) -> list[Value]:
    batch, length, _ = call[0].shape
    _, keys, values = call.attribute("qkv_hidden_sizes") or [call[1].shape[1] // 3] * 3
    heads, total = call.attribute("num_heads"), length
    if past:
        total = past.shape[3] + (0 if call.attribute("past_present_share_buffer") else length)
    present = (2, batch, heads, total, keys // heads)
    return [Tensor(element, (batch, length, values)), Tensor(element, present)]


def _multi_head_attention(call: Call) -> list[Value]:
    query, heads = call[0].shape, call.attribute("num_heads")
    batch, length = query[:2]
    key, value = call.optional(1) or call[0], call.optional(2)
    if not value:  # packed into the key or the query: (batch, length, heads, 2 or 3, width)
        total, key_width, value_width = key.shape[1], key.shape[4], key.shape[4]
    elif len(value.shape) == 4:  # split into heads already
        total, key_width, value_width = key.shape[2], key.shape[3], value.shape[3]
    else:
        total, key_width, value_width = key.shape[1], key.shape[2] // heads, value.shape[2] // heads
    if past := call.optional(6):  # given its length, the cache has room for the new keys
        total = past.shape[2] + (0 if call.optional(8) else total)
    return [
        call.result(batch, length, heads * value_width),
        *(call.result(batch, heads, total, width) for width in (key_width, value_width)),
        call.result(batch, heads, length, total),
    ]


def _group_query_attention(call: Call) -> list[Value]:
    batch, length, hidden = call[0].shape
    heads, groups = call.attribute("num_heads"), call.attribute("kv_num_heads")
    width = hidden // (heads if call.optional(1) else heads + 2 * groups)
    past = call.optional(3) or call.result(batch, groups, 0, width)
    before = past.shape[2]
    # The cache grows to the total length, an input that the data may decide.
    totals = call.numbers(6) or [before, before + length]
    present = either(
        Tensor(past.element, with_extent(past.shape, 2, max(total, before))) for total in totals
    )
    scores = either(call.result(batch, heads, length, total) for total in totals)
    return [call.result(batch, length, heads * width), present, present, scores]


def _relative_position_bias(call: Call) -> Tensor | None:
    queries, keys = call.numbers(1), call.numbers(2)
    return call.result(1, call[0].shape[1], *queries, *keys) if queries and keys else None


def _quantized_pair(call: Call) -> Tensor:
    return call.result(*broadcast(call[0].shape, call[3].shape))


def _quantized_concat(call: Call) -> Tensor:
    parts = [call[position] for position in range(2, len(call.inputs), 3)]
    return Tensor(call[1].element, joined(parts, call.attribute("axis")))


_SAME_AS_INPUT = """BiasAdd BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QLinearLeakyRelu
    QLinearSigmoid QLinearSoftmax QOrderedGelu QOrderedLayerNormalization QuickGelu
    RotaryEmbedding"""

_CONTRIBUTED: dict[str, Rule] = {
    **dict.fromkeys(_SAME_AS_INPUT.split(), same),
    "Attention": lambda call: _attention(call, call[0].element, call.optional(4)),
    "BiasDropout": lambda call: [same(call), Tensor(TensorProto.BOOL, call[0].shape)],
    "BiasSplitGelu": lambda call: call.result(*call[0].shape[:-1], call[0].shape[-1] // 2),
    "DequantizeLinear": lambda call: Tensor(call[1].element, call[0].shape),
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _matmul,
    "EmbedLayerNormalization": lambda call: _embedding(call, call[2].element),
    "FusedConv": _conv(weights=1),
    "FusedGemm": lambda call: call.result(*_gemm(call, right=1)),
    "FusedMatMul": _matmul,
    "GatherBlockQuantized": _gather_blocks,
    "GemmFastGelu": _matmul,
    "GroupQueryAttention": _group_query_attention,
    "MatMulBnb4": _packed_matmul,
    "MatMulIntegerToFloat": lambda call: Tensor(call[2].element, _matmul(call).shape),
    "MatMulNBits": _packed_matmul,
    "MultiHeadAttention": _multi_head_attention,
    "NhwcConv": _nhwc_conv,
    "NhwcFusedConv": _channels_last(_conv(weights=1), always=True),
    "NhwcMaxPool": _channels_last(pool, always=True),
    "QAttention": lambda call: _attention(call, call[2].element, call.optional(8)),
    "QEmbedLayerNormalization": lambda call: _embedding(call, _FLOAT),
    "QGemm": lambda call: Tensor(_element(call, 8, _FLOAT), _gemm(call, right=3)),
    "QLinearAdd": _quantized_pair,
    "QLinearAveragePool": _channels_last(pool),
    "QLinearConcat": _quantized_concat,
    "QLinearConv": _channels_last(_conv(weights=3)),
    "QLinearGlobalAveragePool": _channels_last(_global_pool),
    "QLinearMul": _quantized_pair,
    "QLinearWhere": lambda call: Tensor(
        call[1].element, broadcast(call[0].shape, call[1].shape, call[4].shape)
    ),
    "QOrderedAttention": lambda call: call.result(*call[0].shape[:2], call[7].shape[1]),
    "QOrderedMatMul": lambda call: call.result(*_product(call, call[0].shape, call[2].shape)),
    "QuantizeLinear": lambda call: Tensor(_element(call, 2, TensorProto.UINT8), call[0].shape),
    "RelativePositionBias": _relative_position_bias,
    "SkipGroupNorm": lambda call: [same(call)] * 2,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_layer_norm,
    "TransposeMatMul": _matmul,
}

_NCHWC: dict[str, Rule] = {
    "AveragePool": pool,
    "Conv": _conv(weights=1),
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "MaxPool": pool,
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Upsample": _upsample,
}

RULES: dict[str, Rule] = {
    **{f"com.microsoft.{name}": rule for name, rule in _CONTRIBUTED.items()},
    **{f"com.microsoft.nchwc.{name}": rule for name, rule in _NCHWC.items()},
    # It writes these in the standard domain, whatever the model's operator set.
    "LayerNormalization": _layer_norm,
    "MemcpyFromHost": same,
    "MemcpyToHost": same,
    "SimplifiedLayerNormalization": _layer_norm,
    # It still runs these, which ONNX has dropped and old exporters wrote.
    **dict.fromkeys(("Affine", "ImageScaler", "Scale"), same),
}
