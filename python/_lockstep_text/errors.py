import importlib
from types import ModuleType


class InputError(Exception):
    pass


def import_for(purpose: str, module: str, packages: str) -> ModuleType:
    """A library that only some inputs need."""
    try:
        return importlib.import_module(module)
    except ImportError as missing:
        raise InputError(f"{purpose}: {missing}; run `pip install {packages}`") from None


def first_line_of(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def printable(text: str) -> str:
    """With control characters spelled out, but for newlines and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
