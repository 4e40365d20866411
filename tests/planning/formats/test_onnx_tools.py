"""Models as ONNX Runtime's quantiser and optimiser leave them, against what it then writes."""

import numpy as np
import onnx
import pytest

from tests.planning.formats.models import model, sizes
from tests.planning.formats.onnx_judge import session, written

quantization = pytest.importorskip("onnxruntime.quantization")

CNN = """
g (float[n, 3, 13, 11] x) => (float[n, 10] y) <float[4] twice = {1, 1, 2, 2}> {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, w1)
    r1 = Relu(c1)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(r1)
    c2 = Conv<pads = [1, 1, 1, 1], group = 32>(pooled, w2)
    leaky = LeakyRelu(c2)
    sum = Add(leaky, pooled)
    mean = GlobalAveragePool(sum)
    gate = Sigmoid(mean)
    gated = Mul(gate, sum)
    both = Concat<axis = 1>(gated, pooled)
    c3 = Conv(both, w3)
    large = Resize(c3, , twice)
    small = AveragePool<kernel_shape = [3, 3], strides = [3, 3]>(large)
    flat = Flatten(small)
    hidden = Gemm<transB = 1>(flat, w4, b4)
    active = Relu(hidden)
    logits = MatMul(active, w5)
    y = Softmax(logits)
}"""
CNN_WEIGHTS = {
    "w1": (32, 3, 3, 3),
    "w2": (32, 1, 3, 3),
    "w3": (20, 64, 1, 1),
    "w4": (16, 320),
    "b4": (16,),
    "w5": (16, 10),
}

SEQUENCE = """
g (float[5, n, 8] x) => (float[n, 5, 5] y)
<int64[1] second = {1}, float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    all, h, c = LSTM<hidden_size = 8>(x, w, r)
    steps = Squeeze(all, second)
    tokens = Transpose<perm = [1, 0, 2]>(steps)
    product = MatMul(tokens, dense)
    biased = Add(product, bias)
    scaled = Div(biased, root)
    erf = Erf(scaled)
    shifted = Add(erf, one)
    gated = Mul(biased, shifted)
    gelu = Mul(gated, half)
    residual = Add(gelu, tokens)
    normal = LayerNormalization(residual, gain, bias)
    keys = Transpose<perm = [0, 2, 1]>(normal)
    scores = MatMul(normal, keys)
    y = Mul(scores, half)
}"""
SEQUENCE_WEIGHTS = {"w": (1, 32, 8), "r": (1, 32, 8), "dense": (8, 8), "bias": (8,), "gain": (8,)}

MODELS = {
    "cnn": (CNN, CNN_WEIGHTS, (2, 3, 13, 11)),
    "sequence": (SEQUENCE, SEQUENCE_WEIGHTS, (5, 2, 8)),
}


class Samples:
    def __init__(self, feeds):
        self._left = [feeds]

    def get_next(self):
        return self._left.pop() if self._left else None


def untouched(path, feeds):
    pass


def dynamic(path, feeds):
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)


def static(path, feeds, form="QOperator", **extra_options):
    quantization.quantize_static(
        *(path, path, Samples(feeds)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        extra_options=extra_options,
    )


def paired(path, feeds):
    static(path, feeds, "QDQ", UseQDQContribOps=True)


@pytest.mark.parametrize(
    ("name", "quantize", "level", "some_operators"),
    [
        ("cnn", untouched, "ENABLE_EXTENDED", "FusedConv FusedGemm"),
        ("cnn", untouched, "ENABLE_ALL", "FusedGemm"),  # and NCHWc, on most processors
        ("cnn", static, None, "QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearMul"),
        ("cnn", static, "ENABLE_ALL", "QLinearLeakyRelu QLinearSigmoid QLinearSoftmax"),
        ("cnn", paired, None, "DequantizeLinear QuantizeLinear"),
        ("cnn", paired, "ENABLE_ALL", "QLinearConv QLinearGlobalAveragePool"),
        ("sequence", untouched, "ENABLE_ALL", "BiasGelu FusedMatMul"),
        ("sequence", dynamic, None, "DynamicQuantizeLSTM"),
        ("sequence", dynamic, "ENABLE_ALL", "DynamicQuantizeMatMul"),
    ],
)
def test_every_size_is_what_the_runtime_writes(
    read_onnx, tmp_path, name, quantize, level, some_operators
):
    text, weights, shape = MODELS[name]
    source, rng, path = model(text), np.random.default_rng(0), tmp_path / "tool.onnx"
    del source.opset_import[1:]
    for weight, extents in weights.items():
        array = rng.standard_normal(extents, np.float32)
        source.graph.initializer.append(onnx.numpy_helper.from_array(array, weight))
    feeds = {"x": rng.standard_normal(shape, np.float32)}
    onnx.save(source, path)
    quantize(path, feeds)
    if level:
        session(onnx.load(path), level, save_as=path)
    result = onnx.load(path)
    assert set(some_operators.split()) <= {n.op_type for n in result.graph.node if n.domain}

    actual = {name: each.nbytes for name, each in written(result, feeds).items()}
    actual["x"] = feeds["x"].nbytes
    as_saved = read_onnx(result, n=2)
    del result.graph.value_info[:]
    for trace in (as_saved, read_onnx(result, n=2)):
        planned = sizes(trace)
        assert "y" in planned
        assert planned == {name: actual[name] for name in planned}
