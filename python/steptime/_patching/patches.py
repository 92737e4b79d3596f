"""Attribute replacements that are undone together."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Patches(contextlib.ExitStack):
    """An exit stack that can also replace attributes."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or object until this stack exits."""
        # vars() keeps a staticmethod wrapped, and tells an owner's attribute from an inherited one.
        before = dict(getattr(owner, "__dict__", {}))
        if _is_data_descriptor(type(owner), name):
            before.setdefault(name, getattr(owner, name))
        setattr(owner, name, value)
        if name in before:
            self.callback(setattr, owner, name, before[name])
        else:
            self.callback(delattr, owner, name)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Likewise, but raises AttributeError where there is nothing to replace."""
        getattr(owner, name)
        self.set(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of the owner's function, or method of any kind, go to `wrapper`, which gets the original first."""
        before = vars(owner)[name]
        original = getattr(before, "__func__", before)
        wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        self.set(owner, name, type(before)(wrapped) if isinstance(before, classmethod | staticmethod) else wrapped)

    def wrap_everywhere(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        """Likewise for a module's function, and in every module that has imported it, under whatever name."""
        original = getattr(module, name)
        wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        if getattr(module.__spec__, "_initializing", False):  # nothing can have imported it yet
            setattr(module, name, wrapped)
        else:
            _rebind(original, wrapped)
        self.callback(_rebind, wrapped, original)  # a fresh search also finds the modules that were imported meanwhile

    def set_environment(self, name: str, value: str | None) -> None:
        """None unsets the variable."""
        self.callback(_put_in_environment, name, os.environ.get(name))
        _put_in_environment(name, value)


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        # type() and object's lookup, because lazy modules import on any attribute access.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({name: new for name, value in list(namespace.items()) if value is old})


def _put_in_environment(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _is_data_descriptor(kind: type, name: str) -> bool:
    """Whether the attribute is a slot or a property, whose value is not in the owner's __dict__."""
    return hasattr(getattr(kind, name, None), "__set__")
