"""Small models, built with the interpreter's own copy of the schema."""

import random

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class Model:
    def __init__(self):
        self.root = table("Model", version=3, operatorCodes=[], subgraphs=[], metadata=[])
        self.root.buffers = [table("Buffer")]
        self.main = Subgraph(self)

    def buffer(self, content):
        self.root.buffers.append(table("Buffer", data=np.frombuffer(content, np.uint8)))
        return len(self.root.buffers) - 1

    def add_metadata(self, name, content=b"text"):
        self.root.metadata.append(table("Metadata", name=name, buffer=self.buffer(content)))

    def pack(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


class Subgraph:
    """Tensors are known by their indices."""

    def __init__(self, model):
        self.model, self.index = model, len(model.root.subgraphs)
        self.table = table("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        model.root.subgraphs.append(self.table)

    def tensor(self, shape, type="FLOAT32", scale=None, **fields):
        if scale or type in ("INT4", "INT8", "INT16"):
            scale = scale or 0.05
            scales = {"scale": [scale], "zeroPoint": [fields.pop("zero", 0)]}
            fields["quantization"] = table("QuantizationParameters", **scales)
        fields.setdefault("name", f"t{self.index}.{len(self.table.tensors)}")
        code = getattr(schema.TensorType, type)
        self.table.tensors.append(table("Tensor", shape=list(shape), type=code, **fields))
        return len(self.table.tensors) - 1

    def like(self, tensor):
        self.table.tensors.append(table("Tensor", **vars(self.table.tensors[tensor])))
        self.table.tensors[-1].name = f"t{self.index}.{len(self.table.tensors) - 1}"
        self.table.tensors[-1].buffer, self.table.tensors[-1].isVariable = 0, False
        return len(self.table.tensors) - 1

    def shape(self, tensor):
        return self.table.tensors[tensor].shape

    def input(self, *args, **fields):
        self.table.inputs.append(self.tensor(*args, **fields))
        return self.table.inputs[-1]

    def output(self, *tensors):
        self.table.outputs += tensors

    def constant(self, values, dtype="int32", **fields):
        values = np.asarray(values, dtype)
        buffer = self.model.buffer(values.tobytes())
        return self.tensor(values.shape, fields.pop("type", dtype.upper()), buffer=buffer, **fields)

    def weights(self, shape, dtype="float32", **fields):
        values = np.random.default_rng(len(self.table.tensors)).uniform(-1, 1, shape)
        return self.constant(values if dtype == "float32" else values * 100, dtype, **fields)

    def op(self, name, inputs, outputs=None, options=None, custom=None, **fields):
        """Add an operator and return its first output, by default one like its first input."""
        outputs = [self.like(inputs[0])] if outputs is None else outputs
        code = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        codes = self.model.root.operatorCodes
        codes.append(table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        operator = table("Operator", opcodeIndex=len(codes) - 1, inputs=inputs, outputs=outputs)
        if custom is not None:
            codes[-1].customCode, operator.customOptions = name, list(flexbuffers.Dumps(custom))
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = table(options, **fields)
        self.table.operators.append(operator)
        return outputs[0] if outputs else None

    def dense(self, x, width):
        weights = self.weights((width, self.shape(x)[1]))
        result = self.tensor((1, width))
        return self.op("FULLY_CONNECTED", [x, weights, -1], [result], "FullyConnectedOptions")

    def handle(self, name, type="RESOURCE"):
        result = self.tensor((), type)
        return self.op(
            "VAR_HANDLE", [], [result], "VarHandleOptions", sharedName=name, container=""
        )


def two_branches():
    """Both wide tensors are live at once as written, and the activations could work in place."""
    model = Model()
    main = model.main
    x = main.input((1, 8), name="x")
    wide = [main.op("TANH", [main.dense(x, 64)]) for _ in range(2)]
    main.output(main.op("ADD", [main.dense(each, 4) for each in wide]))
    return model


WIDTH = 8


def random_model(seed):
    """Layers, in-place steps, views, scratch, both kinds of state, and nested control flow."""
    rng, model = random.Random(seed), Model()
    bodies = []  # each takes and gives one row, and may be called again
    start = Subgraph(model)
    for name in "ab":
        start.op("ASSIGN_VARIABLE", [start.handle(name), start.weights((1, WIDTH))], [])
    model.main.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=start.index)

    def body(depth):
        if not bodies or rng.random() < 0.7:
            made = Subgraph(model)
            made.output(fill(made, made.input((1, WIDTH)), depth + 1))
            bodies.append(made.index)
            return made.index
        return rng.choice(bodies)

    def branch(graph, row, depth):
        first = graph.dense(row, 1)
        test = graph.op("LESS", [first, graph.weights((1, 1))], [graph.tensor((1, 1), "BOOL")])
        branches = {"thenSubgraphIndex": body(depth), "elseSubgraphIndex": body(depth)}
        return graph.op("IF", [test, row], [graph.like(row)], "IfOptions", **branches)

    def loop(graph, row, depth):
        test, step = Subgraph(model), Subgraph(model)
        count, _ = test.input((1,), "INT32"), test.input((1, WIDTH))
        test.output(test.op("LESS", [count, test.constant([3])], [test.tensor((1,), "BOOL")]))
        count, carried = step.input((1,), "INT32"), step.input((1, WIDTH))
        step.output(step.op("ADD", [count, step.constant([1])]), fill(step, carried, depth + 1))
        results = [graph.tensor((1,), "INT32"), graph.like(row)]
        indices = {"condSubgraphIndex": test.index, "bodySubgraphIndex": step.index}
        graph.op("WHILE", [graph.constant([0]), row], results, "WhileOptions", **indices)
        return results[1]

    def fill(graph, first, depth):
        values = [first]

        def row(x):
            return x if graph.shape(x) == [1, WIDTH] else graph.dense(x, WIDTH)

        for _ in range(rng.randint(0, 5) if depth else rng.randint(4, 14)):
            x = rng.choice(values[-rng.choice((1, 4)) :])
            width = graph.shape(x)[1]
            match rng.choice("dddttaavmrwsil"):
                case "d":
                    values.append(graph.dense(x, rng.choice((4, WIDTH, 20, 48))))
                case "t":
                    values.append(graph.op("TANH", [x]))
                case "a":
                    other = rng.choice([v for v in values if graph.shape(v) == [1, width]])
                    values.append(graph.op("SUB", [x, other]))
                case "v":
                    column = graph.op("RESHAPE", [x], [graph.tensor((width, 1))])
                    values.append(graph.op("RESHAPE", [graph.op("SIN", [column])], [graph.like(x)]))
                case "m":
                    mean = graph.tensor((1, 1))
                    graph.op("MEAN", [x, graph.constant([1])], [mean], "ReducerOptions", keepDims=1)
                    values.append(graph.op("SUB", [x, mean]))
                case "r":
                    handle = graph.handle(rng.choice("ab"))
                    values.append(graph.op("READ_VARIABLE", [handle], [graph.tensor((1, WIDTH))]))
                case "w":
                    graph.op("ASSIGN_VARIABLE", [graph.handle(rng.choice("ab")), row(x)], [])
                case "s" if not depth:
                    values.append(svdf(graph, x))
                case "i" if depth < 2:
                    values.append(branch(graph, row(x), depth))
                case "l" if depth < 2:
                    values.append(loop(graph, row(x), depth))
        total = row(values[-1])
        for each in rng.sample(values, len(values) // 2):
            total = graph.op("ADD", [total, row(each)])
        return total

    model.main.output(fill(model.main, model.main.input((1, WIDTH)), 0))
    if rng.random() < 0.2:
        model.main.tensor((rng.choice((4, 500)),))  # which nothing uses
    if rng.random() < 0.2:
        model.main.input((rng.choice((4, 500)),))
    return model


def svdf(graph, x, filters=12, memory=3):
    features, times = graph.weights((filters, graph.shape(x)[1])), graph.weights((filters, memory))
    state = graph.tensor((1, filters * memory), isVariable=True)
    result = graph.tensor((1, filters))
    return graph.op(
        "SVDF",
        [x, features, times, graph.weights((filters,)), state],
        [result],
        "SVDFOptions",
        rank=1,
    )
