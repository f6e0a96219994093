"""Reading a pickle as plain data.

The standard library's unpickler is not made for untrusted input, even with `find_class` overridden: a few bytes can
make it allocate gigabytes, or hash a key for years. This one knows only the opcodes that data needs, calls only the
functions that it is given, and does work in proportion to the pickle's size.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pickle import UnpicklingError
from typing import Any

LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8",
}  # fmt: skip
CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # the others take all above a mark


class Unpickler:
    def __init__(self, data: bytes, find: Callable[[str], Any], load_persistent: Callable[[Any], Any]) -> None:
        self.data, self.find, self.load_persistent = data, find, load_persistent
        self.allowance = 64 * len(data)
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def spend(self, values: Iterable[Any]) -> None:
        """Pay for copying or comparing these, which a pickle can refer to again and again."""
        self.allowance -= sum(1 + len(x) if isinstance(x, str | bytes | tuple | list | dict) else 1 for x in values)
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
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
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
                self.top(dict).update(dict(zip(self.keys(items[::2]), items[1::2], strict=True)))
            else:
                self.top(set).update(self.keys(items))
        elif name == "GLOBAL":
            stack.append(self.find(argument.replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack.append(self.find(".".join(self.keys(self.take("TUPLE2")))))
        elif name == "BINPERSID":
            self.spend(self.top(tuple))
            stack.append(self.load_persistent(stack.pop()))
        elif name == "REDUCE":
            self.spend(self.top(tuple))
            function, arguments = self.take("TUPLE2")
            stack.append(function(*arguments))  # nothing can be called but what `find` returned
        elif name == "BUILD":  # a state_dict's attribute `_metadata`, which only PyTorch's modules read
            stack.pop()
            self.top(OrderedDict)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise UnpicklingError(f"its pickle uses the opcode {name}, which plain data does not need")

    def load(self) -> Any:
        for opcode, argument, _ in pickletools.genops(self.data):
            self.apply(opcode.name, argument)
        return self.stack.pop()
