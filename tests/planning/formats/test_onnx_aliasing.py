"""Views and in-place steps."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

import armalloc as am
from armalloc.planning._formats.onnx import aliasing
from armalloc.planning._formats.onnx.values import Tensor
from tests.planning.formats.models import LIGHT, TRANSFORMER, model
from tests.planning.formats.onnx_judge import REFUSALS, session, written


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
        run_into(session(alone(nodes[step.name], arrays, 18)), nodes[step.name], arrays)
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


def run_into(runner, node, arrays):
    binding = runner.io_binding()
    for bind, names in ((binding.bind_input, set(node.input)), (binding.bind_output, node.output)):
        for name in names:
            array = arrays[name]
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    runner.run_with_iobinding(binding)


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = {f"tensor({name})": np.dtype(name) for name in ("bool", "float16", "double", *INTEGERS)}
TYPES["tensor(float)"] = np.dtype("float32")
SHAPE = (3, 67)


def sample(rng, dtype, shape):
    """No integer is 0, so that any may be a divisor."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    values = rng.uniform(-2, 2, shape) if dtype.kind == "f" else rng.integers(1, 7, shape)
    return np.asarray(values, dtype)


def standard_cases(kind):
    """Inputs, attributes and the operator set: for each version, mix of types and broadcast."""
    rng = np.random.default_rng(0)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.name != kind or schema.domain:
            continue
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        formals = [each for each in schema.inputs if each.option != each.option.Optional]
        letters = list(dict.fromkeys(each.type_str for each in formals))
        choices = [[TYPES[t] for t in allowed[letter] if t in TYPES] for letter in letters]
        layouts = [[SHAPE] * len(formals)]
        if kind == "BatchNormalization":
            layouts = [[SHAPE, *[SHAPE[1:]] * 4]]
        elif schema.inputs[0].option == schema.inputs[0].option.Variadic:
            formals, layouts = formals * 3, [[SHAPE] * count for count in (1, 2, 3)]
        if kind != "BatchNormalization" and len(formals) > 1:
            count = len(formals)
            layouts += [
                [small if at == where else SHAPE for at in range(count)]
                for small in ((), (3, 1))
                for where in range(count)
            ]
        for types, shapes in itertools.product(itertools.product(*choices), layouts):
            chosen = dict(zip(letters, types, strict=True))
            pairs = zip(formals, shapes, strict=False)
            inputs = [sample(rng, chosen[each.type_str], shape) for each, shape in pairs]
            targets = [t for t in TYPES.values() if t.itemsize == types[0].itemsize]
            for attributes in {
                "BitShift": [{"direction": "LEFT"}],
                "Cast": [{"to": helper.np_dtype_to_tensor_dtype(each)} for each in targets],
                "Mod": [{"fmod": 1}] + [{}] * (types[0].kind != "f"),
            }.get(kind, [{"axis": 0}, {}] if kind.endswith("oftmax") else [{}]):
                # ONNX Runtime takes no operator set before 7.
                yield inputs, attributes, max(schema.since_version, 7)


def quantised_cases(kind):
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, ("int8", "uint8")):
        p, q = (sample(rng, dtype, SHAPE) for _ in range(2))
        scale = [np.array(0.5, np.float32), np.array(1, dtype)]
        if kind == "QLinearSoftmax":
            yield [p, *scale, np.asarray(scale[0] / 128), scale[1]], {"opset": 13}, 20
        else:
            second = [q, *scale] if kind in ("QLinearAdd", "QLinearMul") else []
            yield [p, *scale, *second, *scale], {}, 20


@pytest.mark.parametrize("operator", sorted(aliasing.ELEMENTWISE | aliasing.NORMALIZING))
def test_the_runtimes_kernel_is_right_in_place_for_every_type_and_operator_set(operator):
    domain, _, kind = operator.rpartition(".")
    tried, wrong = 0, set()
    for inputs, attributes, opset in (quantised_cases if domain else standard_cases)(kind):
        feeds = {f"in{at}": each for at, each in enumerate(inputs)}
        node = helper.make_node(kind, list(feeds), ["out"], domain=domain, **attributes)
        try:
            runner = session(alone(node, feeds, opset))
            (expected,) = runner.run(None, feeds)
        except REFUSALS:  # the runtime has no kernel for this case
            continue
        tensors = {
            name: Tensor(helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in (feeds | {"out": expected}).items()
        }
        for target in aliasing.overwritable(node, tensors, {"": opset}):
            if feeds[target].nbytes == expected.nbytes:
                arrays = {name: each.copy() for name, each in feeds.items()}
                arrays["out"] = arrays[target].view(expected.dtype)
                run_into(runner, node, arrays)
                tried += 1
                if arrays["out"].tobytes() != expected.tobytes():
                    wrong.add(f"set {opset}, {feeds[target].dtype}, over {target} of {len(feeds)}")
    assert tried and not wrong, sorted(wrong)


@pytest.mark.parametrize(
    ("name", "most"),
    [("inception_v2", 4_014_080), ("shufflenet", 2_885_120), ("squeezenet", 3_928_576)],
)
def test_what_the_options_save_on_the_graphs_that_onnx_ships(name, most):
    graph = am.read_graph(LIGHT / f"light_{name}.onnx")
    assert am.plan_graph(graph, inplace=True, reorder=True).size <= most
