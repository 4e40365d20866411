"""Random convolutional networks. device.csv has figures for some seeds, so they must stay."""

import math
import random

import numpy as np

from tests.planning.formats.tflite.models import Model, table

SAME, VALID = 0, 1


class Network:
    """Builds layers of one type, whose results neither die out nor saturate."""

    def __init__(self, type, seed=0):
        self.model, self.type, self.rng = Model(), type, random.Random(seed)
        self.main = self.model.main
        self.shape = self.main.shape

    def image(self, shape):
        if self.type == "FLOAT32":
            return self.main.tensor(shape)
        if self.type == "INT16":
            return self.main.tensor(shape, "INT16", 1 / 4096)
        return self.main.tensor(shape, "INT8", 1 / 32, zero=self.rng.randint(-20, 20))

    def input(self, *shape):
        self.main.table.inputs.append(self.image(shape))
        return self.main.table.inputs[-1]

    def resized(self, x, shape):
        """With the quantization of `x`, as pools and pads require."""
        result = self.main.like(x)
        self.main.table.tensors[result].shape = list(shape)
        return result

    def parameters(self, x, shape, axis, per_channel=True):
        """Weights and a bias."""
        count = math.prod(shape)
        values = np.frombuffer(self.rng.randbytes(count), np.int8).reshape(shape).clip(-127)
        channels = shape[axis]
        scale = 1 / 64 / math.sqrt(count / channels)
        bias = [self.rng.randint(-99, 99) for _ in range(channels)]
        if self.type == "FLOAT32":
            return [
                self.main.constant(each * scale, "float32") for each in (values, np.array(bias))
            ]
        weights = self.main.constant(values, "int8")
        biases = self.main.constant(bias, "int64" if self.type == "INT16" else "int32")
        tensors, scales = self.main.table.tensors, channels if per_channel else 1
        for tensor, factor in ((weights, 1), (biases, tensors[x].quantization.scale[0])):
            tensors[tensor].quantization = table(
                "QuantizationParameters",
                scale=[scale * factor] * scales,
                zeroPoint=[0] * scales,
                quantizedDimension=axis if tensor == weights else 0,
            )
        return [weights, biases]

    def _slide(self, x, size, stride, dilation, padding):
        pairs = zip(self.shape(x)[1:3], size, stride, dilation, strict=True)
        return [-(-(n - (k - 1) * d * padding) // s) for n, k, s, d in pairs]

    def conv(self, x, channels, size=(1, 1), stride=(1, 1), dilation=(1, 1), padding=SAME, **more):
        """With `depthMultiplier`, it is depthwise."""
        batch, _, _, depth = self.shape(x)
        if "depthMultiplier" in more:
            name, options = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
            parameters = self.parameters(x, (1, *size, channels), 3)
        else:
            name, options = "CONV_2D", "Conv2DOptions"
            parameters = self.parameters(x, (channels, *size, depth), 0)
        result = self.image((batch, *self._slide(x, size, stride, dilation, padding), channels))
        more |= {"strideH": stride[0], "strideW": stride[1], "padding": padding}
        more |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        return self.main.op(name, [x, *parameters], [result], options, **more)

    def depthwise(self, x, multiplier, *args):
        return self.conv(x, self.shape(x)[3] * multiplier, *args, depthMultiplier=multiplier)

    def pool(self, name, x, size, stride, padding):
        batch, _, _, depth = self.shape(x)
        result = self.resized(x, (batch, *self._slide(x, size, stride, (1, 1), padding), depth))
        fields = {"filterHeight": size[0], "filterWidth": size[1], "padding": padding}
        fields |= {"strideH": stride[0], "strideW": stride[1]}
        return self.main.op(name, [x], [result], "Pool2DOptions", **fields)

    def pad(self, x, down, across):
        amounts = [(0, 0), down, across, (0, 0)]
        shape = [n + sum(each) for n, each in zip(self.shape(x), amounts, strict=True)]
        return self.main.op("PAD", [x, self.main.constant(amounts)], [self.resized(x, shape)])

    def add(self, x, y):
        return self.main.op("ADD", [x, y], [self.image(self.shape(x))], "AddOptions")

    def dense(self, x, width, keeps_axes=False):
        *rest, depth = self.shape(x)
        per_channel = self.rng.random() < 0.5 and self.type == "INT8"  # as CMSIS-NN requires
        parameters = self.parameters(x, (width, depth), 0, per_channel)
        result = self.image((*rest, width) if keeps_axes else (math.prod(rest), width))
        options = {"options": "FullyConnectedOptions", "keepNumDims": keeps_axes}
        return self.main.op("FULLY_CONNECTED", [x, *parameters], [result], **options)

    def window(self, x, stride=None, padding=None):
        """A random size, stride, dilation and padding that suit `x`."""
        rng = self.rng
        size = rng.choice([(3, 3)] * 4 + [(5, 5), (2, 2), (1, 3), (3, 1), (4, 3), (1, 1)])
        stride = stride or rng.choice([(1, 1)] * 4 + [(2, 2), (2, 2), (2, 1), (3, 2)])
        dilation = rng.choice([(1, 1)] * 5 + [(2, 2), (3, 1)])
        padding = rng.choice((SAME, SAME, VALID)) if padding is None else padding
        fits = min(self._slide(x, size, stride, dilation, padding)) > 0
        return size, stride, dilation, padding if fits else SAME

    def block(self, x):
        rng, depth = self.rng, self.shape(x)[3]
        width = rng.choice((3, 8, 12, 16, 24, 40))
        match rng.choice("ccddrrrppejbat"):
            case "c":
                return self.conv(
                    x, width, *self.window(x), fusedActivationFunction=rng.randint(0, 1)
                )
            case "d":
                return self.depthwise(x, rng.choice((1, 1, 2)), *self.window(x))
            case "r":  # an inverted residual
                wide = self.conv(x, depth * rng.randint(1, 3) if depth < 24 else width)
                wide = self.depthwise(wide, 1, *self.window(wide, (1, 1), SAME))
                return self.add(*rng.sample([x, self.conv(wide, depth)], 2))
            case "p":
                size, stride, _, padding = self.window(x)
                return self.pool(
                    rng.choice(("MAX_POOL_2D", "AVERAGE_POOL_2D")), x, size, stride, padding
                )
            case "e":
                x = self.pad(x, *[(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(2)])
                return self.conv(x, width, *self.window(x, padding=VALID))
            case "j":
                left, right = (self.conv(x, width, *self.window(x, (1, 1), SAME)) for _ in range(2))
                tensors = self.main.table.tensors
                tensors[right].quantization = tensors[left].quantization
                result = self.resized(left, (*self.shape(x)[:3], 2 * width))
                return self.main.op(
                    "CONCATENATION", [left, right], [result], "ConcatenationOptions", axis=-1
                )
            case "b":  # squeeze and excite, which needs the whole image
                whole = tuple(self.shape(x)[1:3])
                gate = self.conv(self.pool("AVERAGE_POOL_2D", x, whole, (1, 1), VALID), depth)
                return self.main.op("MUL", [x, gate], [self.image(self.shape(x))], "MulOptions")
            case "a":
                result = self.image(self.shape(x))
                return self.main.op("LEAKY_RELU", [x], [result], "LeakyReluOptions", alpha=0.5)
        return self.dense(x, width, keeps_axes=True)


def random_cnn(seed):
    """Wide at first and narrow later, as strips are for."""
    network = Network(("INT8", "FLOAT32", "INT8", "INT8", "INT16")[seed % 5], seed)
    rng = network.rng
    height = rng.choice((1, rng.randint(6, 20), *[rng.randint(20, 48)] * 5))
    x = network.input(rng.choice((1, 1, 1, 2)), height, rng.randint(6, 32), rng.choice((1, 3, 4)))
    for _ in range(rng.randint(2, 6)):
        x = network.block(x)
        if rng.random() < 0.05:
            network.main.output(x)
    x = network.conv(x, 4, *network.window(x, (2, 2)))
    network.main.output(network.dense(x, rng.choice((2, 10))) if rng.random() < 0.5 else x)
    return network.model
