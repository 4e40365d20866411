"""Lengths that follow a changing shape, so that `x[x.shape[0] // 2 :]` is right in every run."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

ShapeOf = Callable[[Any], tuple[int, ...]]  # gives a value's shape in one run


def _operator(function: Callable[[int, int], int], reflected: bool = False) -> Any:
    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return Length(function(int(left), int(right)), function, left, right)

    return method


class Length(int):
    """An integer, at the largest shapes, that remembers how it follows from a value's shape.

    It is `function(left, right)` of two lengths or, without a function, axis `right` of the value
    `left`. Only views look at that; everywhere else it is a plain integer.
    """

    function: Callable[[int, int], int] | None
    left: Any
    right: int

    def __new__(cls, largest: int, function: Any, left: Any, right: int) -> "Length":
        self = super().__new__(cls, largest)
        self.function, self.left, self.right = function, left, right
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Length, (int(self), self.function, self.left, self.right)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __rshift__, __lshift__ = _operator(operator.rshift), _operator(operator.lshift)

    def __neg__(self) -> int:
        return Length(-int(self), operator.sub, 0, self)


def as_length(number: Any) -> int:
    """As `operator.index`, which would make a Length a plain integer."""
    return number if isinstance(number, Length) else operator.index(number)


def evaluate(number: Any, shape_of: ShapeOf) -> Any:
    """What a Length is in one run. Anything else stays as it is."""
    if not isinstance(number, Length):
        return number
    if number.function is None:
        return shape_of(number.left)[number.right]
    return number.function(evaluate(number.left, shape_of), evaluate(number.right, shape_of))


def values_in(number: Any) -> Iterator[Any]:
    """The values whose shapes `number` follows."""
    if isinstance(number, Length):
        if number.function is None:
            yield number.left
        else:
            yield from values_in(number.left)
            yield from values_in(number.right)
