"""Plans of public models beside their baselines and TFLite Micro's planner, and of huge graphs.

`--models DIR` holds the models and two tables of bytes. baselines.csv has the plans to match, as
`model`, `as_written` and `inplace_and_reorder`. arenas.csv has a Cortex-M's figures for the suite
`microcontrollers`, as `model`, `kernels`, `head` and `smallest_arena`. The models are under
Apache-2.0 unless marked:

- mlperf_*: github.com/mlcommons/tiny
- tflm_*: github.com/tensorflow/tflite-micro
- mcunet_*: github.com/mit-han-lab/tinyengine (MIT)
- mww_*: github.com/esphome/micro-wake-word-models
- light_*: the onnx package
- minilm_fp32_seq<length>: huggingface.co/Xenova/all-MiniLM-L6-v2, saved as minilm_fp32.onnx
"""

import csv
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from armalloc import Graph, Step, plan_graph, read_graph
from bench._planning_scale import resident_peak
from bench.harness import Figure, Options, Unavailable

SMALL, LARGE = 10_000, 100_000  # steps


def figures(options: Options) -> Iterator[Figure]:
    for shape in (residual_blocks, random_steps):
        yield from scaling(shape)
    if options.models is None:
        raise Unavailable("needs --models DIR with public models and their baselines.csv")
    if not all(map(find_spec, ("onnx", "tflite", "tflite_micro"))):
        raise Unavailable("needs the extras onnx and tflite, and TFLite Micro: make setup")
    with (options.models / "baselines.csv").open() as file:
        baselines = list(csv.DictReader(file))
    seconds, absent = {}, []
    for row in baselines:
        name = row["model"]
        path, dims = locate(name, options.models)
        if not path.exists():
            absent.append(path.name)
            continue
        graph = read_graph(path, dims, kernels="reference" if path.suffix == ".tflite" else None)
        started = time.perf_counter()
        plan = plan_graph(graph, inplace=True, reorder=True)
        seconds[name] = time.perf_counter() - started
        for kind, size, column in (
            ("as written", plan.size_as_written, "as_written"),
            ("in place and reordered", plan.size, "inplace_and_reorder"),
        ):
            yield Figure(f"{name}, {kind}", "B", [size], "baseline", [int(row[column])], 1)
        if path.suffix == ".tflite":
            yield in_the_interpreter(path, graph)
    slowest = max(seconds, key=seconds.__getitem__)
    yield Figure(
        f"planning, slowest of {len(seconds)} ({slowest})", "s", [seconds[slowest]], at_most=1
    )
    if absent:
        raise Unavailable(f"{options.models} lacks {', '.join(dict.fromkeys(absent))}")


def locate(name: str, folder: Path) -> tuple[Path, dict[str, int]]:
    """The file that a row of the baselines stands for, and its dimensions."""
    import onnx

    if name.startswith("light_"):
        return Path(onnx.__file__).parent / f"backend/test/data/light/{name}.onnx", {}
    model, _, length = name.partition("_seq")
    if length:
        return folder / f"{model}.onnx", {"batch_size": 1, "sequence_length": int(length)}
    return folder / f"{name}.tflite", {}


def in_the_interpreter(path: Path, graph: Graph) -> Figure:
    """Raises unless each plan gives the model's own outputs, in exactly the planned bytes."""
    from tests.planning.formats.tflite import interpreter

    def run(model: Path) -> interpreter.Outcome:
        with redirect_stdout(None):  # its wrapper prints a line for each model
            return interpreter.run(model.read_bytes())

    own = run(path)
    for inplace, reorder in ((False, False), (True, False), (False, True), (True, True)):
        plan = plan_graph(graph, inplace, reorder)
        with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
            plan.save(file.name)
            planned = run(Path(file.name))
        if planned.outputs != own.outputs or not planned.head == plan.size <= own.head:
            raise AssertionError(f"{path.name} is planned wrongly: {inplace=}, {reorder=}")
    return Figure(f"{path.stem}, arena head", "B", [planned.head], "own planner", [own.head], 1)


def scaling(shape: Callable[[int], Graph]) -> Iterator[Figure]:
    costs = []
    for count in (LARGE, SMALL):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            costs.append(fresh.submit(cost, shape, count).result())
    (seconds, peak), (small_seconds, small_peak) = costs
    name, peer = f"{shape.__name__.replace('_', ' ')}, {LARGE:,} steps", f"{SMALL:,} steps"
    growth = LARGE / SMALL
    yield Figure(f"{name}, time", "s", [seconds], peer, [small_seconds], 2 * growth)
    yield Figure(f"{name}, memory", "B", [peak], peer, [small_peak], 1.5 * growth)


def cost(shape: Callable[[int], Graph], count: int) -> tuple[float, int]:
    """The CPU seconds and the resident bytes that making and planning a graph take."""
    started, resident = time.process_time(), resident_peak()
    plan_graph(shape(count), inplace=True, reorder=True)
    return time.process_time() - started, resident_peak() - resident


def residual_blocks(count: int) -> Graph:
    """Blocks of two branches, each of which is written in its worse order."""
    rng, sizes, steps, last = random.Random(0), {"x": 1024}, [], "x"
    for block in range(count // 8):
        a, b, c, d, e, f, g, h = (f"{block}{letter}" for letter in "abcdefgh")
        sizes |= dict.fromkeys((a, c), 1024 * rng.randint(2, 8))
        sizes |= dict.fromkeys((b, d), 1024 * rng.randint(2, 8))
        sizes |= dict.fromkeys((e, f, g, h), 1024)
        steps += [Step("widen", [last], [wide]) for wide in (a, b)]
        steps += [Step("relu", [x], [y], inplace=True) for x, y in ((a, c), (b, d))]
        steps += [Step("narrow", [x], [y], scratch=256) for x, y in ((c, e), (d, f))]
        steps += [Step("add", [e, f], [g], inplace=True), Step("flat", [g], [h], view=True)]
        last = h
    return Graph(sizes, steps, ["x"], [last], 64)


def random_steps(count: int) -> Graph:
    """No step cuts this graph in two, so the search for an order gets no help."""
    rng = random.Random(0)
    sizes = {str(at): 64 << rng.randint(0, 5) for at in range(count + 1)}
    steps = []
    for at in range(1, count + 1):
        reads = [str(max(at - rng.randint(1, 30), 0)) for _ in range(2)]
        steps.append(Step("step", reads, [str(at)], inplace=rng.random() < 0.5))
    return Graph(sizes, steps, ["0"], [str(count)], 64)
