"""Operators on random arguments, against ONNX Runtime. ARMALLOC_FUZZ_CASES=20000 looks harder."""

import os
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from onnx import helper

from armalloc.planning._formats.onnx import rules
from tests.planning.formats.models import sizes
from tests.planning.formats.onnx_judge import written

CASES = int(os.environ.get("ARMALLOC_FUZZ_CASES", "200")) // 4
MICROSOFT = "com.microsoft."
BY_CONTENTS = ("NonZero", "Range")  # whose shapes are known only for stored inputs


@dataclass
class Case:
    """The first input is fed, and the others are stored. A tuple is a shape, of float zeros."""

    operator: str
    opset: int
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    exact: bool = True  # unless the specification asks for more than the runtime writes

    def add_to(self, graph, feeds, prefix):
        names = [f"{prefix}in{at}" * (each is not None) for at, each in enumerate(self.inputs)]
        for name, each in zip(names, self.inputs, strict=True):
            array = np.zeros(each, np.float32) if isinstance(each, tuple) else np.asarray(each)
            if name == names[0] and self.operator not in BY_CONTENTS:
                feed(graph, feeds, name, array)
            elif name:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        domain, _, kind = self.operator.rpartition(".")
        results = [f"{prefix}out{at}" for at in range(self.outputs)]
        attributes = {name: each for name, each in self.attributes.items() if each is not None}
        graph.node.append(helper.make_node(kind, names, results, domain=domain, **attributes))
        if self.operator in BY_CONTENTS:  # a constant, until it meets an input
            element = array.dtype if self.operator == "Range" else np.int64
            feed(graph, feeds, f"{prefix}zero", np.zeros(1, element))
            graph.node.append(helper.make_node("Add", [*results, f"{prefix}zero"], [prefix]))
            results = [prefix]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        return results


def feed(graph, feeds, name, array):
    feeds[name] = array
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    graph.input.append(helper.make_tensor_value_info(name, element, array.shape))


def empty_model(opset):
    domains = {"": opset, "com.microsoft": 1}
    imports = [helper.make_opsetid(*each) for each in domains.items()]
    return helper.make_model(onnx.GraphProto(name="g"), ir_version=10, opset_imports=imports)


def judge(read_onnx, cases):
    """Compare the cases that run, in one model for each operator set. Returns their number."""
    models, expected = {}, defaultdict(dict)
    for number, case in enumerate(cases):
        alone, feeds, results = empty_model(case.opset), {}, None
        names = case.add_to(alone.graph, feeds, f"{number}_")
        with suppress(Exception):
            results = written(alone, feeds)
        if results:
            models.setdefault(case.opset, empty_model(case.opset)).graph.MergeFrom(alone.graph)
            expected[case.opset].update({name: (case, results[name]) for name in names})
    for opset, model in models.items():
        # A slice of the first axis shows up a wrong shape that has the right size.
        for name, (case, result) in list(expected[opset].items()):
            if case.exact and result.ndim and len(result):
                model.graph.node.append(helper.make_node("Gather", [name, "zero"], [name + "[0]"]))
                expected[opset][name + "[0]"] = (case, result[0])
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "zero"))
        planned = sizes(read_onnx(model))
        for name, (case, result) in expected[opset].items():
            size = planned[name]
            assert size == result.nbytes or (size > result.nbytes and not case.exact), case
    return len({id(case) for each in expected.values() for case, _ in each.values()})


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def window(r, width, dilated=True):
    mode = r.choice([None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])
    return {
        "strides": [r.randint(1, 4)],
        "auto_pad": mode,
        "pads": None if mode else [r.randrange(width), r.randrange(width)],
        "dilations": r.choice([None, [r.randint(1, 3)]]) if dilated else None,
    }


def pool(r):
    kind, since = r.choice([("MaxPool", 10), ("AveragePool", 19), ("LpPool", 18)])
    opset, width = r.choice([10, 19, 22]), r.randint(1, 4)
    given = window(r, width, opset >= since) | {"kernel_shape": [width]}
    given["ceil_mode"] = r.randint(0, 1) if opset >= since or kind != "LpPool" else None
    exact = not (given["dilations"] and "SAME" in str(given["auto_pad"]))
    return Case(kind, opset, [(1, 2, r.randint(1, 12))], given, 1 + (kind == "MaxPool"), exact)


def conv(r):
    width = r.randint(1, 4)
    inputs = [(1, 2, r.randint(1, 12)), (4, 1, width)]
    kind = r.choice(["Conv", MICROSOFT + "FusedConv"])
    return Case(kind, r.choice([10, 22]), inputs, window(r, width) | {"group": 2})


def conv_transpose(r):
    width, extent = r.randint(1, 4), r.randint(1, 9)
    given = window(r, width) | {"group": 2}
    stride = given["strides"][0]
    given["output_padding"] = r.choice([None, [r.randrange(stride)]])
    wanted = extent * stride + r.randint(-2, 2)
    given["output_shape"] = r.choice([None, None, [-1], [wanted], [1, 6, wanted]])
    return Case("ConvTranspose", r.choice([10, 11, 22]), [(1, 2, extent), (2, 3, width)], given)


def unpool(r):
    shape = (1, 1, r.randint(1, 6))
    inputs = [shape, np.zeros(shape, np.int64), *r.choice([[], [ints(1, 1, 40)]])]
    given = {"kernel_shape": [r.randint(2, 4)], "strides": r.choice([None, [2]]), "pads": [0, 1]}
    return Case("MaxUnpool", r.choice([9, 22]), inputs, given)


def resize(r):
    shape = (2, r.choice([3, 10, 30, 100, r.randint(1, 50)]))
    scale = r.choice([0.1, 0.3, 0.7, 0.9, 1.1, 1.3, 1 / 3, 2 / 3, 2.3])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    return r.choice(
        [
            Case("Upsample", 7, [shape], {"scales": [1.0, 1 + scale]}),
            Case("Upsample", 9, [shape, floats(1, 1 + scale)]),
            Case("Resize", 10, [shape, floats(1, scale)]),
            Case("Resize", 11, [shape, floats(0, 0.2, 1, 0.7), floats(1, scale)], crop),
            Case("Resize", 11, [shape, floats(), floats(), ints(2, 7)]),
            Case("Resize", 19, [shape, None, floats(scale)], {"axes": [-1]}),
        ]
    )


def resize_to_fit(r):
    axes = r.choice([[1, 2], [2, 1], [-1, -2], [1, -1]])
    policy = r.choice(["not_larger", "not_smaller", "stretch"])
    shape, box = (1, r.randint(1, 40), r.randint(1, 40)), ints(r.randint(1, 30), r.randint(1, 30))
    given = {"axes": axes, "keep_aspect_ratio_policy": policy}
    return Case("Resize", 19, [shape, None, None, box], given, exact=min(axes) > 0)


def range_(r):
    kind = r.choice([np.float32, np.float32, np.float64, np.int64])
    delta = r.choice([1, 3, -2] if kind is np.int64 else [0.1, 0.3, 0.7, -0.1, 1 / 3])
    start = r.choice([0, 1, 0.1, -1])
    return Case("Range", 11, [kind(x) for x in (start, start + delta * r.randint(-1, 30), delta)])


def slice_(r):
    far = [2**63 - 1, -(2**63), 2**31 - 1, -(2**31)]
    start, end = (r.choice([*far, *range(-7, 7, 2)]) for _ in range(2))
    shape, axis = (2, r.randint(0, 6)), r.choice([1, -1])
    if r.random() < 0.2:
        return Case("Slice", 9, [shape], {"starts": [start], "ends": [end], "axes": [axis]})
    step = r.choice([1, 2, -1, -2, 2**63 - 1])
    return Case("Slice", r.choice([10, 13]), [shape, *map(ints, (start, end, axis, step))])


def fourier(r):
    length, width = r.randint(9, 30), r.randint(2, 9)
    if r.random() < 0.3:
        inputs = [(2, length, 3, 1), r.choice([None, np.int64(width)])]
        return Case("DFT", 17, inputs, {"onesided": r.randint(0, 1), "axis": r.choice([1, -2])})
    signal = (2, length, *r.choice([(), (1,), (2,)]))
    frame = r.choice([[(width,)], [None, np.int64(width)], [(width,), np.int64(width)]])
    inputs = [signal, np.int64(r.randint(1, 5)), *frame]
    return Case("STFT", 17, inputs, {"onesided": r.choice([None, 0, 1])})


def broadcasting(r):
    a, b = ((r.choice([1, 2]), r.choice([1, 3]), r.choice([1, 4])) for _ in range(2))
    equation = r.choice(["ijk,ijk->kij", "ijk,ijk", "...k,...k", "bij,bik->bjk", "z...j,zAj"])
    return r.choice(
        [
            Case("Einsum", 12, [a, b], {"equation": equation}),
            Case("Einsum", 12, [(2, 3, 4)], {"equation": r.choice(["cab", "c...", "bBa"])}),
            Case("PRelu", r.choice([7, 16]), [a[r.randint(0, 2) :], b]),
            Case("Expand", 13, [a, ints(*b[r.randint(0, 2) :])]),
            Case("MatMul", 13, [(*a, 5)[r.randint(0, 3) :], (*b[:2], 5, 2)]),
        ]
    )


def empty_tensors(r):
    a, b = (r.choice([(0,), (2, 3), (0, 3), (2, 0), (0, 0)]) for _ in range(2))
    axis = r.randint(-1, 1)
    return r.choice(
        [
            Case("Concat", 13, [a, b], {"axis": axis}),
            Case("Concat", 13, [a, b], {"axis": axis}),
            Case("TopK", 11, [(3, 5), ints(r.randint(0, 1))], {"axis": axis}, 2),
            Case("ReduceSum", 13, [a, ints(*[0][:axis])], {"noop_with_empty_axes": axis % 2}),
            Case("Pad", 19, [(2, 3), ints(axis, 0, r.randint(-1, 1), 1)]),
            Case("Reshape", 14, [(0, 3, 4), ints(*r.sample([0, -1, 2], 3))], {"allowzero": 1}),
            Case("Split", 18, [(r.randint(0, 9),)], {"num_outputs": 3}, 3),
        ]
    )


def uninferred(r):
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    condition = np.array([r.random() < 0.5 for _ in range(r.randint(1, 7))])
    return r.choice(
        [
            Case("Compress", 11, [(3, 2), condition], {"axis": r.choice([None, 0, -1])}),
            Case("Attention", 23, [(1, 3, 8), (1, 5, 4), (1, 5, 6)], heads, 4),
            Case("Attention", 23, [(1, 4, 3, 2), (1, 2, 5, 2), (1, 2, 5, 7)], outputs=3),
            Case("BatchNormalization", 9, [(2, 3, 4), *[(3,)] * 4], outputs=5),
            Case("ImageScaler", 7, [(1, 2, 3, 4)], {"bias": [1.0, 1.0]}),
            Case(r.choice(["Affine", "Scale"]), 7, [(2, 3)]),
            Case("Dropout", r.choice([7, 10, 13]), [(2, 3)], outputs=2),
            Case("Dropout", 13, [(2, 3), (1,), np.zeros(1, bool)], outputs=2),
            Case("MeanVarianceNormalization", r.choice([9, 13]), [(1, 2, 3, 4)]),
            Case("LayerNormalization", 13, [(2, 3, 4), (4,)], {"axis": r.choice([-1, 1])}, 3),
            Case("SimplifiedLayerNormalization", 13, [(2, 3, 4), (4,)], outputs=2),
        ]
    )


def axes_and_ranks(r):
    opset, axes = r.choice([7, 10, 11]), r.choice([[0], [-2], [2, 0], [0, -2]])
    shape, int32_axes = (1, 3, 1, 5), np.array([r.randint(-4, 3)], np.int32)
    return r.choice(
        [
            Case("Squeeze", opset, [shape], {"axes": axes}),
            Case("Squeeze", 13, [shape, r.choice([None, ints(), ints(*axes)])]),
            Case("Unsqueeze", opset, [(3, 5)], {"axes": [r.choice([-3, 0]), *axes[1:]]}),
            Case("Concat", opset, [shape, shape], {"axis": axes[0]}),
            Case("Flatten", opset, [shape], {"axis": axes[0]}),
            Case("Transpose", opset, [r.choice([(), shape])]),
            Case("Pad", 18, [shape, ints(1, 2), None, int32_axes]),
            Case("NonZero", 13, [np.ones(r.choice([(), (3,), (2, 2)]), bool)]),
            Case("GroupNormalization", 18, [(1, 4, 3), (2,), (2,)], {"num_groups": 2}),
        ]
    )


def fused_matmul(r):
    given = {name: r.randint(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    left, right = [2, 3, 5], [2, 5, 4]
    for shape, side in ((left, "A"), (right, "B")):
        if given["trans" + side]:
            shape[1:] = shape[:0:-1]
        if given["transBatch" + side]:
            shape[:2] = shape[1::-1]
    if r.random() < 0.3:
        left, right, given = r.choice([left, [5]]), r.choice([[5], [5, 4]]), {}
    return Case(MICROSOFT + "FusedMatMul", 17, [tuple(left), tuple(right)], given)


FAMILIES = [
    *(pool, conv, conv_transpose, unpool, resize, resize_to_fit, range_, slice_, fourier),
    *(broadcasting, empty_tensors, uninferred, axes_and_ranks, fused_matmul),
]


def cases_of(family):
    return [family(random.Random(seed)) for seed in range(CASES)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_size_is_what_the_runtime_writes(read_onnx, family):
    assert judge(read_onnx, cases_of(family)) > CASES // 2


def test_every_rule_for_a_standard_operator_is_judged():
    assert set(rules.STANDARD) <= {case.operator for each in FAMILIES for case in cases_of(each)}


def u8(*shape):
    return np.zeros(shape, np.uint8)


def i32(*shape, fill=0):
    return np.full(shape, fill, np.int32)


SCALE, ZERO = np.float32(0.5), np.uint8(0)
QUANTIZED = [SCALE, ZERO]
POOL = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
LAST, HEADS, GROUPS = {"channels_last": 1}, {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2}
TOKENS, CACHE = (2, 3, 8), (2, 2, 5, 4)
PACKED = {"K": 32, "N": 3, "block_size": 16}
EMBEDDINGS = [i32(2, 3), None, u8(9, 8), u8(9, 8), None, u8(8), u8(8), None]

# The variants that tests/planning/formats/test_onnx_tools.py does not get the tools to write.
CONTRIBUTED = [
    ("Attention", [TOKENS, (8, 24), (24,)], HEADS, 2),
    ("Attention", [TOKENS, (8, 24), (24,), None, (2, *CACHE)], HEADS, 2),
    ("Attention", [TOKENS, (8, 28), (28,)], HEADS | {"qkv_hidden_sizes": [8, 8, 12]}, 1),
    ("BiasGelu", [TOKENS, (8,)], {}, 1),
    ("DequantizeLinear", [u8(2, 3), *QUANTIZED], {}, 1),
    ("EmbedLayerNormalization", [i32(2, 3), None, (9, 8), (9, 8), None, (8,), (8,)], {}, 3),
    ("FastGelu", [TOKENS], {}, 1),
    ("FusedGemm", [(5, 3), (4, 5)], {"transA": 1, "transB": 1, "activation": "Relu"}, 1),
    ("FusedGemm", [(5,), (5, 4)], {"activation": "Relu"}, 1),
    ("GatherBlockQuantized", [u8(5, 16), ints(1, 2, 3), (5, 2)], {"block_size": 16}, 1),
    ("GatherBlockQuantized", [u8(5, 32), ints(1), (5, 2)], {"block_size": 16, "bits": 8}, 1),
    ("Gelu", [TOKENS], {}, 1),
    (
        "GroupQueryAttention",
        [(1, 1, 32), (1, 1, 16), (1, 1, 16), *[(1, 2, 5, 8)] * 2, i32(1, fill=5), np.int32(6)],
        GROUPS,
        3,
    ),
    (
        "GroupQueryAttention",
        [(1, 3, 64), None, None, *[(1, 2, 9, 8)] * 2, i32(1, fill=2), np.int32(3)],
        GROUPS,
        3,
    ),
    ("MatMulBnb4", [(2, 5, 32), u8(48), (6,)], PACKED | {"quant_type": 1}, 1),
    ("MatMulIntegerToFloat", [u8(2, 3, 4), u8(4, 5), SCALE, SCALE], {}, 1),
    ("MatMulNBits", [(2, 5, 32), u8(3, 2, 8), (6,)], PACKED | {"bits": 4}, 1),
    ("MultiHeadAttention", [TOKENS, (2, 7, 8), (2, 7, 12)], HEADS, 1),
    ("MultiHeadAttention", [TOKENS, CACHE, CACHE], HEADS, 1),
    ("MultiHeadAttention", [*[TOKENS] * 3, None, None, None, CACHE, CACHE], HEADS, 3),
    ("NhwcMaxPool", [u8(1, 5, 7, 3)], POOL, 1),
    (
        "QAttention",
        [u8(*TOKENS), u8(8, 24), (24,), SCALE, SCALE, *[None] * 3, (2, *CACHE)],
        HEADS,
        2,
    ),
    (
        "QEmbedLayerNormalization",
        [*EMBEDDINGS, SCALE, SCALE, None, SCALE, SCALE, ZERO, ZERO, None, ZERO, ZERO],
        {},
        2,
    ),
    ("QGemm", [u8(3, 4), *QUANTIZED, u8(5, 4), *QUANTIZED], {"transB": 1}, 1),
    ("QGemm", [u8(4), *QUANTIZED, u8(4, 5), *QUANTIZED], {}, 1),
    ("QLinearAdd", [u8(3, 1), *QUANTIZED, u8(2, 1, 4), *QUANTIZED * 2], {}, 1),
    ("QLinearAveragePool", [u8(1, 5, 7, 3), *QUANTIZED * 2], POOL | LAST, 1),
    ("QLinearConcat", [*QUANTIZED, u8(2, 0), *QUANTIZED, u8(2, 3), *QUANTIZED], {"axis": 0}, 1),
    ("QLinearConv", [u8(1, 5, 7, 3), *QUANTIZED, u8(4, 3, 2, 3), *QUANTIZED * 2], LAST, 1),
    ("QLinearGlobalAveragePool", [u8(1, 5, 7, 3), *QUANTIZED * 2], LAST, 1),
    (
        "QLinearWhere",
        [np.ones((2, 1, 1), bool), u8(3, 1), *QUANTIZED, u8(4), *QUANTIZED * 2],
        {},
        1,
    ),
    ("QuantizeLinear", [(2, 3), SCALE, np.int16(0)], {}, 1),
    ("QuickGelu", [TOKENS], {}, 1),
    ("RotaryEmbedding", [TOKENS, ints(0), (9, 2), (9, 2)], {}, 1),
    ("SkipLayerNormalization", [TOKENS, (3, 8), (8,), (8,)], {}, 4),
    ("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS, (8,)], {}, 4),
    ("TransposeMatMul", [(2, 5, 3), (5, 4)], {"transA": 1}, 1),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes", "outputs"), CONTRIBUTED)
def test_the_runtimes_own_operators(read_onnx, operator, inputs, attributes, outputs):
    assert judge(read_onnx, [Case(MICROSOFT + operator, 17, inputs, attributes, outputs)]) == 1
