"""The command line: it runs a script, a module or a string as Python itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType

from microtorch._stand_in import activate

USAGE = """usage: python -m microtorch [--compare] (script.py | -m module | -c code) [arguments]

Runs a program with microtorch in PyTorch's place.

  --compare  run it twice, on PyTorch and on microtorch, and compare the times, the memory and the printed numbers"""


def _run(command: list[str]) -> None:
    program = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(program)
    names["__builtins__"] = builtins
    first, *rest = command
    if first == "-m":
        sys.argv[:] = ["-m", *rest[1:]]
        runpy._run_module_as_main(rest[0])  # type: ignore[attr-defined]  # which is what `python -m` calls
    elif first == "-c":
        sys.argv[:] = ["-c", *rest[1:]]
        if not sys.flags.safe_path:
            sys.path[0] = ""  # which follows the working folder
        exec(compile(rest[0], "<string>", "exec"), names)
    else:
        sys.argv[:], path = command, os.path.abspath(first)
        is_package = pkgutil.get_importer(path) is not None  # a folder or an archive, with a `__main__.py`
        if not sys.flags.safe_path:
            del sys.path[0]  # `python -m` put the working folder there
        if is_package or not sys.flags.safe_path:
            sys.path.insert(0, path if is_package else os.path.dirname(os.path.realpath(path)))
        if is_package:
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", path)
            names.update(__file__=path, __cached__=None, __loader__=loader)
            exec(loader.source_to_code(loader.get_data(path), path), names)


def _refuse(message: str) -> None:
    print(message, file=sys.stderr)
    raise SystemExit(2)


def main() -> None:
    compares = sys.argv[1:2] == ["--compare"]
    command = sys.argv[1 + compares :]
    if command[:1] in (["-h"], ["--help"]):
        return print(USAGE)
    if not command or (command[0].startswith("-") and (command[0] not in ("-m", "-c") or len(command) < 2)):
        _refuse(USAGE)
    if not command[0].startswith("-") and not os.path.exists(command[0]):
        _refuse(f"microtorch: there is no file {command[0]!r}")
    if compares:
        raise SystemExit(import_module("microtorch._stand_in.comparing").compare(command))
    try:
        activate()
    except RuntimeError as error:
        _refuse(str(error))
    try:
        _run(command)
    except Exception as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename == __file__:  # the program's frames come after
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise SystemExit(1) from None
