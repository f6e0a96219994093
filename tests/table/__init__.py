"""The op table. Each module here lists `ROWS`, and test_ops.py runs every check on every row."""

import pkgutil
from dataclasses import replace
from importlib import import_module


def all_rows():
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name not in ("growing", "row")]
    return [replace(row, family=name) for name in names for row in import_module(f"{__name__}.{name}").ROWS]
