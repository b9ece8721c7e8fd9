"""What a function's result depends on, as far as can be seen from outside: its code, and the user's code and values
that it names. Code counts as it was compiled, so comments do not, and neither does a file that was edited since.
"""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import numbers
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

LONGEST = 1000  # A longer collection is data, and counts by its length alone.


def describe(function: object) -> dict[str, str]:
    """A hash for each thing that the function uses, under a name that the user knows."""
    walk = _Walk(getattr(function, "__module__", None))
    walk.add("the function", function)
    return walk.parts


def changed(first: Mapping[str, str], second: Mapping[str, str]) -> set[str]:
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode(errors="replace") if isinstance(text, str) else text).hexdigest()[:16]


class _Walk:
    def __init__(self, home: str | None) -> None:
        self.home = home
        self.parts: dict[str, str] = {}
        self.inside: set[int] = set()  # What is being described, for values that hold themselves.
        self.known: dict[int, tuple[object, str]] = {}  # Or each of the many ways to a value would walk it again.

    def add(self, name: str, value: object) -> None:
        if name not in self.parts:
            self.parts[name] = ""
            self.parts[name] = digest(self._text(name, value))

    def _text(self, name: str, value: object) -> str:
        if value is None or isinstance(value, numbers.Number | str | bytes | PurePath | enum.Enum | range):
            return repr(value)
        if id(value) in self.inside:
            return "..."
        if id(value) in self.known:
            return self.known[id(value)][1]
        self.inside.add(id(value))
        text = self._compound(name, value)
        self.inside.remove(id(value))
        self.known[id(value)] = value, text
        return text

    def _compound(self, name: str, value: object) -> str:
        match value:
            case list() | tuple() | set() | frozenset() | dict() if len(value) > LONGEST:
                return f"{len(value)} items"
            case dict():
                return self._text(name, list(value.items()))
            case list() | tuple():
                return repr([self._text(f"{name}[{index}]", item) for index, item in enumerate(value)])
            case set() | frozenset():
                return repr(sorted(self._text(name, item) for item in value))
            case CodeType():
                return self._text(name, (value.co_code, value.co_names, value.co_consts))
            case functools.partial():
                return self._text(name, (value.func, value.args, value.keywords))
            case MethodType():
                return self._text(name, (value.__func__, value.__self__))
            case staticmethod() | classmethod():
                return self._text(name, value.__func__)
            case property():
                return self._text(name, value.fget)
            case FunctionType() if self._is_own(value.__globals__.get("__name__")):
                return self._function(name, value)
            case type() if self._is_own(value.__module__):
                return self._class(value)
            case ModuleType():
                return value.__name__
        # A library's decorator, such as torch.no_grad or jax.jit, leaves the user's function here.
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self._text(name, wrapped)
        if inspect.isroutine(value) or isinstance(value, type):
            return getattr(value, "__qualname__", "")
        kind = type(value)
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        else:
            is_open = isinstance(value, argparse.Namespace | SimpleNamespace) or self._is_own(kind.__module__)
            fields = getattr(value, "__dict__", {}) if is_open else {}
        for key, item in fields.items():
            self.add(f"{name}.{key}", item)
        return self._text(name, kind) + str(getattr(value, "shape", "") if hasattr(kind, "shape") else "")

    def _function(self, name: str, function: FunctionType) -> str:
        instructions = _instructions(function.__code__)
        module = function.__globals__.get("__name__")
        prefix = "" if module == self.home else f"{module}."
        attributes = {each.argval for each in instructions if each.opname == "LOAD_ATTR"}
        for each in instructions:
            if each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and each.argval in function.__globals__:
                self.add(prefix + each.argval, value := function.__globals__[each.argval])
                if isinstance(value, ModuleType):
                    self._module(value, attributes)
            elif each.opname == "IMPORT_NAME":
                self._import(each.argval.partition(".")[0])
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                self.add(f"{variable} of {name}", cell.cell_contents)
        return self._text(name, (function.__code__, function.__defaults__, function.__kwdefaults__))

    def _class(self, kind: type) -> str:
        name = kind.__qualname__ if kind.__module__ == self.home else f"{kind.__module__}.{kind.__qualname__}"
        for key, value in vars(kind).items():
            if not key.startswith("__") or isinstance(value, FunctionType):
                self.add(f"{name}.{key}", value)
        return name + self._text(name, kind.__bases__)

    def _module(self, module: ModuleType, attributes: set[str]) -> None:
        if self._is_own(module.__name__):
            for key in sorted(attributes & vars(module).keys()):
                new = (name := f"{module.__name__}.{key}") not in self.parts
                self.add(name, value := vars(module)[key])
                if new and isinstance(value, ModuleType):
                    self._module(value, attributes)

    def _import(self, package: str) -> None:
        """An import inside a function may not have run yet, so its files stand for it."""
        spec = importlib.util.find_spec(package) if package not in ("", "__main__", "dwindle") else None
        if spec and spec.has_location and spec.origin and not _is_a_librarys(spec.origin):
            files = Path(spec.origin).parent.rglob("*.py") if spec.submodule_search_locations else [Path(spec.origin)]
            self.parts[f"the module {package}"] = digest(b"".join(file.read_bytes() for file in sorted(files)))

    def _is_own(self, module: str | None) -> bool:
        if module == self.home or module not in sys.modules:
            return True
        file = getattr(sys.modules[module], "__file__", None)
        return module.partition(".")[0] != "dwindle" and (not _is_a_librarys(file) if file else module == "__main__")


@functools.cache
def _is_a_librarys(file: str) -> bool:
    """By its real place, however the interpreter's path was spelled."""
    path = Path(file).resolve()
    installed = not {"site-packages", "dist-packages"}.isdisjoint((*path.parts, *Path(file).parts))
    return installed or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*dis.get_instructions(code), *(each for constant in inner for each in _instructions(constant))]
