"""Enhance a photograph in tiles, check the result, and measure it beside the plain ways."""

import argparse
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import armalloc as am
from armalloc.cli._console import NO_FIT, SUCCESS, complain, say
from armalloc.cli._demo import PHOTOGRAPH, contenders
from armalloc.planning._disk import require_writable, write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", nargs="?", type=Path, default=PHOTOGRAPH, metavar="IMAGE")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("armalloc-demo.png"),
        help="where the result goes, as PNG (default: %(default)s)",
    )
    parser.add_argument(
        "--megapixels",
        type=int,
        default=12,
        help="a smaller picture is repeated to this size, to be measured (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if args.output.exists() and args.output.samefile(args.image):
        raise am.TraceError(f"the result would replace {args.image}; pass another --output")
    require_writable(args.output)
    photo = _read(args.image)
    frame = _repeated(photo, args.megapixels)
    height, width = photo.shape[:2]
    repeats = f", repeated to {frame.shape[1]} x {frame.shape[0]}" * (frame.size > photo.size)
    say(f"Enhancing a picture of {width} x {height}{repeats}.")

    outcomes = contenders.on_numpy(frame)
    _report("NumPy", outcomes)
    if queue := _queue():
        outcomes += (on_device := contenders.on_opencl(frame, queue))
        _report(f"OpenCL on {queue.device.name.strip()}", on_device)

    plain, *others = (each.result for each in outcomes)
    difference = max((np.maximum(plain, each) - np.minimum(plain, each)).max() for each in others)
    say("", f"The results differ from the plain call's by at most {difference} of 255.")
    if difference > 1:  # rounding may differ by one
        complain("error: a result differs from NumPy's")
        return NO_FIT
    _save(others[-1][:height, :width], args.output)
    return SUCCESS


def _repeated(photo: NDArray[np.uint8], megapixels: int) -> NDArray[np.uint8]:
    """The photograph and its mirror images, so that it gains no new edge."""
    (height, width), pixels = photo.shape[:2], megapixels * 10**6
    if height * width >= pixels:
        return photo
    wide = max(width, min(math.isqrt(pixels * 4 // 3), pixels // height))
    high = max(height, pixels // wide)
    return np.pad(photo, ((0, high - height), (0, wide - width), (0, 0)), "symmetric")


def _queue() -> Any:
    from armalloc.opencl._driver.device import default_queue

    try:
        return default_queue()
    except am.StateError as reason:
        say("", f"OpenCL is left out: {reason}")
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
    Image.fromarray(result).save(encoded, "PNG", compress_level=1)
    write_whole(path, encoded.getvalue())
    say(f"Saved {path}.")


def _report(title: str, outcomes: list[contenders.Outcome]) -> None:
    say("", f"{title}: the time of a frame, and the memory beside the picture and its result")
    for name, _, seconds, nbytes in outcomes:
        say(f"  {name:<22}{1e3 * seconds:8.1f} ms{nbytes:14,} bytes")
