"""Operators and NumPy's protocols for values. Each operation adds a layer to their network."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError
from armalloc.runtime import _elementwise

if TYPE_CHECKING:
    from armalloc.runtime._network import Network
    from armalloc.runtime._values import Value

Operator = Callable[[Any, Any], "Value"]
_UFUNC_OPTIONS = {"dtype", "casting", "signature"}
_ADVICE = "Run it as a layer, with net.add_layer(fn, [value], returns=True)"


def _unary(ufunc: np.ufunc) -> Callable[[Any], "Value"]:
    return lambda self: ufunc(self)


def _binary(ufunc: np.ufunc) -> Operator:
    return lambda self, other: ufunc(self, other)


def _equality(ufunc: np.ufunc) -> Any:
    """Anything that is no array or number is simply unequal."""

    def method(self: Any, other: Any) -> Any:
        kinds = Arithmetic, np.ndarray, np.generic, int, float, complex, list, tuple
        is_text = isinstance(other, str | bytes) and self.dtype.kind in "SU"
        is_operand = is_text or isinstance(other, kinds) or hasattr(other, "__array_ufunc__")
        return ufunc(self, other) if is_operand else NotImplemented

    return method


def _augmented(operator: Operator) -> Operator:
    """`x += y` names a new value. As in NumPy, that has the shape and the type of `x`."""

    def method(self: Any, other: Any) -> "Value":
        result = operator(self, other)
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TraceError(
                f"{self.name!r} is {self.dtype} of shape {self.shape}, and cannot take a result "
                f"that is {result.dtype} of shape {result.shape}; write x = x + y, not x += y"
            )
        result = result.astype(self.dtype, copy=False)
        self._network()._outdate(self)
        return result

    return method


def _operators(ufunc: np.ufunc) -> tuple[Operator, Operator, Operator]:
    return _binary(ufunc), lambda self, other: ufunc(other, self), _augmented(_binary(ufunc))


def _power(base: Any, exponent: Any) -> Any:
    """With the short cuts of an array's `**`, which are faster and round differently."""
    if type(exponent) is int and exponent == 2:
        return np.square(base)
    if type(exponent) in (int, float) and base.dtype.kind in "fc":
        if exponent == 0.5:
            return np.sqrt(base)
        if exponent == -1 and type(exponent) is int:
            return np.reciprocal(base)
    return np.power(base, exponent)


class Arithmetic:
    """The base of `Value`. Since `==` adds a layer, look values up in sets and dicts, not lists."""

    name: str
    info: TensorInfo

    def _network(self) -> "Network":
        raise NotImplementedError

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.true_divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __pow__: Operator = _power
    __rpow__, __ipow__ = _operators(np.power)[1], _augmented(_power)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __hash__ = object.__hash__

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> "Value":
        """Converted as by an array's `astype`. Without `copy`, the same type adds no layer."""
        numpy_call = partial(np.ndarray.astype, dtype=dtype, casting=casting)
        if not copy and dtype is not None and self.info.dtype == dtype:
            return self  # type: ignore[return-value]
        result: Value = self._apply("astype", numpy_call, _elementwise.astype, [self], {})
        return result

    def clip(self, min: Any = None, max: Any = None) -> "Value":
        """As `np.clip`."""
        result: Value = self._apply("clip", np.clip, np.clip, [self, min, max], {})
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ + f".{method}" * (method != "__call__")
        if method != "__call__" or ufunc.signature is not None:
            self._refuse(name)
        if unknown := options.keys() - _UFUNC_OPTIONS:
            raise TraceError(
                f"{name} takes no {min(unknown)}= with values, which never change; use its result, "
                "as in y = x + y, or np.where"
            )
        return self._apply(name, partial(ufunc, **options), ufunc, operands, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self._apply("where", np.where, _elementwise.where, args, {})
        if function is np.astype:
            return self.astype(*args[1:], **kwargs)
        if function is np.clip:
            given = dict(inspect.signature(np.clip).bind(*args, **kwargs).arguments)
            operands = [given.pop("a")]
            operands += [given.pop(f"a_{end}", given.get(end)) for end in ("min", "max")]
            if not any(given[key] is not None for key in given.keys() - {"min", "max"}):
                return self._apply("clip", np.clip, np.clip, operands, {})
        self._refuse(f"this call of {function.__module__}.{function.__name__}")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self._refuse("a function that wants an array")

    def __bool__(self) -> NoReturn:
        raise TraceError(
            f"{self.name!r} has no contents until the network runs, so it is neither true nor "
            "false. Use np.where, & and |, or decide within add_layer; compare values with `is`"
        )

    def _refuse(self, what: str) -> NoReturn:
        raise TraceError(
            f"{what} cannot take {self.name!r}, which has no contents until the network runs; only "
            f"arithmetic, ufuncs, np.where, np.clip and astype can. {_ADVICE}"
        )

    def _apply(
        self,
        name: str,
        numpy_call: Callable[..., Any],
        function: Callable[..., Any],
        operands: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Any:
        """`numpy_call` gives the types of the results, from arrays of the operands' types."""
        return self._network()._add_elementwise(name, numpy_call, function, operands, options)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            advice = f". {_ADVICE}" if name[0] != "_" and hasattr(np.ndarray, name) else ""
            raise AttributeError(f"a Value has no attribute {name!r}{advice}")
