"""The models for which no plan is safe, and why."""

from collections.abc import Iterator
from contextlib import contextmanager

from armalloc.errors import TraceError
from armalloc.planning._formats.tflite import kernels
from armalloc.planning._formats.tflite.model import Model, Operator


def title_of(operator: Operator, subgraph: int, position: int) -> str:
    return f"{operator.name or 'operator'} {f'{subgraph}.' if subgraph else ''}{position}"


@contextmanager
def expecting_operands(title: str) -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except (ArithmeticError, LookupError, ValueError):
        raise TraceError(
            f"{title} lacks an operand, an axis or an option that it needs; convert the model again"
        ) from None


def check_operators(model: Model) -> None:
    """Complete the shapes that the kernels complete, and refuse what no plan is safe for."""
    for number, subgraph in enumerate(model.subgraphs):
        for tensor in subgraph.tensors:
            if number and tensor.is_variable:
                raise TraceError(
                    f"the variable {tensor.name!r} is in subgraph {number}, and TFLite Micro"
                    " crashes on such a model once it has an offline plan; use it without one"
                )
        for position, operator in enumerate(subgraph.operators):
            title = title_of(operator, number, position)
            with expecting_operands(title):
                if (
                    fault := _custom_fault(operator, model)
                    if operator.is_custom
                    else _builtin_fault(operator)
                ):
                    raise TraceError(f"{title} {fault}")
            if any(tensor.has_data and not tensor.is_variable for tensor in operator.outputs):
                raise TraceError(f"{title} writes to a constant; convert the model again")


def _custom_fault(operator: Operator, model: Model) -> str | None:
    if operator.name == "ethos-u":
        count = sum(len(subgraph.tensors) for subgraph in model.subgraphs)
        if set(model.plan_lengths) != {count}:
            return (
                "comes from Vela, but the model has no offline plan that matches its tensors, so it"
                " cannot run; compile its source again, without any plan, which Vela would keep"
            )
        return (
            "comes from Vela, which has planned the model and built its offsets in; use it as it is"
        )
    if operator.name == "CIRCULAR_BUFFER" and not operator.outputs[0].is_variable:
        return "keeps its state in its output, which no plan preserves; make that a variable"
    return None


def _builtin_fault(operator: Operator) -> str | None:
    if operator.name in kernels.OTHER_CALLERS:
        return "runs a subgraph in a way that TFLite Micro lacks, so the memory for it is unknown"
    if operator.name == "RESHAPE":
        kernels.complete_reshape(operator)
    elements = kernels.computed_elements(operator)
    if elements is not None and elements != operator.outputs[0].elements:
        return (
            f"writes {elements:,} elements, but {operator.outputs[0].name!r} is declared with"
            f" {operator.outputs[0].elements:,}; convert the model with fixed shapes"
        )
    return None
