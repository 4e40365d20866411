"""The optional dependencies."""

import importlib


def require(module: str, extra: str, purpose: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]} ({error});"
            f" install it with: pip install 'armalloc[{extra}]'"
        ) from error
