"""Views and in-place steps."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import armalloc as am
from armalloc.planning._formats.onnx import aliasing
from armalloc.planning._formats.onnx.values import Tensor
from tests.planning.formats.models import LIGHT, TRANSFORMER, model
from tests.planning.formats.onnx_judge import session, written


@pytest.fixture
def graph_of(tmp_path):
    def read(source, **dims):
        onnx.save(source, tmp_path / "model.onnx")
        return am.read_graph(tmp_path / "model.onnx", dims)

    return read


def test_which_inputs_a_step_may_lie_on(graph_of):
    graph = graph_of(
        model("""g (float[4, 4] x, float[4, 4] z, float[4] row, int64[2] n) => (float[4, 4] x)
        <float[4] w = {1, 2, 3, 4}, int64[2] square = {2, 2}> {
            both = Add(x, z)
            broadcast = Mul(row, x)
            flags = Less(row, x)
            three = Sum(x, z, both)
            again = Sum(x, z, x)
            normal = BatchNormalization(x, row, row, row, row)
            product = MatMul(x, z)
            kept, mask = Dropout(x)
            masked = Where(mask, x, z)
            flat = Flatten(x)
            shape = Shape(n)
            wide = Concat<axis = 0>(shape, shape)
            weight = Reshape(w, wide)
        }""")
    )
    assert {step.name: step.overwritable for step in graph.steps if step.inplace} == {
        "both": ("x", "z"),
        "broadcast": ("x",),
        "flags": ("x",),  # not row, though it has as many bytes
        "three": ("x", "z"),
        "again": ("z",),
        "normal": ("x",),
        "masked": ("mask", "x", "z"),
    }
    assert [step.name for step in graph.steps if step.view] == ["flat"]


def test_a_model_runs_in_its_planned_arena(graph_of):
    """Each step is the runtime's kernel, on the arena's own bytes."""
    source = model(TRANSFORMER)
    source.graph.node[0].attribute.append(
        helper.make_attribute("value", helper.make_tensor("", onnx.TensorProto.FLOAT, [1], [0.5]))
    )
    feeds = {"ids": np.arange(10).reshape(2, 5), "mask": np.arange(10).reshape(2, 5) % 3}
    expected = written(source, feeds) | feeds
    expected |= {w.name: onnx.numpy_helper.to_array(w) for w in source.graph.initializer}
    graph = graph_of(source, batch=2, seq=5)
    plan = am.plan_graph(graph, inplace=True, reorder=True)
    assert plan.size < am.plan_graph(graph).size
    arena, arrays = np.zeros(plan.size, np.uint8), dict(expected)
    for name, offset in plan.offsets.items():
        arrays[name] = np.ndarray(expected[name].shape, expected[name].dtype, arena, offset)
    for name in feeds:
        arrays[name][...] = feeds[name]
    nodes = {node.output[0]: node for node in source.graph.node}
    for step in plan.steps:
        run_into(nodes[step.name], arrays, opset=18)
    np.testing.assert_array_equal(arrays["out"], expected["out"])


def alone(node, arrays, opset):
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(arrays[name].dtype), None
        )
        for name in dict.fromkeys(node.input)
    ]
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=node.output[0])])
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def run_into(node, arrays, opset):
    runner = session(alone(node, arrays, opset))
    binding = runner.io_binding()
    for bind, names in ((binding.bind_input, set(node.input)), (binding.bind_output, node.output)):
        for name in names:
            array = arrays[name]
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    runner.run_with_iobinding(binding)


def arguments(kind):
    """Inputs and attributes with which an operator runs."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-2, 2, (2, 3, 67)).astype(np.float32)
    p, q = rng.integers(0, 7, (2, 3, 67), np.uint8)
    scale = [np.array(0.5, np.float32), np.array(1, np.uint8)]
    special = {
        "And Or Xor": ([a > 0, b > 0], {}),
        "BatchNormalization": ([a, *abs(b[:1].repeat(4, 0))], {}),
        "BitShift": ([p, q], {"direction": "LEFT"}),
        "BitwiseAnd BitwiseOr BitwiseXor": ([p, q], {}),
        "BitwiseNot": ([p], {}),
        "Cast": ([a], {"to": onnx.TensorProto.INT32}),
        "Equal Greater GreaterOrEqual Less LessOrEqual": ([p, q], {}),
        "Add Div Max Mean Min Mul PRelu Pow Sub Sum": ([a, b], {}),
        "Mod": ([a, b], {"fmod": 1}),
        "Not": ([a > 0], {}),
        "QLinearAdd QLinearMul": ([p, *scale, q, *scale, *scale], {}),
        "QLinearLeakyRelu QLinearSigmoid": ([p, *scale, *scale], {}),
        "QLinearSoftmax": ([p, *scale, scale[0] / 128, scale[1]], {"opset": 13}),
        "Where": ([a > b, a, b], {}),
    }
    return next((special[kinds] for kinds in special if kind in kinds.split()), ([a], {}))


@pytest.mark.parametrize("operator", sorted(aliasing.ELEMENTWISE | aliasing.NORMALIZING))
def test_the_runtimes_kernel_is_right_in_place(operator):
    domain, _, kind = operator.rpartition(".")
    inputs, attributes = arguments(kind)
    feeds = {f"in{at}": np.asarray(each) for at, each in enumerate(inputs)}
    node = helper.make_node(kind, list(feeds), ["out"], domain=domain, **attributes)
    opset = 24 if kind == "Swish" else 20
    expected = written(alone(node, feeds, opset), feeds)["out"]
    tensors = {name: Tensor(0, each.shape) for name, each in (feeds | {"out": expected}).items()}
    targets = [
        n for n in aliasing.overwritable(node, tensors) if feeds[n].nbytes == expected.nbytes
    ]
    assert targets
    for target in targets:
        arrays = {name: each.copy() for name, each in feeds.items()}
        arrays["out"] = arrays[target].view(expected.dtype)
        run_into(node, arrays, opset)
        np.testing.assert_array_equal(arrays["out"], expected, target)


@pytest.mark.parametrize(
    ("name", "most"),
    [("inception_v2", 4_014_080), ("shufflenet", 2_885_120), ("squeezenet", 3_928_576)],
)
def test_what_the_options_save_on_the_graphs_that_onnx_ships(name, most):
    graph = am.read_graph(LIGHT / f"light_{name}.onnx")
    assert am.plan_graph(graph, inplace=True, reorder=True).size <= most


def test_the_manual_lists_the_operators():
    manual = Path(am.__file__).parents[1] / "docs/onnx.md"
    if not manual.exists():
        pytest.skip("needs the checkout")
    section = manual.read_text().partition("## Views and in-place steps")[2].partition("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    listed = aliasing.VIEWS | aliasing.ELEMENTWISE | aliasing.NORMALIZING
    assert set(re.findall(r"`([A-Z]\w+)`", rows)) == {each.rpartition(".")[2] for each in listed}
