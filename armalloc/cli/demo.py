"""Enhance a photograph in planned memory, check the result, and time it beside other ways."""

import argparse
import io
import statistics
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import armalloc as am
from armalloc.cli._console import NO_FIT, SUCCESS, complain, say
from armalloc.cli._demo import PHOTOGRAPH, contenders, numpy_layers, pipeline
from armalloc.planning._disk import require_writable, write_whole

_FRAMES = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", nargs="?", type=Path, default=PHOTOGRAPH, metavar="IMAGE")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("armalloc-demo.png"),
        help="where the result goes, as PNG (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if args.output.exists() and args.output.samefile(args.image):
        raise am.TraceError(f"the result would replace {args.image}; pass another --output")
    require_writable(args.output)
    photo = _read(args.image)
    queue = _queue()
    if queue is None:
        layers, backend = numpy_layers.LAYERS, "CpuAcc"
    else:
        from armalloc.cli._demo import opencl_layers

        layers, backend = opencl_layers.build(queue.context), "GpuAcc"

    network = pipeline.as_network(layers, photo.shape)
    with am.Runtime(queue=queue).load(network, backend) as loaded:
        frame, result = loaded.empty("photo"), loaded.empty("result")
        frame[...] = photo
        loaded.run({"photo": frame}, {"result": result})

        expected = np.empty_like(photo)
        pipeline.run_directly(numpy_layers.LAYERS, np.empty, photo, expected)
        difference = np.abs(result.astype(np.int16) - expected).max()
        trace, copied = loaded.trace, loaded.bytes_copied
        sharers = np.array([len(names.split(" = ")) for names in trace.ids])  # of each buffer
        _report(
            {
                "device": "NumPy on the host" if queue is None else queue.device.name.strip(),
                "pipeline": f"{photo.shape[1]} x {photo.shape[0]}, {sharers.sum()} intermediates",
                "without reuse": f"{sharers @ trace.size:,} bytes",
                "planned": f"{loaded.pool_bytes:,} bytes",
                "lower bound": f"{trace.lower_bound:,} bytes",
                "mapping copied": f"yes, {copied:,} bytes" if copied else "no, 0 bytes",
                "against NumPy": f"differs by at most {difference} of 255",
            }
        )
        if difference > 1:  # rounding may differ by one
            complain("error: the result differs from NumPy's")
            return NO_FIT
        if queue is None:
            _time(contenders.on_numpy(loaded, layers, photo))
        else:
            _time(contenders.on_opencl(loaded, layers, photo, queue))
    _save(result, args.output)
    return SUCCESS


def _queue() -> Any:
    from armalloc.opencl._driver.device import default_queue

    try:
        return default_queue()
    except am.StateError as reason:
        say(f"Running on NumPy: {reason}")
        return None


def _read(path: Path) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # `convert` would clip it to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.array(upright.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise am.TraceError(f"cannot read {path} as a picture: {error}") from None


def _save(result: NDArray[np.uint8], path: Path) -> None:
    from PIL import Image

    encoded = io.BytesIO()
    Image.fromarray(result).save(encoded, "PNG")
    write_whole(path, encoded.getvalue())
    _report({"saved": str(path)})


def _time(entrants: list[contenders.Contender]) -> None:
    rounds = [
        [timeit.timeit(each.frame, number=1) for each in entrants] for _ in range(_FRAMES + 1)
    ]
    say(f"time per frame, median of {_FRAMES}, and memory held:")
    for each, seconds in zip(entrants, zip(*rounds[1:], strict=True), strict=True):
        milliseconds = f"{1e3 * statistics.median(seconds):.2f} ms"
        _report({f"  {each.name}": f"{milliseconds:<12}{each.bytes_held:,} bytes"})


def _report(facts: dict[str, str]) -> None:
    say(*(f"{name:<24}{fact}" for name, fact in facts.items()))
