"""The shapes that a model declares, and the values that its user gives to their dimensions."""

import shlex
from collections.abc import Mapping

import onnx

from armalloc.errors import TraceError
from armalloc.planning._formats.onnx import protos
from armalloc.planning._formats.onnx.values import Tensor, Value, extents, tensor_of

_DEFAULTS_SINCE_IR = 4  # before it, every initializer had to be listed as an input too


class Declarations:
    """Resolves declared shapes, and keeps account of which of `dims` were of any use."""

    def __init__(self, dims: Mapping[str, int], notes: list[str]) -> None:
        self._dims = dims
        # A name that `dims` overrides on some axis stands for no one extent, wherever it appears.
        self._overridden: set[str] = set()
        self._notes = notes
        self._used: set[str] = set()
        self._relied_on = False
        # Editing a model often leaves its declared shapes behind. One wrong one discredits all.
        self._is_trusted = True
        # But where inference errs on the large side, so do the shapes that were declared by it.
        self._may_exceed = False

    def inputs(self, model: onnx.ModelProto) -> dict[str, Value]:
        """The inputs that are not weights. Any open axis can be called ``input[axis]``."""
        weights = protos.weight_names(model.graph)
        defaults = {each.name: each.dims for each in model.graph.initializer}
        inputs: dict[str, Value] = {}
        missing: list[str] = []
        for value in model.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                place = f"{value.name}[{axis}]"
                if not dim.WhichOneof("value") or dim.dim_value < 0 or dim.dim_param in ("?", "-1"):
                    dim.dim_param = place
                elif dim.dim_param and place in self._dims:
                    self._overridden.add(dim.dim_param)
                    dim.dim_param = place
            shape = extents(value.type, self._dims)
            if value.name in weights:
                if model.ir_version < _DEFAULTS_SINCE_IR or not self._is_replaced(value):
                    continue
                pairs = zip(shape or (), defaults[value.name], strict=True)
                shape = [given if isinstance(given, int) else default for given, default in pairs]
            if shape is None:
                raise TraceError(
                    f"the size of the input {value.name!r} is unknown: it is not a tensor with a"
                    " declared shape; export the model with tensors of known rank as its inputs"
                )
            self._used |= _names(value.type)
            missing += [extent for extent in shape if isinstance(extent, str)]
            known = tuple(extent for extent in shape if isinstance(extent, int))
            inputs[value.name] = Tensor(value.type.tensor_type.elem_type, known)
        if missing:
            example = dict.fromkeys(missing, 1)
            options = " ".join(f"--dim {shlex.quote(f'{name}=1')}" for name in example)
            unknown = ", ".join(repr(name) for name in self._dims if name not in self._used)
            raise TraceError(
                f"these symbolic dimensions need values: {', '.join(example)};"
                f" give them as in {options} or, in Python, dims={example}"
                + "; axes that share a name but differ in size are given as INPUT[AXIS]"
                * (len(example) < len(missing))
                + (f"; no input has a dimension called {unknown}" if unknown else "")
            )
        return inputs

    def _is_replaced(self, value: onnx.ValueInfoProto) -> bool:
        """Whether the user means to feed an input that has a default."""
        names = _names(value.type)
        if names and names.isdisjoint(self._dims):
            self._notes.append(
                f"the input {value.name!r} is taken for a constant, its default;"
                f" if you feed it, give {min(names)!r} a value"
            )
        return not names.isdisjoint(self._dims)

    def take(self, kind: onnx.TypeProto | None) -> Tensor | None:
        """The declared tensor, if it leaves nothing open and declarations are to be trusted."""
        if kind is None or not self._is_trusted or not (tensor := self._tensor(kind)):
            return None
        self._used |= _names(kind)
        self._relied_on = True
        return tensor

    def compare(self, kind: onnx.TypeProto, actual: Tensor, disputed: bool) -> None:
        """Test a declaration against the truth. Inference gets a `disputed` operator wrong."""
        stated = self._tensor(kind)
        if stated and stated.count != actual.count:
            self._may_exceed |= disputed
            self._is_trusted &= self._may_exceed and stated.count > actual.count
            if self._relied_on and not self._is_trusted:
                raise TraceError(
                    f"some sizes rest on declared shapes, but those are out of date: one says"
                    f" {list(stated.shape)} where the model gives {list(actual.shape)};"
                    " correct them"
                )

    def _tensor(self, kind: onnx.TypeProto) -> Tensor | None:
        return None if _names(kind) & self._overridden else tensor_of(kind, self._dims)

    def remedy(self, kind: onnx.TypeProto | None) -> str:
        """What would make `take` succeed."""
        if not self._is_trusted:
            return "the model's declared shapes are out of date, so correct them"
        names = sorted(_names(kind).difference(self._dims)) if kind else []
        if names and self._overridden.isdisjoint(names):
            return f"give {', '.join(map(repr, names))} a value, with dims or --dim"
        return "declare its largest shape in the graph's value_info"

    def note_unused(self, graph: onnx.GraphProto) -> None:
        nodes = protos.nested_nodes(graph.node)
        declared = {
            name
            for each in (graph, *(body for node in nodes for body in protos.subgraphs(node)))
            for value in (*each.input, *each.value_info, *each.output)
            for name in _names(value.type)
        }
        self._notes.extend(
            f"no size depends on the dimension {name!r}, so its value is ignored"
            if name in declared
            else f"the model has no symbolic dimension {name!r}, so its value is ignored"
            for name in self._dims
            if name not in self._used
        )


def _names(kind: onnx.TypeProto) -> set[str]:
    return {dim.dim_param for dim in kind.tensor_type.shape.dim if dim.dim_param}
