"""What is kept of a file, what is refused, and damage."""

import io
import random
import struct
import sys
import warnings
import zipfile

import numpy as np
import pytest

import armalloc as am
from armalloc.planning._formats.tflite import reader
from tests.planning.formats.tflite import interpreter, models
from tests.planning.formats.tflite.models import Model, Subgraph, schema, table

FUZZ_ROUNDS = 120


@pytest.fixture
def read(tmp_path):
    def read(model, **options):
        (tmp_path / "model.tflite").write_bytes(model if isinstance(model, bytes) else model.pack())
        return am.read_graph(tmp_path / "model.tflite", **options)

    return read


@pytest.fixture
def planned(read, tmp_path):
    def planned(model):
        am.plan_graph(read(model), inplace=True, reorder=True).save(tmp_path / "planned.tflite")
        return (tmp_path / "planned.tflite").read_bytes()

    return planned


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(data)


def offline_plans(data):
    root = unpack(data)
    entries = [each for each in root.metadata if each.name == b"OfflineMemoryAllocation"]
    return [root.buffers[each.buffer].data.view("<i4").tolist() for each in entries]


def test_all_else_in_the_file_is_kept(planned):
    model = models.two_branches()
    model.add_metadata("licence", b"its text")
    model.root.description = "two branches"
    model.root.signatureDefs = [table("SignatureDef", signatureKey="serve")]
    model.root.externalBufferGroups = [table("ExternalBufferGroup", name="newer than the reader")]
    file = io.BytesIO(model.pack())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    data = planned(file.getvalue())

    assert zipfile.ZipFile(io.BytesIO(data)).read("labels.txt") == b"cat\ndog\n"
    assert (len(data) - len(file.getvalue())) % 64 == 0
    root = unpack(data)
    assert root.externalBufferGroups[0].name == b"newer than the reader"
    # Without the plan, and in the old order, it packs to the old bytes.
    del root.metadata[-1], root.buffers[-1]
    operators = root.subgraphs[0].operators
    assert [each.opcodeIndex for each in operators] != list(range(len(operators)))
    operators.sort(key=lambda each: each.opcodeIndex)
    again, old = Model(), Model()
    again.root, old.root = root, unpack(file.getvalue())
    assert again.pack() == old.pack()


@pytest.mark.parametrize("gains", [False, True])
@pytest.mark.parametrize("archive", [b"", b"an archive"])
def test_weights_after_the_flatbuffer_move_into_it(command, gains, archive):
    model = Model()
    model.main.output(model.main.op("TANH", [model.main.dense(model.main.input((1, 8)), 64)]))
    expected, appended = interpreter.run(model.pack()).outputs, b""
    for buffer in model.root.buffers[1:]:
        content, buffer.data = buffer.data.tobytes(), None
        buffer.offset, buffer.size = 4096 + len(appended), len(content)
        appended += content + bytes(16)
    data = model.pack().ljust(4096, b"\0") + appended + archive
    report, saved = command(data, *["--inplace"] * gains)
    assert report["has_offsets"] == gains
    assert interpreter.run(saved).outputs == expected
    assert saved.endswith(archive) and saved.count(content) == 1 + bool(archive)


def test_what_tflite_micro_would_not_read_is_not_saved(planned):
    options, sparse, external = (models.two_branches() for _ in range(3))
    options.main.table.operators[1].largeCustomOptionsOffset = 8
    sparse.main.table.tensors[1].sparsity = table("SparsityParameters")
    external.main.table.tensors[1].externalBuffer = 1
    for model, reason in ((options, "options of"), (sparse, "sparse"), (external, "another file")):
        with pytest.raises(am.TraceError, match=reason):
            planned(model)


@pytest.mark.parametrize(
    ("lengths", "advice"),
    [([2], "use it as it is"), ([9], "compile its source"), ([9, 2], "compile"), ([], "compile")],
)
def test_velas_output_is_of_use_only_with_its_own_plan(read, lengths, advice):
    model = Model()
    model.main.op("ethos-u", [model.main.input((4,))], custom={})
    for length in lengths:
        words = np.int32([0, 1, length] + [0] * length)
        model.add_metadata("OfflineMemoryAllocation", words.tobytes())
    with pytest.raises(am.TraceError, match=f"comes from Vela.*{advice}"):
        read(model)


def test_a_git_lfs_pointer_is_named(read):
    with pytest.raises(am.TraceError, match="Git LFS pointer"):
        read(b"version https://git-lfs.github.com/spec/v1\n")


def test_an_earlier_plan_is_replaced(planned):
    once = planned(models.two_branches())
    with pytest.warns(UserWarning, match="has an offline plan already"):
        twice = planned(once)
    assert offline_plans(twice) == offline_plans(once)
    assert interpreter.run(twice) == interpreter.run(once)


def test_weights_variables_handles_and_empty_tensors_get_no_offset(planned):
    model = Model()
    main = model.main
    x = main.input((1, 8))
    y = models.svdf(main, x)
    large = main.input((100,))
    main.output(main.op("NEG", [large]))  # so that a plan gains
    main.op("ASSIGN_VARIABLE", [main.handle("a"), y], [])
    main.output(main.op("NEG", [main.input((0,))]))
    ((version, subgraphs, count, *offsets),) = offline_plans(planned(model))
    assert (version, subgraphs, count) == (1, 1, len(main.table.tensors))
    assert [index for index, offset in enumerate(offsets) if offset != -1] == [
        x,
        y,
        large,
        large + 1,
    ]


def test_a_custom_operator_aliases_nothing_and_keeps_its_place(read, planned):
    model = Model()
    main = model.main
    flat = main.op("RESHAPE", [main.input((2, 4))], [main.tensor((8,))])
    shapeless = main.tensor(())
    result = main.op("RELU", [flat], [main.like(flat), shapeless], custom={})
    main.output(main.op("NEG", [result]), shapeless, main.op("NEG", [main.input((100,))]))
    with pytest.warns(UserWarning, match="no scratch is known for the custom operator 'RELU'"):
        plan, data = am.plan_graph(read(model), inplace=True), planned(model)
    assert len(plan.trace) == 6 and plan.steps[1].barrier
    assert offline_plans(data)[0][3 + shapeless] == -1


def test_operators_stay_where_the_model_refers_to_their_positions(read):
    model = models.two_branches()
    model.add_metadata("model_control_dependencies")
    assert am.plan_graph(read(model), reorder=True).savings == {"reorder": 0}


def test_names_are_unique_text_whatever_the_file_holds(read):
    model = Model()
    for name in ("a", "a", "a #2", None, b"\xff"):
        model.main.output(model.main.input((1,), name=name))
    assert list(read(model).sizes) == ["a", "a #3", "a #2", "tensor 3", "\ufffd"]


def test_either_field_may_hold_the_operator(read):
    for field in ("builtinCode", "deprecatedBuiltinCode"):
        model = models.two_branches()
        setattr(model.root.operatorCodes[1], field, 0)
        assert read(model).steps[1].name == "TANH 1"


def test_dimensions_are_reported_as_ignored(read):
    with pytest.warns(UserWarning, match="dimensions given are ignored"):
        read(models.two_branches(), dims={"batch": 2})


def call(graph, index):
    graph.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=index)


def nest(model):
    caller = model.main
    for _ in range(40):
        body = Subgraph(model)
        call(caller, body.index)
        caller = body


REFUSALS = {
    "variable 't1.0' is in subgraph 1": lambda m: Subgraph(m).tensor((4,), isVariable=True),
    "keeps its state in its output": lambda m: m.main.op("CIRCULAR_BUFFER", [0], custom={}),
    "STABLEHLO_WHILE 7 runs a subgraph": lambda m: m.main.op("STABLEHLO_WHILE", [0]),
    "from within itself": lambda m: call(m.main, 0),
    "subgraph 5, which is missing": lambda m: call(m.main, 5),
    "deeper than the limit": nest,
    "IF 7 lacks": lambda m: m.main.op("IF", [0]),
    "options of another operator": lambda m: m.main.op("IF", [0], None, "WhileOptions"),
    "SVDF 7 lacks": lambda m: m.main.op("SVDF", [0]),
    "STRING .* has no fixed size": lambda m: m.main.input((1,), "STRING"),
    r"\[-1, 4\], has no fixed size": lambda m: m.main.input((-1, 4)),
    "limit of 2 GiB": lambda m: m.main.input((1 << 20, 1 << 20)),
    "more axes than": lambda m: m.main.input((1,) * 33),
    "'x' is written twice": lambda m: m.main.op("NEG", [2], [0]),
    "writes to a constant": lambda m: m.main.op("NEG", [0], [1]),
    "refers to tensor 99": lambda m: m.main.op("NEG", [99], [0]),
    "refers to buffer 99": lambda m: m.main.tensor((1,), buffer=99),
    "has no subgraph": lambda m: m.root.subgraphs.clear(),
    "version 2": lambda m: setattr(m.root, "version", 2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_planned_is_refused_with_the_reason(read, message):
    model = models.two_branches()
    REFUSALS[message](model)
    with pytest.raises(am.TraceError, match=f"model.tflite: .*{message}"):
        read(model)


@pytest.mark.parametrize("limit", reader.LIMITS)
def test_each_limit_is_named(read, monkeypatch, limit):
    monkeypatch.setitem(reader.LIMITS, limit, 0)
    with pytest.raises(am.TraceError, match=f"more {limit} than the limit"):
        read(models.two_branches())


def test_a_plan_past_32_bits_is_not_saved(planned):
    model = Model()
    model.main.output(*(model.main.op("NEG", [model.main.input((1 << 28,))]) for _ in range(3)))
    with pytest.raises(am.TraceError, match="plan is larger than"):
        planned(model)


def test_every_truncation_is_refused(read):
    model = models.two_branches()
    model.add_metadata("licence")
    data = model.pack()
    for size in (*range(64), *range(64, len(data), 61), *range(len(data) - 64, len(data) - 3)):
        with pytest.raises(am.TraceError, match=r"truncated|lacks the mark"):
            read(data[:size])


def test_a_field_that_planning_does_not_read_must_lie_in_the_file_too(read):
    model = models.two_branches()
    model.root.externalBufferGroups = []
    data = bytearray(model.pack())
    struct.pack_into("<I", data, reader.field_place(schema.Model.GetRootAs(data), 8), len(data))
    with pytest.raises(am.TraceError, match="truncated or damaged"):
        read(bytes(data))


def test_damage_gives_a_plan_or_a_trace_error(read, tmp_path):
    samples = []
    for seed in (3, 11):
        model = models.random_model(seed)
        model.main.op("SignalRfft", [0], custom={"T": 0, "fft_length": 8})
        for buffer in model.root.buffers[1:]:  # so that the damage falls on the structure
            buffer.data = np.ones(4, np.uint8)
        samples.append(model.pack())
    rng, outcomes = random.Random(0), set()
    for _ in range(FUZZ_ROUNDS):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            word = rng.choice(
                (0, 1, 2, 4, 2**31 - 1, 2**32 - 1, rng.getrandbits(rng.choice((8, 32))))
            )
            struct.pack_into("<I", data, rng.randrange(8, len(data) - 4, 2), word)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                plan = am.plan_graph(read(bytes(data)), True, True)
                plan.save(tmp_path / "planned.tflite")
                plan.save(tmp_path / "planned.h")
            outcomes.add("planned")
        except am.TraceError:
            outcomes.add("refused")
    assert outcomes == {"planned", "refused"}


def test_a_missing_extra_says_how_to_install_it(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(ImportError, match=r"pip install 'armalloc\[tflite\]'"):
        read(b"")
