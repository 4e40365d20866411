"""The table from a file's suffix to its reader and its writer."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from armalloc.errors import TraceError
from armalloc.planning._disk import FilePath
from armalloc.planning._display import plot
from armalloc.planning._formats import c_header, csv_reader, csv_writer, onnx, tflite
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._plans import BlobPlan, Plan
from armalloc.planning._trace import Trace

Subject = Trace | Plan | BlobPlan | GraphPlan
Reader = Callable[[str, Mapping[str, int]], tuple[Trace | Graph, list[str]]]
Writer = Callable[[Any, FilePath], object]


def _read_csv(path: str, dims: Mapping[str, int]) -> tuple[Trace, list[str]]:
    trace, notes = csv_reader.read_table(path)
    if dims:
        notes.append("a CSV trace has no symbolic dimensions, so those given are ignored")
    return trace, notes


@dataclass(frozen=True)
class Format:
    """A reader returns what it read, and notes on what its caller should be told."""

    name: str
    read: Reader = _read_csv  # stored CSV files may have any name
    write: Writer | None = None
    holds: tuple[type, ...] = ()
    # Raises whatever is sure to stop `write`, before the time for a plan is spent.
    foresee: Callable[[Trace | Graph, FilePath], object] = lambda source, path: None
    advice: str = "end the name in .csv"

    @property
    def is_read_as_model(self) -> bool:
        return self.read is not _read_csv


_KINDS: dict[type, str] = {
    Trace: "a trace",
    Plan: "the plan of a trace",
    BlobPlan: "a plan of blobs",
    GraphPlan: "the plan of a graph",
}
_CSV = Format("CSV", write=csv_writer.write, holds=tuple(_KINDS))
_HEADER = Format("a C header", write=c_header.write, holds=(Plan, BlobPlan, GraphPlan))
_PICTURE = Format(
    "a picture",
    write=plot.plot_plan,
    holds=(Plan, GraphPlan),
    foresee=lambda source, path: plot.picture_format(path),
)
_FORMATS = {
    suffix: each
    for suffixes, each in {
        "csv txt": _CSV,
        "onnx": Format("an ONNX model", onnx.read_model),
        "tflite lite tfl": Format(
            "a TensorFlow Lite model",
            tflite.read_model,
            tflite.write,
            (GraphPlan,),
            tflite.require_model,
        ),
        "h hh hpp": _HEADER,
        "png svg svgz pdf eps ps jpg jpeg gif tif tiff webp avif": _PICTURE,
        # Listed only so that no slip of the hand replaces one with CSV.
        "c cc cpp cxx py": Format(
            "source code",
            advice="end the name in .h for a C header, or convert a saved .tflite with xxd -i",
        ),
        "json": Format("JSON", advice="redirect the output of `armalloc plan --json`"),
        "armnn ort pb pt pth pte h5 keras safetensors gguf mlmodel": Format("a model"),
    }.items()
    for suffix in suffixes.split()
}


def format_of(path: FilePath) -> Format:
    """The format that the suffix names. Any other suffix, or none, means CSV."""
    return _FORMATS.get(_suffix(path), _CSV)


def names_tflite(path: FilePath) -> bool:
    return format_of(path).write is tflite.write


def has_unknown_suffix(path: FilePath) -> bool:
    return _suffix(path) not in ("", *_FORMATS)


def _suffix(path: FilePath) -> str:
    _, dot, suffix = os.path.basename(os.fsdecode(path)).rpartition(".")
    return suffix.lower() if dot else ""


def writer_for(path: FilePath, kind: type, source: Trace | Graph) -> Writer:
    """What saves a `kind` of thing, made from `source`, at `path`; or a `TraceError`."""
    chosen = format_of(path)
    if chosen.write is None or not issubclass(kind, chosen.holds):
        base = next(each for each in _KINDS if issubclass(kind, each))
        raise TraceError(
            f"{os.fsdecode(path)}: {_KINDS[base]} cannot be saved as {chosen.name}; {chosen.advice}"
        )
    chosen.foresee(source, path)
    return chosen.write
