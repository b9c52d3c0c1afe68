"""Finds a name in torch that may have moved, without failing at import."""

import pkgutil
from typing import Any


def find(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


def find_or_empty(path: str) -> Any:
    """An empty class stands for what has moved, so that the error on using it names the path."""
    return find(path, type(path, (), {}))
