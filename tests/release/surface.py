"""Lists what a program may rely on: each public name, its arguments, and each command's flags."""

import argparse
import enum
import importlib
import inspect

from armalloc.cli import _parser

MODULES = [
    *("armalloc", "armalloc.numpy", "armalloc.opencl", "armalloc.errors", "armalloc.memory"),
    *("armalloc.planning", "armalloc.planning.files", "armalloc.runtime", "armalloc.cli"),
]
PROTOCOLS = {"__enter__", "__exit__", "__call__", "__len__", "__getitem__"}


def shown(default):
    """Python 3.10 lists a flag's members from the highest."""
    if not isinstance(default, enum.Flag) or not default:
        return repr(default)
    names = "|".join(each.name for each in type(default) if each and each in default)
    return f"<{type(default).__name__}.{names}: {default.value}>"


def arguments(function):
    """Such as ["a", "b=1", "*c=2"], where a star means by keyword only. None where unknown."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        "*" * (each.kind is each.KEYWORD_ONLY)
        + each.name
        + ("" if each.default is each.empty else f"={shown(each.default)}")
        for each in parameters
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def members(name, kind):
    if issubclass(kind, enum.Enum):
        return {f"{name}.{each}": [repr(kind[each].value)] for each in kind.__members__}
    if issubclass(kind, BaseException):
        return {f"{name} is a {base.__name__}": None for base in kind.__mro__[1:-3]}
    return {
        f"{name}.{each}": None if each in PROTOCOLS else arguments(getattr(kind, each))
        for each in dir(kind)
        if each in PROTOCOLS or not each.startswith("_")
    }


def surface():
    found, described = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = None if isinstance(thing, enum.EnumMeta) else arguments(thing)
            if isinstance(thing, type) and thing not in described:
                found |= members(path, thing)
                described.add(thing)
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in {"": _parser(), **commands.choices}.items():
        for action in parser._actions:
            for flag in action.option_strings:
                found[f"armalloc {command} {flag}"] = None
    return found
