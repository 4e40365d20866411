import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from armalloc import TraceError
from armalloc.planning import read_trace
from tests.planning.formats.models import (
    FUNCTIONS,
    LIGHT,
    SEQUENCES,
    TRANSFORMER,
    model,
    sizes,
    table,
)


@pytest.mark.parametrize(
    ("name", "count", "total", "peak"),
    [
        ("bvlc_alexnet", 25, 7_804_736, 2_239_488),
        ("densenet121", 669, 321_084_320, 8_429_568),
        ("inception_v1", 144, 37_244_480, 6_422_528),
        ("inception_v2", 372, 85_146_048, 6_422_528),
        ("resnet50", 177, 150_853_440, 9_633_792),
        ("shufflenet", 204, 57_673_984, 3_110_912),
        ("squeezenet", 67, 28_793_728, 6_308_352),
        ("vgg19", 47, 125_747_008, 25_690_112),
        ("zfnet512", 23, 19_442_112, 9_124_608),
    ],
)
def test_the_graphs_that_onnx_ships(name, count, total, peak):
    trace = read_trace(LIGHT / f"light_{name}.onnx")
    assert (len(trace), trace.total_bytes, trace.lower_bound) == (count, total, peak)


def test_what_lives_and_for_how_long(read_onnx):
    graph = model("""
        g (float[4] x, float[2] idle, float[4] w) => (float[4] early, float[4] y, float[4] k)
        <float[4] w = {1, 2, 3, 4}> {
            c = Constant<value = float[1] {2}>()
            k = Mul(w, c)
            early = Add(x, k)
            kept, mask = Dropout(early)
            dead = Neg(kept)
            noise = RandomUniformLike(w)
            y = Add(kept, noise)
        }""")
    trace = read_onnx(graph)
    assert table(trace) == {
        "x": (0, 1, 16),
        "idle": (0, 1, 8),
        "early": (0, 5, 16),
        "kept": (1, 5, 16),
        "dead": (2, 3, 16),
        "noise": (3, 5, 16),
        "y": (4, 5, 16),
    }
    assert set(trace.alignment) == {4}


@pytest.mark.parametrize(("batch", "seq"), [(1, 8), (3, 5)])
def test_computed_shapes_match_a_real_run(read_onnx, batch, seq):
    graph, ids = model(TRANSFORMER), np.ones((batch, seq), np.int64)
    planned = sizes(read_onnx(graph, batch=batch, seq=seq))
    assert set(planned) == {"ids", "mask", *(n.output[0] for n in graph.graph.node)} - {
        "table",
        "width",
    }
    run = ReferenceEvaluator(graph).run(list(planned), {"ids": ids, "mask": ids})
    assert list(planned.values()) == [np.asarray(value).nbytes for value in run]


def test_shapes_are_computed_by_the_models_own_operator_set(read_onnx):
    graph = model(
        """g (float[n] x) => (float[?] y) <int64 zero = {0}> {
            shape = Shape(x)
            length = Gather(shape, zero)
            list = Unsqueeze<axes = [0]>(length)
            ones = ConstantOfShape<value = int64[1] {1}>(list)
            positions = NonZero(ones)
            y = Tile(x, list)
        }""",
        opset=11,
    )
    planned = sizes(read_onnx(graph, n=5))
    assert (planned["positions"], planned["y"]) == (40, 100)


def test_dimensions(read_onnx):
    with pytest.raises(TraceError, match=r"need values: batch, seq; .*--dim batch=1 --dim seq=1"):
        read_onnx(model(TRANSFORMER))
    with pytest.raises(TraceError, match="Add node 'hidden' is invalid"):
        read_onnx(model(TRANSFORMER), batch=1, seq=9)  # past the table of positions
    for value in (-1, 1.5, "1", 2**63):
        with pytest.raises(TraceError, match="dimension 'batch'"):
            read_onnx(model(TRANSFORMER), batch=value, seq=1)
    unnamed = model("g (float[?, 2] x) => (float[?, 2] y) { y = Relu(x) }")
    with pytest.raises(TraceError, match=r"--dim 'x\[0\]=1'"):
        read_onnx(unnamed)
    with pytest.warns(UserWarning, match="no symbolic dimension 'typo'"):
        assert sizes(read_onnx(unnamed, typo=1, **{"x[0]": 3})) == {"x": 24, "y": 24}


def test_local_functions_are_inlined(read_onnx):
    assert list(table(read_onnx(model(FUNCTIONS))).values()) == [
        (0, 1, 24),
        (0, 2, 24),
        (1, 3, 48),
        (2, 3, 96),
    ]


def test_a_function_of_another_operator_set(read_onnx):
    text = """g (float[4] x) => (float[?] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : %d]> F (a) => (b) { c = Relu(a)  b = Neg(c) }"""
    assert read_onnx(model(text % 15)).size.tolist() == [16, 16, 16]
    with pytest.raises(TraceError, match="'F' uses another version of Relu"):
        read_onnx(model(text % 13))


@pytest.mark.parametrize("training", [0, 1])
def test_dropout_makes_an_activation_of_a_weight_only_in_training(read_onnx, training):
    graph = model(f"""g (float[2] x) => (float[2] y)
        <float[2] w = {{1, 2}}, bool t = {{{training}}}>
        {{ d = Dropout(w, , t)  y = Add(d, x) }}""")
    assert ("d" in sizes(read_onnx(graph))) == training


def test_a_sequence_takes_the_bytes_of_its_tensors(read_onnx):
    assert list(sizes(read_onnx(model(SEQUENCES))).values()) == [
        *(56, 56, 8, 112, 88),
        *(8, 8, 16, 16, 88),
    ]


@pytest.mark.parametrize(
    ("kind", "size"),
    [("INT4", 3), ("BOOL", 5), ("FLOAT8E5M2", 5), ("BFLOAT16", 10), ("COMPLEX128", 80)],
)
def test_element_sizes(read_onnx, kind, size):
    graph = model("g (float[5] x) => (float[5] x) { }")
    graph.graph.input[0].type.tensor_type.elem_type = getattr(onnx.TensorProto, kind)
    assert sizes(read_onnx(graph)) == {"x": size}


def test_external_weights_may_be_absent_but_external_shapes_are_read(tmp_path):
    graph = model("g (float[6] x) => (float[?, ?] y) { r = Reshape(x, shape)  y = MatMul(r, w) }")
    arrays = {"shape": np.array([2, 3]), "w": np.ones((3, 50), np.float32)}
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    path = tmp_path / "MODEL.ONNX"
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(graph, str(path), "protobuf", save_as_external_data=True, **options)
    (tmp_path / "w").unlink()
    assert sizes(read_trace(path)) == {"x": 24, "r": 24, "y": 400}
    (tmp_path / "shape").unlink()
    with pytest.raises(TraceError, match="size of 'r' is unknown"):
        read_trace(path)


def test_short_external_attributes_and_scales_are_read(tmp_path):
    graph = model("""g (float[1, 12] x) => (float[?, ?] y) {
        s = Constant<value = int64[1] {2}>()
        fours = ConstantOfShape<value = int64[1] {4}>(s)
        scales = Constant<value = float[2] {1, 0.5}>()
        wide = Tile(x, fours)
        y = Resize(wide, , scales)
    }""")
    for node in graph.graph.node[:3]:  # only raw data is moved out
        stored = node.attribute[0].t
        stored.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(stored), node.output[0])
        )
    path = tmp_path / "model.onnx"
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(graph, str(path), save_as_external_data=True, **options)
    assert (tmp_path / "data").stat().st_size >= 24
    assert sizes(read_trace(path)) == {"x": 48, "wide": 16 * 48, "y": 8 * 48}


def test_a_cast_to_an_activations_type_is_still_evaluated(read_onnx):
    graph = model("""g (float[1] x) => (float[?] y) <int64 n = {3}, float z = {0}, float d = {1}> {
        limit = CastLike(n, x)  y = Range(z, limit, d) }""")
    assert sizes(read_onnx(graph))["y"] == 12


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = NonZero(x)", "size of 'y' is unknown: the NonZero node"),
        ("y = Tile(x, data)", "size of 'y' is unknown: the Tile node"),
        ("y = Cast<to = 8>(x)", "holds strings"),
        ("y = Reshape(x, five)", r"do not fill the shape \[5\]"),
        ("y = Relu(later)  later = Relu(x)", "'later', which no earlier node makes"),
        ("y = Relu(x)  y = Neg(x)", "'y' is defined twice"),
        ("z = Relu(x)", "no node makes the output 'y'"),
    ],
)
def test_no_size_is_guessed(read_onnx, body, message):
    graph = model(
        f"g (float[4] x, int64[1] data) => (float[?] y)<int64[1] five = {{5}}> {{ {body} }}"
    )
    with pytest.raises(TraceError, match=message):
        read_onnx(graph)


@pytest.mark.parametrize("kind", ["seq(float[4])", "float[]"])
def test_an_input_of_unknown_extent(read_onnx, kind):
    with pytest.raises(TraceError, match="size of the input 'x' is unknown"):
        read_onnx(model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no ONNX graph"),
        (b"id,lower,upper,size\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_file_that_is_no_model(read_onnx, data, message):
    with pytest.raises(TraceError, match=message):
        read_onnx(data)


def test_a_stride_of_zero_which_crashes_older_releases_of_onnx(read_onnx):
    pool = "y = MaxPool<kernel_shape = [2], strides = [0]>(x)"
    with pytest.raises(TraceError, match=r"crashed|MaxPool node 'y' is invalid"):
        read_onnx(model(f"g (float[1, 1, 8] x) => (float[?, ?, ?] y) {{ {pool} }}"))


def nested(depth):
    body = "v0 = Neg(x)"
    for level in range(depth):
        body = f"""v{level + 1} = If(flag) <
            then_branch = a () => (float[4] v{level}) {{ {body} }},
            else_branch = b () => (float[4] e) {{ e = Neg(x) }}>"""
    return model(f"g (float[4] x, bool flag) => (float[4] v{depth}) {{ {body} }}")


def test_the_limit_on_nesting(read_onnx):
    assert len(read_onnx(nested(24))) == 3
    with pytest.raises(TraceError, match="deeper than the limit of 24"):
        read_onnx(nested(25))


def test_functions_that_would_never_finish_inlining(read_onnx):
    main = "g (float[4] x) => (float[4] y) { y = local.F0(x) }"
    define = '<domain: "local", opset_import: ["local" : 1]> F%d (a) => (b) { %s }'
    with pytest.raises(TraceError, match="calls itself"):
        read_onnx(model(main + define % (0, "b = local.F0(a)")))
    doubling = (define % (n, f"c = local.F{n + 1}(a) b = local.F{n + 1}(c)") for n in range(22))
    with pytest.raises(TraceError, match="more nodes than the limit"):
        read_onnx(model(main + "".join(doubling)))
