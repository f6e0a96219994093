"""Reading a pickle as plain data.

The standard library's unpickler is not made for untrusted input, even with `find_class` overridden: a few bytes can
make it allocate gigabytes, or hash a key for years. This one knows only the opcodes that data needs, calls only the
functions that it is given, and does work in proportion to the pickle's size.
"""

import pickletools
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import PurePath
from pickle import UnpicklingError
from typing import Any, TypeVar

T = TypeVar("T")

LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # the others take all above a mark
SIZED = (str, bytes, bytearray, tuple, list, dict)


class Draft:
    """Stands for a value that cannot be made until the pickle gives its state, from which `finish` makes it."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish, self.memo_keys = finish, list[int]()


def _cost(value: Any) -> int:
    return 1 + (len(value) if isinstance(value, SIZED) else len(str(value)) if isinstance(value, PurePath) else 0)


def _from_python_2(string: str, encoding: str) -> str | bytes:
    """Its strings held both text and bytes."""
    raw = string.encode("latin1")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        return raw


class Unpickler:
    """`known` has what each name that the pickle may use stands for."""

    encoding = "utf-8"  # of Python 2's strings

    def __init__(self, data: bytes, load_persistent: Callable[[Any], Any] = lambda identity: None) -> None:
        self.data, self.load_persistent = data, load_persistent
        self.known: dict[str, Any] = {}
        self.drafts = 0
        self.allowance = 64 * len(data)
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def spend(self, values: Iterable[Any]) -> None:
        """Pay for copying or comparing these, which a pickle can refer to again and again."""
        self.allowance -= sum(map(_cost, values))
        if self.allowance < 0:
            raise UnpicklingError("its pickle asks for far more work than its size accounts for")

    def keys(self, keys: list[Any]) -> list[Any]:
        """Check that these are quick to hash."""
        self.spend(keys)
        for key in keys:
            for part in key if isinstance(key, tuple) else [key]:
                if isinstance(part, tuple) or (isinstance(part, int) and part.bit_length() > 64):
                    raise UnpicklingError("its pickle has a key that is a nested tuple or a huge number")
        return keys

    def find(self, name: str) -> Any:
        if name not in self.known:
            raise UnpicklingError(
                f"it needs {name[:100]}, and only tensors and plain values are read, so that no code runs; "
                "in PyTorch, save a state_dict() of those"
            )
        return self.known[name]

    def give_attributes(self, owner: T, attributes: Any) -> T:
        """Set attributes, but none that would stand in for a part of the owner's class, such as a method."""
        for name in self.keys(list(dict.keys(attributes))):
            if type(name) is not str or hasattr(type(owner), name) or (name.startswith("__") and name.endswith("__")):
                raise UnpicklingError(f"its pickle gives a {type(owner).__name__} the attribute {name!r:.100}")
        vars(owner).update(attributes)
        return owner

    def build(self, state: Any) -> None:
        target = self.top(Draft | Namespace | OrderedDict)
        if not isinstance(target, Draft):
            self.give_attributes(target, state)  # for an OrderedDict, the `_metadata` of a state_dict
            return
        self.spend(tuple.__iter__(state))
        self.stack[-1] = target.finish(state)
        self.memo.update(dict.fromkeys(target.memo_keys, self.stack[-1]))
        self.drafts -= 1

    def take(self, name: str) -> list[Any]:
        if name in OPERANDS:
            return [self.stack.pop() for _ in range(OPERANDS[name])][::-1]
        items, self.stack = self.stack, self.marked.pop()
        return items

    def top(self, kind: Any) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise UnpicklingError(f"its pickle changes a {type(self.stack[-1]).__name__}, which is not allowed")
        return self.stack[-1]

    def apply(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in LITERALS or name in CONSTANTS:
            stack.append(CONSTANTS.get(name, argument))
        elif name in ("SHORT_BINSTRING", "BINSTRING"):
            stack.append(_from_python_2(argument, self.encoding))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            key = len(self.memo) if argument is None else argument
            self.memo[key] = stack[-1]
            if isinstance(stack[-1], Draft):
                stack[-1].memo_keys.append(key)
        elif name in ("BINGET", "LONG_BINGET"):
            if isinstance(self.memo[argument], Draft):
                raise UnpicklingError("its pickle uses a NumPy value before it is complete")
            stack.append(self.memo[argument])
        elif name in CONTAINERS:
            stack.append(CONTAINERS[name]())
        elif name == "MARK":
            self.marked.append(stack)
            self.stack = []
        elif name.startswith(("TUPLE", "APPEND", "SETITEM", "ADDITEMS")):
            items = self.take(name)
            if name.startswith("TUPLE"):
                self.stack.append(tuple(items))
            elif name.startswith("APPEND"):
                self.top(list).extend(items)
            elif name.startswith("SETITEM"):
                for key, item in zip(self.keys(items[::2]), items[1::2], strict=True):
                    self.top(dict)[key] = item
            else:
                self.top(set).update(self.keys(items))
        elif name == "GLOBAL":
            stack.append(self.find(argument.replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack.append(self.find(".".join(self.keys(self.take("TUPLE2")))))
        elif name == "BINPERSID":
            self.spend(self.top(tuple))
            stack.append(self.load_persistent(stack.pop()))
        elif name in ("REDUCE", "NEWOBJ"):
            self.spend(self.top(tuple))
            function, arguments = self.take("TUPLE2")
            stack.append(function(*arguments))  # nothing can be called but what `find` returned
            self.drafts += isinstance(stack[-1], Draft)
        elif name == "BUILD":
            self.build(stack.pop())
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise UnpicklingError(f"its pickle uses the opcode {name}, which plain data does not need")

    def load(self) -> Any:
        for opcode, argument, _ in pickletools.genops(self.data):
            self.apply(opcode.name, argument)
        if self.drafts:
            raise UnpicklingError("its pickle leaves a NumPy value incomplete")
        return self.stack.pop()
