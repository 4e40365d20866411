"""Models of one operator, for each kernel that does something of its own with memory."""

from functools import partial

import numpy as np
from tflite_micro.tensorflow.lite.micro.compression import compress, spec, spec_builder

from tests.planning.formats.tflite import cnns, models


def reduction(name, type):
    def build(main):
        x, axes = main.input((2, 3, 4, 5, 6), type), main.constant([0])
        return main.op(name, [x, axes], [main.tensor((3, 4, 5, 6), type)], "ReducerOptions")

    return build


def transposed_convolution(type):
    def build(main):
        shape = (1, 6, 6, 3)
        filters, x = main.weights((3, 3, 3, 2), "int8"), main.input((1, 3, 3, 2), type)
        bias = [main.weights((3,), "int16", scale=0.0025)] if type == "INT16" else []
        operands, result = [main.constant(shape), filters, x, *bias], main.tensor(shape, type, 2.0)
        return main.op(
            "TRANSPOSE_CONV", operands, [result], "TransposeConvOptions", strideW=2, strideH=2
        )

    return build


def packed_weights(main):
    weights = main.weights((6, 16), "int8", type="INT4")
    operands, result = [main.input((1, 16), "INT8"), weights, -1], main.tensor((1, 6), "INT8")
    return main.op("FULLY_CONNECTED", operands, [result], "FullyConnectedOptions")


def mirror_pad(main):
    operands = [main.input((3, 3)), main.constant([[1, 1], [1, 1]])]
    return main.op("MIRROR_PAD", operands, [main.tensor((5, 5))], "MirrorPadOptions")


def integer_svdf(main):
    x, features = main.input((2, 8), "INT8"), main.weights((12, 8), "int8")
    times, bias = main.weights((12, 3), "int16"), main.weights((6,), "int32", scale=0.0025)
    operands = [x, features, times, bias, main.tensor((2, 36), "INT16", isVariable=True)]
    return main.op("SVDF", operands, [main.tensor((2, 6), "INT8", 50.0)], "SVDFOptions", rank=2)


def lstm(main):
    x = main.input((2, 3, 4))
    weights = [main.weights((5, width)) for width in (4, 5) for _ in range(4)]
    biases = [main.weights((5,)) for _ in range(4)]
    states = [main.tensor((2, 5), isVariable=True) for _ in range(2)]
    operands = [x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1]
    options = {"options": "UnidirectionalSequenceLSTMOptions", "fusedActivationFunction": 4}
    return main.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [main.tensor((2, 3, 5))], **options)


def fourier_transform(main):
    options = {"T": 0, "fft_length": 32}
    return main.op("SignalRfft", [main.input((20,))], [main.tensor((34,))], custom=options)


def detection(main):
    operands = [
        main.input((1, 6, 4)),
        main.input((1, 6, 3)),
        main.constant([[1] * 4] * 6, "float32"),
    ]
    results = [main.tensor(shape) for shape in ((1, 3, 4), (1, 3), (1, 3), (1,))]
    options = dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 5.0) | {
        "max_detections": 3,
        "max_classes_per_detection": 1,
        "num_classes": 2,
        "nms_score_threshold": 0.0,
        "nms_iou_threshold": 1.0,
    }
    return main.op("TFLite_Detection_PostProcess", operands, results, custom=options)


WITH_SCRATCH = {
    "add_n": lambda main: main.op("ADD_N", [main.input((8,)) for _ in range(5)]),
    "mean": reduction("MEAN", "FLOAT32"),
    "integer sum": reduction("SUM", "INT8"),
    "max": reduction("REDUCE_MAX", "INT8"),
    "min": reduction("REDUCE_MIN", "FLOAT32"),
    "all": reduction("REDUCE_ALL", "BOOL"),
    "transposed int8": transposed_convolution("INT8"),
    "transposed int16": transposed_convolution("INT16"),
    "svdf": lambda main: models.svdf(main, main.input((1, 8))),
} | {
    each.__name__: each
    for each in (packed_weights, mirror_pad, integer_svdf, lstm, fourier_transform, detection)
}


RESHAPING = {
    "GATHER": ((4, 5, 6), [[0, 1, 2]], (4, 1, 3, 6), "GatherOptions", {"axis": -2}),
    "GATHER_ND": ((4, 5, 6), [[0, 1], [2, 3], [1, 1]], (3, 6), None, {}),
    "DEPTH_TO_SPACE": ((1, 2, 2, 8), None, (1, 4, 4, 2), "DepthToSpaceOptions", {"blockSize": 2}),
    "BATCH_MATMUL": ((1, 5, 3), (2, 7, 5), (2, 3, 7), "BatchMatMulOptions", {"adjX": 1, "adjY": 1}),
    "EMBEDDING_LOOKUP": ((4, 5), [0, 2, 1], (3, 5), None, {}),
    "L2_POOL_2D": (
        *((1, 7, 8, 2), None, (1, 3, 3, 2), "Pool2DOptions"),
        {"padding": 1, "strideH": 2, "strideW": 3, "filterHeight": 3, "filterWidth": 2},
    ),
}


def reshaping(name, main):
    shape, second, result, options, fields = RESHAPING[name]
    operands = [main.input(shape)]
    if second:
        operands.append(main.input(second) if isinstance(second, tuple) else main.constant(second))
    if name == "EMBEDDING_LOOKUP":
        operands.reverse()
    return main.op(name, operands, [main.tensor(result)], options, **fields)


def plain(name, type, main, operands=1, options=None, **fields):
    inputs = [main.input((2, 8), type) for _ in range(operands)]
    result = main.tensor((2, 8), type, **fields)
    return main.op(name, inputs, [result], options, **({"beta": 1.0} if options else {}))


def signal(name, shape, result, main, type="INT16", flag=False, **options):
    results = [main.tensor(result, type)] + [main.tensor((), "BOOL")] * flag
    return main.op(name, [main.input(shape, type)], results, custom=options)


def integer_product(main):
    operands = [main.input((2, 5, 30), "INT8"), main.input((2, 30, 70), "INT8")]
    return main.op(
        "BATCH_MATMUL", operands, [main.tensor((2, 5, 70), "INT8")], "BatchMatMulOptions"
    )


def deep_transposed_convolution(main):
    shape = (1, 6, 6, 5)
    filters, x = main.weights((5, 3, 3, 21), "int8"), main.input((1, 3, 3, 21), "INT8")
    operands, result = [main.constant(shape), filters, x], main.tensor(shape, "INT8", 2.0)
    return main.op(
        "TRANSPOSE_CONV", operands, [result], "TransposeConvOptions", strideW=2, strideH=2
    )


def packed_convolution(name, main):
    is_depthwise = name == "DepthwiseConv2D"
    weights = main.weights((1 if is_depthwise else 8, 3, 3, 8), "int8", type="INT4")
    operands = [main.input((1, 4, 4, 8), "INT8"), weights, main.constant([0] * 8, scale=0.0025)]
    fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 1}
    return main.op(
        "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
        operands,
        None,
        f"{name}Options",
        **fields,
    )


def variable_weights(main):
    operands = [main.input((1, 16), "INT8"), main.input((40, 16), "INT8"), -1]
    return main.op(
        "FULLY_CONNECTED", operands, [main.tensor((1, 40), "INT8")], "FullyConnectedOptions"
    )


def running_sum(main):
    return main.op("CUMSUM", [main.input((8,), "INT8"), main.constant(0)], None, "CumsumOptions")


BUILDERS = (
    WITH_SCRATCH
    | {name: partial(reshaping, name) for name in RESHAPING}
    | {
        "open reshape": lambda main: main.op(
            "RESHAPE", [main.input((4, 6))], [main.tensor((2, -1))]
        ),
        "int16 softmax": partial(
            plain, "SOFTMAX", "INT16", options="SoftmaxOptions", scale=1 / 32768
        ),
        "log softmax": partial(plain, "LOG_SOFTMAX", "INT8", scale=1 / 16, zero=127),
        "integer add_n": partial(plain, "ADD_N", "INT8", operands=3),
        "elu": partial(plain, "ELU", "INT8"),
        "delay": partial(signal, "SignalDelay", (3, 20), (3, 20), delay_length=50),
        "framer": partial(
            signal,
            "SignalFramer",
            (20,),
            (1, 90),
            flag=True,
            frame_size=90,
            frame_step=20,
            prefill=False,
        ),
        "overlap": partial(signal, "SignalOverlapAdd", (3, 1, 90), (3, 20), T=7, frame_step=20),
        "stacker": partial(
            signal,
            *("SignalStacker", (40,), (160,)),
            flag=True,
            num_channels=40,
            stacker_left_context=2,
            stacker_right_context=1,
            stacker_step=1,
        ),
        "inverse fourier": partial(
            signal, "SignalIrfft", (258,), (256,), type="FLOAT32", T=0, fft_length=256
        ),
        "int4 convolution": partial(packed_convolution, "Conv2D"),
        "int4 depthwise": partial(packed_convolution, "DepthwiseConv2D"),
    }
    | {
        each.__name__: each
        for each in (integer_product, deep_transposed_convolution, variable_weights, running_sum)
    }
)


def compressed(layers, width):
    """Dense layers with compressed weights. Each is the value that it reads, and its width."""
    model, recipe = models.Model(), spec_builder.SpecBuilder()
    main = model.main
    values = [main.input((1, width))]
    for source, size in layers:
        levels = np.random.default_rng(size).integers(-2, 2, (size, main.shape(values[source])[1]))
        weights = main.constant(levels / 8, "float32")
        recipe.add_tensor(0, weights).with_lut(2, spec.PerTensor())
        result = main.tensor((1, size))
        values.append(main.op("FULLY_CONNECTED", [values[source], weights, -1], [result]))
    main.output(*(value for at, value in enumerate(values) if at not in dict(layers)))
    return bytes(compress(model.pack(), recipe.build()))


def named_model(name):
    """The bytes of a model that device.csv names."""
    kind, _, seed = name.rpartition(" ")
    if kind == "cnn":
        return cnns.random_cnn(int(seed)).pack()
    if kind == "control flow":
        return models.random_model(int(seed)).pack()
    if name == "compressed":
        return compressed([(0, 64), (1, 64), (2, 4)], 64)
    if name == "wide":  # preparing its first layer takes more than running the model
        network = cnns.Network("INT8")
        network.main.output(network.conv(network.conv(network.input(1, 1, 1, 2), 2000), 2))
        return network.model.pack()
    model = models.Model()
    model.main.output(BUILDERS[name](model.main))
    return model.pack()
