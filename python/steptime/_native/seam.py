"""Makes Python functions and types from the declarations in a C++ header, such as python/binding/seam.h."""

import ast
import ctypes
import enum
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple


class CType(NamedTuple):
    """`convert` makes a Python value fit for `ctype`."""

    ctype: Any
    convert: Callable[[Any], Any]


def _text(value: str | bytes | os.PathLike[str] | None) -> bytes:
    return value.encode(errors="surrogateescape") if isinstance(value, str) else os.fsencode(value or "")


def _address(value: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(getattr(value, "_cdata", value))  # torch keeps the address of an object's C++ half there


def _number(value: Any) -> Any:
    return 0 if value is None else value


_BUILT_IN = {
    "void": CType(None, _number),
    "bool": CType(ctypes.c_bool, _number),
    "int": CType(ctypes.c_int, _number),
    "double": CType(ctypes.c_double, _number),
    "std::int64_t": CType(ctypes.c_int64, _number),
    "std::uint64_t": CType(ctypes.c_uint64, _number),
    "const char*": CType(ctypes.c_char_p, _text),
}


def _without_comments(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text())


def _typed_names(text: str, separator: str) -> list[tuple[str, str]]:
    """The type and the name of each parameter or field."""
    parts = (part.strip().rpartition(" ") for part in text.split(separator) if part.strip())
    return [(kind, name) for kind, _, name in parts]


def _struct_type(name: str, fields: dict[str, CType]) -> CType:
    """Python makes one by naming its fields. A tuple of them in order serves too."""

    def set_fields(struct: ctypes.Structure, **values: Any) -> None:
        for key, value in (dict.fromkeys(fields) | values).items():
            setattr(struct, key, fields[key].convert(value))

    layout = [(key, field.ctype) for key, field in fields.items()]
    struct = type(name, (ctypes.Structure,), {"_fields_": layout, "__init__": set_fields})
    return CType(struct, lambda v: v if isinstance(v, struct) else struct(**dict(zip(fields, v, strict=True))))


@functools.cache
def _array_type(item: CType) -> CType:
    """Array in python/binding/c_call.h."""
    layout = [("data", ctypes.POINTER(item.ctype)), ("size", ctypes.c_size_t)]
    array = type("Array", (ctypes.Structure,), {"_fields_": layout})
    return CType(array, lambda items: array((item.ctype * len(items))(*map(item.convert, items)), len(items)))


class Header:
    """`names` has its enums, constants, structs and callback types. Its includes are looked for in `folders`."""

    def __init__(self, path: Path, folders: tuple[Path, ...] = ()) -> None:
        self._text = _without_comments(path)
        self._types = dict(_BUILT_IN)
        self.names: dict[str, Any] = {}
        included = (folder / name for name in re.findall(r'#include "(.+)"', self._text) for folder in folders)
        everything = self._text + "".join(_without_comments(file) for file in included if file.exists())
        for name, members in re.findall(r"enum class (\w+) : std::uint8_t \{([\w,\s]*)\}", everything):
            self.names[name] = enum.IntEnum(name, members.upper(), start=0)
            self._types[name] = CType(ctypes.c_uint8, _number)
        for name, value in re.findall(r"""constexpr [\w:]+ (\w+) = (-?[\d']+|"[^"]*");""", everything):
            self.names[name.upper()] = ast.literal_eval(value.replace("'", ""))
        for name, result, parameters in re.findall(r"using (\w+) = (.+) \(\*\)\((.*)\);", self._text):
            returned = ctypes.c_void_p if result.endswith("*") else self._type(result).ctype  # the callee owns a text
            taken = (self._type(kind).ctype for kind, _ in _typed_names(parameters, ","))
            self.names[name] = ctypes.CFUNCTYPE(returned, *taken)
            self._types[name] = CType(self.names[name], lambda callback: callback)
        for name, body in re.findall(r"struct (\w+) \{(.*?)\};", self._text, re.DOTALL):
            self._types[name] = _struct_type(name, {key: self._type(kind) for kind, key in _typed_names(body, ";")})
            self.names[name] = self._types[name].ctype

    def bind(self, library: ctypes.CDLL, namespace: str, check: Callable[[], None]) -> dict[str, Any]:
        """The functions of one namespace, without their prefix. `check` runs after each that is not noexcept."""
        section = self._text.partition(f"namespace {namespace} {{")[2].partition('extern "C" {')[2].partition("}")[0]
        functions = {}
        for result, name, parameters, noexcept in re.findall(r"(\S.*) (\w+)\(([^)]*)\)( noexcept)?;", section):
            function = functions[name.partition("_")[2]] = library[name]
            function.restype = self._type(result).ctype
            function.argtypes = [_parameter(self._type(kind)) for kind, _ in _typed_names(parameters, ",")]
            function.errcheck = functools.partial(_finish_call, None if noexcept else check)
        return functions

    def _type(self, name: str) -> CType:
        if name.startswith("Array<"):
            return _array_type(self._type(name.removeprefix("Array<").removesuffix(">")))
        if name.endswith("*") and name not in self._types:
            return CType(ctypes.c_void_p, _address)
        return self._types[name]


def _parameter(kind: CType) -> Any:
    """What ctypes takes as the type of an argument."""
    return kind.ctype if kind.convert is _number else SimpleNamespace(from_param=kind.convert)


def _finish_call(check: Callable[[], None] | None, result: Any, *_: Any) -> Any:
    if check is not None:
        check()
    return result.decode(errors="replace") if isinstance(result, bytes) else result
