"""Planned models in the real interpreter: equal outputs, in the very bytes that the plan says."""

import pickle

import numpy as np
import pytest

import armalloc as am
from armalloc.planning._formats.tflite import kernels
from tests.planning.formats.tflite import interpreter, models
from tests.planning.formats.tflite.models import Model, Subgraph
from tests.planning.formats.tflite.operators import RESHAPING, WITH_SCRATCH, reshaping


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


@pytest.mark.parametrize("name", WITH_SCRATCH)
def test_scratch_is_what_the_kernel_asks_for(judge, name):
    model = Model()
    model.main.output(WITH_SCRATCH[name](model.main))
    assert judge(model).steps[0].scratch


@pytest.mark.parametrize("name", RESHAPING)
def test_a_shape_that_the_kernel_works_out_must_be_the_declared_one(judge, name):
    model, result = Model(), RESHAPING[name][2]
    main = model.main
    y = reshaping(name, main)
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
