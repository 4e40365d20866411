"""Planned models in the real interpreter: equal outputs, in the very bytes that the plan says."""

import pickle

import numpy as np
import pytest

import armalloc as am
from armalloc.planning._formats.tflite import kernels
from tests.planning.formats.tflite import interpreter, models
from tests.planning.formats.tflite.models import Model, Subgraph


@pytest.fixture
def judge(tmp_path):
    def judge(model, **options):
        data = model.pack()
        (tmp_path / "model.tflite").write_bytes(data)
        plan = am.plan_graph(am.read_graph(tmp_path / "model.tflite"), **options)
        plan.save(tmp_path / "planned.tflite")
        own = interpreter.run(data)
        planned = interpreter.run((tmp_path / "planned.tflite").read_bytes())
        assert planned.outputs == own.outputs
        assert planned.head == plan.size <= own.head
        return plan

    return judge


def test_each_option_saves_what_it_should(judge):
    assert judge(models.two_branches()).size == 768
    plan = judge(models.two_branches(), inplace=True, reorder=True)
    assert (plan.size, plan.savings, plan.optimal) == (304, {"inplace": 224, "reorder": 240}, True)


@pytest.mark.parametrize("seed", range(16))
def test_random_models(judge, seed):
    model = models.random_model(seed)
    assert judge(model, inplace=True, reorder=True).size <= judge(model).size


def test_the_judge_sees_a_wrong_plan():
    model = models.two_branches()
    honest, count = interpreter.run(model.pack()), len(model.main.table.tensors)
    model.add_metadata("OfflineMemoryAllocation", np.int32([1, 1, count] + [0] * count).tobytes())
    assert interpreter.run(model.pack()).outputs != honest.outputs


BINARY = "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL PRELU SQUARED_DIFFERENCE SUB".split()  # noqa: SIM905


@pytest.mark.parametrize("name", sorted(kernels.IN_PLACE))
def test_each_kernel_on_the_list_works_in_place(judge, name):
    type = "BOOL" if "LOGICAL" in name else "INT8" if name == "QUANTIZE" else "FLOAT32"
    is_binary = name in (*BINARY, "LOGICAL_AND", "LOGICAL_OR")
    # With a broadcast operand on either side, the output can only lie on the other.
    for shapes in ([(2, 3, 8), (8,)], [(3, 1), (2, 3, 8)], [(2, 3, 8)] * 2)[
        : 3 if is_binary else 1
    ]:
        model = Model()
        inputs = [model.main.input(shape, type) for shape in shapes[: 1 + is_binary]]
        result = model.main.tensor((2, 3, 8), "INT32" if name == "CAST" else type, 0.1, name="y")
        options = {"LEAKY_RELU": "LeakyReluOptions"}.get(name)
        model.main.output(model.main.op(name, inputs, [result], options))
        plan = judge(model, inplace=True)
        assert plan.offsets["y"] == plan.offsets[f"t0.{shapes.index((2, 3, 8))}"]


@pytest.mark.parametrize("name", sorted(kernels.VIEWS))
def test_each_view_on_the_list_lies_on_its_source(judge, name):
    model = Model()
    x = model.main.input((1, 8), name="x")
    axis = [model.main.constant([0])] if name == "EXPAND_DIMS" else []
    y = model.main.tensor((1, 1, 8) if axis else (8,), name="y")
    model.main.op(name, [x, *axis], [y], "SqueezeOptions" if name == "SQUEEZE" else None)
    model.main.output(x, y)
    assert judge(model, inplace=True).size == 32


def test_equal_rounded_sizes_do_not_make_a_step_in_place(judge):
    model = Model()
    narrow, wide = model.main.input((4,), "INT8"), model.main.tensor((4,))
    model.main.output(model.main.op("CAST", [narrow], [wide]))
    assert judge(model, inplace=True).size == 32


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


@pytest.mark.parametrize("name", WITH_SCRATCH)
def test_scratch_is_what_the_kernel_asks_for(judge, name):
    model = Model()
    model.main.output(WITH_SCRATCH[name](model.main))
    assert judge(model).steps[0].scratch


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


@pytest.mark.parametrize("name", RESHAPING)
def test_a_shape_that_the_kernel_works_out_must_be_the_declared_one(judge, name):
    shape, second, result, options, fields = RESHAPING[name]
    model = Model()
    main = model.main
    operands = [main.input(shape)]
    if second:
        operands.append(main.input(second) if isinstance(second, tuple) else main.constant(second))
    if name == "EMBEDDING_LOOKUP":
        operands.reverse()
    y = main.op(name, operands, [main.tensor(result)], options, **fields)
    main.output(y)
    judge(model)
    main.shape(y)[-1] = 1
    with pytest.raises(am.TraceError, match=f"{name} 0 writes {np.prod(result)} elements"):
        judge(model)


@pytest.mark.parametrize("type", ["RESOURCE", "INT32"])
def test_a_body_keeps_the_order_of_its_operators_on_a_handle_that_it_is_passed(judge, type):
    model = Model()
    main = model.main

    def branch():  # it would need less if it read the variable after it has assigned it
        body = Subgraph(model)
        handle, x = body.input((), type), body.input((1, 8))
        old, new = body.op("READ_VARIABLE", [handle], [body.tensor((1, 64))]), body.dense(x, 64)
        body.op("ASSIGN_VARIABLE", [handle, new], [])
        body.output(body.op("ADD", [body.dense(new, 8), body.dense(old, 8)]))
        return body.index

    handle = main.handle("a", type)
    main.op("ASSIGN_VARIABLE", [handle, main.weights((1, 64))], [])
    operands = [main.constant([True], "bool"), handle, main.input((1, 8))]
    branches = {"thenSubgraphIndex": branch(), "elseSubgraphIndex": branch()}
    main.output(main.op("IF", operands, [main.tensor((1, 8))], "IfOptions", **branches))
    judge(model, reorder=True)


def test_equal_scratch_is_placed_by_subgraph_and_not_by_time(judge):
    model = Model()
    main = model.main
    for body in (Subgraph(model), Subgraph(model)):
        body.output(body.op("ADD_N", [body.input((1, 8))] * 6))
    x, condition = main.input((1, 8)), main.constant([True], "bool")
    for then in (2, 1):
        branches = {"thenSubgraphIndex": then, "elseSubgraphIndex": 2}
        x = main.op("IF", [condition, x], [main.like(x)], "IfOptions", **branches)
    main.output(x)
    assert judge(model).size == 288


def test_a_reshape_may_leave_one_extent_open(judge):
    model = Model()
    flat = model.main.op("RESHAPE", [model.main.input((4, 6))], [model.main.tensor((2, -1))])
    model.main.output(model.main.op("NEG", [flat], [model.main.tensor((2, 12))]))
    assert judge(model).size == 192


def test_a_subgraph_that_never_runs_is_left_to_the_run_time(judge):
    model = models.two_branches()
    other = Subgraph(model)
    other.output(other.op("NEG", [other.input((300,))]))
    with pytest.warns(UserWarning, match="1 of its subgraphs cannot be reached"):
        assert judge(model, inplace=True).size == 2400


def test_a_search_keeps_the_promises(judge):
    for seed in range(4):
        quick = judge(models.random_model(seed))
        assert judge(models.random_model(seed), time_limit=0.05, threads=1).size <= quick.size
    with pytest.raises(am.PlanError) as refusal:
        judge(models.two_branches(), inplace=True, reorder=True, capacity=303)
    assert refusal.value.proven


def test_a_pickled_plan_still_saves_its_model(judge, tmp_path):
    plan = judge(models.two_branches(), inplace=True, reorder=True)
    pickle.loads(pickle.dumps(plan)).save(tmp_path / "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == (tmp_path / "planned.tflite").read_bytes()
