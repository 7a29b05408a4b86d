"""Parses a pickle of the protocols 2 to 5 into a description of it. Nothing is imported or called.

A pickle is a program for a stack machine. Where Python's own machine would call a function, this
one notes a `Call`. It does not even build dicts and sets, since hashing a file's keys could take
any amount of time. The caller decides what each call stands for.
"""

import dataclasses
import struct
from collections.abc import Container
from typing import Any

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import clear_paced, share_gil
from gpuio.formats._errors import quoted

MAX_PICKLE_BYTES = 100_000_000
MAX_INSTRUCTIONS = 32_000_000
"""A tensor takes about 32, and a number in a list takes one."""
MAX_ARGUMENTS = 8
"""No call needs more. Many calls can share one long tuple, so a caller copies at most so many."""
MAX_INTEGER_BYTES = 1024
MAX_LINE_BYTES = 1024

_INSTRUCTIONS_PER_TURN = 250
_MODULES_OF_PYTHON_2 = {"__builtin__": "builtins"}
"""Python 3 writes these names too, in the protocol 2."""


@dataclasses.dataclass(frozen=True, slots=True)
class Global:
    """A class, a function or a constant, by its module's name and its own, joined with a dot."""

    name: str


class Call:
    """An object that the pickle makes by calling a global, and what it then does to that object."""

    __slots__ = ("arguments", "function", "items", "state")

    def __init__(self, function: str, arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.items: list[Any] | None = None
        """What is added to it. For a mapping, keys alternate with their values."""
        self.state: Any = None
        """What Python would pass to its `__setstate__`, or put among its attributes."""


DICT, SET, FROZENSET = "builtins.dict", "builtins.set", "builtins.frozenset"
PERSISTENT_ID = "persistent id"
"""The function of a `Call` that refers to data outside the pickle. Its arguments are the id."""


class IncompletePickle(Exception):
    """The data ends before the pickle does."""


class PickleParser:
    """Parses one pickle. Its values are numbers, text, bytes, lists, tuples, globals and calls."""

    def __init__(self, allowed: Container[str], start: int = 0) -> None:
        """`allowed` has the names of the globals that the pickle may use."""
        self.position = start
        """The offset of the next instruction, or once the pickle is parsed, that of its end."""
        self._allowed = allowed
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        """A mark starts a new stack. These are the ones below the current stack."""
        self._memo: list[Any] = []
        self._instructions = 0

    def parse(self, data: bytes) -> Any:
        """Return the pickle's value. After IncompletePickle, call this again with longer data."""
        try:
            while not self._run_turn(data):
                self._instructions += _INSTRUCTIONS_PER_TURN
                if self._instructions >= MAX_INSTRUCTIONS:
                    raise FormatError(
                        f"its pickle has more instructions than the limit of {MAX_INSTRUCTIONS}"
                    )
                share_gil()
            value = self._stack.pop()
        except FormatError:
            raise
        except (IndexError, TypeError, ValueError):
            raise FormatError(f"its pickle is damaged at byte {self.position}") from None
        clear_paced(self._memo)
        return value

    def _run_turn(self, data: bytes) -> bool:
        """Run some instructions, and return whether the last was the pickle's end.

        This has the instructions that every tensor needs, with the most frequent first.
        """
        at, size, stack, memo = self.position, len(data), self._stack, self._memo
        try:
            for _ in range(_INSTRUCTIONS_PER_TURN):
                if at >= size:
                    raise IncompletePickle
                code = data[at]
                after = at + _LENGTHS[code]
                if after > size:
                    raise IncompletePickle
                if code in (_LONG_BINPUT, _BINPUT):
                    index = data[at + 1] if code == _BINPUT else _uint32(data, at + 1)[0]
                    if index == len(memo):
                        memo.append(stack[-1])
                    else:
                        self._remember(index, stack[-1])
                elif code == _BINGET:
                    stack.append(memo[data[at + 1]])
                elif code == _BININT1:
                    stack.append(data[at + 1])
                elif code == _MARK:
                    self._outer_stacks.append(stack)
                    stack = self._stack = []
                elif code == _TUPLE:
                    items, stack = stack, self._outer_stacks.pop()
                    stack.append(tuple(items))
                    self._stack = stack
                elif code in (_REDUCE, _NEWOBJ):
                    arguments = stack.pop()
                    if type(stack[-1]) is not Global or type(arguments) is not tuple:
                        raise TypeError
                    stack[-1] = Call(stack[-1].name, arguments)
                elif code == _BINUNICODE:
                    if (after := after + _uint32(data, at + 1)[0]) > size:
                        raise IncompletePickle
                    stack.append(data[at + 5 : after].decode("utf-8", "surrogatepass"))
                elif code in _NUMBERS:
                    stack.append(_NUMBERS[code].unpack_from(data, at + 1)[0])
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code == _MEMOIZE:
                    memo.append(stack[-1])
                elif code == _BINPERSID:
                    stack[-1] = Call(PERSISTENT_ID, stack[-1])
                elif code in _TUPLE_LENGTHS:
                    if len(stack) < (count := _TUPLE_LENGTHS[code]):
                        raise IndexError
                    stack[-count:] = [tuple(stack[-count:])]
                elif code == _STOP:
                    at = after
                    return True
                else:
                    after = self._run_other(code, data, at + 1, after)
                    stack = self._stack
                at = after
            return False
        finally:
            self.position = at

    def _run_other(self, code: int, data: bytes, start: int, end: int) -> int:
        """Run an instruction whose fixed argument is `data[start:end]`. Return where it ends."""
        stack, number = self._stack, int.from_bytes(data[start:end], "little")
        if code in _SIZED_VALUES:
            if number > MAX_PICKLE_BYTES:
                raise ValueError
            if end + number > len(data):
                raise IncompletePickle
            stack.append(_SIZED_VALUES[code][1](data[end : end + number]))
            return end + number
        if code == _LONG_BINGET:
            stack.append(self._memo[number])
        elif code == _EMPTY_LIST:
            stack.append([])
        elif code in (_EMPTY_DICT, _EMPTY_SET):
            stack.append(Call(DICT if code == _EMPTY_DICT else SET, ()))
        elif code == _APPEND:
            self._add([stack.pop()], is_mapping=False)
        elif code == _SETITEM:
            self._add([stack.pop(-2), stack.pop()], is_mapping=True)
        elif code in (_APPENDS, _ADDITEMS, _SETITEMS):
            self._add(self._pop_mark(), is_mapping=code == _SETITEMS)
        elif code == _FROZENSET:
            items = self._pop_mark()
            self._stack.append(Call(FROZENSET, (items,)))
        elif code == _BUILD:
            state = stack.pop()
            if type(stack[-1]) is not Call:
                raise TypeError
            stack[-1].state = state
        elif code in (_GLOBAL, _INST):
            module, end = _line(data, end)
            name, end = _line(data, end)
            stack.append(self._global(module, name))
            if code == _INST:  # Its class is named first, since that says more about the file.
                raise ValueError
        elif code == _STACK_GLOBAL:
            stack.append(self._global(stack.pop(-2), stack.pop()))
        elif code == _INT:  # Python 2 writes an integer of more than 32 bits as text.
            digits, end = _line(data, end)
            stack.append(int(digits))
        elif code == _POP and stack:
            stack.pop()
        elif code in (_POP, _POP_MARK):
            self._pop_mark()
        elif code == _PROTO:
            if not 2 <= number <= 5:
                raise FormatError(f"its pickle has the protocol {number}, and gpuio reads 2 to 5")
        elif code != _FRAME:  # A frame only tells a reader how much to buffer.
            raise FormatError(
                f"its pickle has the instruction {bytes([code])!r} at byte {start - 1}, "
                "which gpuio does not understand: is it damaged?"
            )
        return end

    def _remember(self, index: int, value: Any) -> None:
        """Put a value anywhere but at the memo's end. Python 2 starts with the index 1."""
        if index == 1 and not self._memo:
            self._memo += (None, value)
        else:
            self._memo[index] = value

    def _pop_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items

    def _add(self, items: list[Any], is_mapping: bool) -> None:
        target = self._stack[-1]
        if type(target) is list and not is_mapping:
            target += items
        elif type(target) is not Call or (is_mapping and len(items) % 2):
            raise TypeError
        elif target.items is None:
            target.items = items
        else:
            target.items += items

    def _global(self, module: object, name: object) -> Global:
        if type(module) is not str or type(name) is not str:
            raise TypeError
        joined = f"{_MODULES_OF_PYTHON_2.get(module, module)}.{name}"
        if joined not in self._allowed:
            raise FormatError(
                f"its pickle uses {quoted(joined)}, which gpuio does not understand, and nothing "
                "in a file is ever run. If you trust the file, read it with "
                "torch.load(weights_only=False), and save only its tensors and plain values"
            )
        return Global(joined)


def _line(data: bytes, start: int) -> tuple[str, int]:
    """Return the line of text at an offset, and the offset of what follows it."""
    end = data.find(b"\n", start, start + MAX_LINE_BYTES)
    if end < 0:
        raise IncompletePickle if len(data) < start + MAX_LINE_BYTES else ValueError
    return data[start:end].decode(), end + 1


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _text_or_bytes(data: bytes) -> str | bytes:
    """Decode a string of Python 2, which had one type for both."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _integer(data: bytes) -> int:
    if len(data) > MAX_INTEGER_BYTES:
        raise FormatError(
            f"its pickle has an integer of {len(data)} bytes, and the limit is {MAX_INTEGER_BYTES}"
        )
    return int.from_bytes(data, "little", signed=True)


# The instructions have the names that Python's module `pickletools` documents.
_MARK, _STOP, _POP, _POP_MARK, _PROTO, _FRAME = b"(.01\x80\x95"
_BINPUT, _LONG_BINPUT, _MEMOIZE, _BINGET, _LONG_BINGET = b"qr\x94hj"
_INT, _BININT1, _BINUNICODE, _TUPLE, _EMPTY_LIST, _EMPTY_DICT, _EMPTY_SET = b"IKXt]}\x8f"
_APPEND, _APPENDS, _SETITEM, _SETITEMS, _ADDITEMS, _FROZENSET = b"aesu\x90\x91"
_GLOBAL, _STACK_GLOBAL, _INST, _REDUCE, _NEWOBJ, _BUILD, _BINPERSID = b"c\x93iR\x81bQ"

_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_TUPLE_LENGTHS = {0x85: 1, 0x86: 2, 0x87: 3}
_NUMBERS = {
    ord("M"): struct.Struct("<H"),  # BININT2
    ord("J"): struct.Struct("<i"),  # BININT
    ord("G"): struct.Struct(">d"),  # BINFLOAT
}
_SIZED_VALUES: dict[int, tuple[int, Any]] = {
    0x8C: (1, _text),  # SHORT_BINUNICODE
    0x8D: (8, _text),  # BINUNICODE8
    ord("U"): (1, _text_or_bytes),  # SHORT_BINSTRING
    ord("T"): (4, _text_or_bytes),  # BINSTRING
    ord("C"): (1, bytes),  # SHORT_BINBYTES
    ord("B"): (4, bytes),  # BINBYTES
    0x8E: (8, bytes),  # BINBYTES8
    0x96: (8, bytearray),  # BYTEARRAY8
    0x8A: (1, _integer),  # LONG1
    0x8B: (4, _integer),  # LONG4
}
"""Each of these has a size in so many bytes, and then that much data for a function to convert."""
_ARGUMENT_BYTES = {
    **dict.fromkeys((_BINPUT, _BINGET, _BININT1, _PROTO), 1),
    **dict.fromkeys((_LONG_BINPUT, _LONG_BINGET, _BINUNICODE), 4),
    _FRAME: 8,
    **{code: number.size for code, number in _NUMBERS.items()},
    **{code: nbytes for code, (nbytes, _) in _SIZED_VALUES.items()},
}
_LENGTHS = [1 + _ARGUMENT_BYTES.get(code, 0) for code in range(256)]
"""The length of each instruction, without any data whose length varies."""
_uint32 = struct.Struct("<I").unpack_from
