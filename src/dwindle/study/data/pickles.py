"""Reads the pickles of CIFAR-10 and ImageNet32x32 without letting them call anything.

Even NumPy's own constructors are kept from the file, since an array of objects can be made to point anywhere.
"""

import pickle
import re
from typing import IO, Any

import numpy as np


def read_pickle(file: IO[bytes]) -> dict[str, Any]:
    """A pickled dict of plain values and numeric arrays."""
    content = _Unpickler(file, encoding="latin1").load()
    return {
        key.decode() if isinstance(key, bytes) else key: value.array if isinstance(value, _Array) else value
        for key, value in content.items()
    }


class _Type:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch("[uif][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, not of numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *placeholders: object) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, content = state
        self.array = _from_buffer(content, kind, shape, "F" if fortran else "C")


def _from_buffer(content: bytes | str, kind: _Type, shape: tuple[int, ...] = (), order: Any = "C") -> np.ndarray:
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, kind.dtype).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            ("numpy", "dtype"): _Type,
            ("numpy", "ndarray"): _Array,
            ("numpy", "_reconstruct"): _Array,
            ("numpy", "_frombuffer"): _from_buffer,
            ("numpy", "scalar"): lambda kind, content: _from_buffer(content, kind).item(),
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        }
        if (key := (module.partition(".")[0], name)) not in stand_ins:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no data set needs")
        # A fresh function, since a pickle can set attributes on what it is handed.
        return lambda *args: stand_ins[key](*args)  # type: ignore[operator]
