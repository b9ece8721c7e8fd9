"""The reader of `fingerprints`, compiled, on torch's stable C interface.

From Python these checks take longer than the whole step of a small tensor.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dwindle.kernels.fingerprints import PLAIN, Reader, python_reader
from dwindle.kernels.native import Words, compiled, prefetch, words
from dwindle.kernels.table import ABSENT
from dwindle.kernels.vectors import I32, I64, call

GETTERS = "layout dim sizes strides dtype device_type device_index storage_offset storage_size data_ptr".split()  # noqa: SIM905
# The words of a job.
COUNT, OUT_AT, TYPE_WORD, HANDLE_WORD, KEYS_WORD, STORAGE_WORD, TENSOR, PARAMETER, NONE, STRIDED, LAZY = range(11)
AHEAD = 4  # Tensors that the reader gets through while memory answers.

list_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
item_size = types.ExternalFunction("aoti_torch_dtype_element_size", types.int64(types.int32))


def reader(out: np.ndarray) -> Reader:
    """The compiled reader, or the Python one where this build of torch lacks what it needs."""
    build = _build()
    if build is None:
        return python_reader(out)
    function, constants = build
    job = np.array([out.shape[1], out.ctypes.data, *constants], np.int64)
    job_at, count = job.ctypes.data, out.shape[1]

    def read(tensors: list[Any], keep_alive: object = (job, out)) -> None:
        assert len(tensors) == count
        function(tensors, job_at)

    return read


@cache
def _build() -> tuple[Any, tuple[int, ...]] | None:
    probe = torch.empty(1, device="cpu")
    try:
        library = ctypes.CDLL(next(str(p) for p in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*")))
        for name in (*(f"aoti_torch_get_{getter}" for getter in GETTERS), item_size.symbol):
            llvmlite.binding.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
        # A handle is the address of the field that points to a tensor's C++ object, which is its body here.
        outer = [_find(value, id(probe)) for value in (id(type(probe)), probe._cdata)]
        # The C interface does not tell of lazy views, so those are read from the tensor's dispatch keys.
        keys = torch._C._dispatch_keys(probe).raw_repr()
        inner = [_find(value, probe._cdata) for value in (keys, probe.untyped_storage()._cdata)]
        views = torch._C.DispatchKey.Negative, torch._C.DispatchKey.Conjugate
        lazy = sum(torch._C.DispatchKeySet(key).raw_repr() for key in views)
        constants = (*outer, *inner, *map(id, PLAIN), id(None), library.aoti_torch_layout_strided(), lazy)
    except (StopIteration, OSError, AttributeError):
        return None
    build = compiled(types.void(types.int64, Words), _read)
    function: Any = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)(build.address)  # Holds the GIL.
    function.build = build
    return function, constants


def _find(value: int, address: int) -> int:
    """Which word of the object at an address holds a value."""
    return next(i for i in range(32) if ctypes.c_int64.from_address(address + 8 * i).value == value)


def _read(tensors: int, job: Any) -> None:
    def body_of(index: int) -> int:
        """0 for what is no plain tensor."""
        header = words(list_item(tensors, min(index, job[COUNT] - 1)))
        plain = header[job[TYPE_WORD]] == job[TENSOR] or header[job[TYPE_WORD]] == job[PARAMETER]
        return header[job[HANDLE_WORD]] if plain else 0

    out, i = words(job[OUT_AT]), 0
    while i < job[COUNT]:
        # After a backward pass, none of the tensors' descriptions is in the cache.
        far, near = body_of(i + 2 * AHEAD), body_of(i + AHEAD)
        if far:
            prefetch(far, 4)
        if near:
            prefetch(words(near)[job[STORAGE_WORD]], 2)
        item, body = list_item(tensors, i), body_of(i)
        kind, handle = words(item)[job[TYPE_WORD]], item + 8 * job[HANDLE_WORD]
        address, mark = 0, kind
        if item == job[NONE]:
            address = mark = ABSENT
        elif body and ask("layout", handle) == job[STRIDED]:
            dtype, sizes, strides = ask("dtype", handle), ask("sizes", handle), ask("strides", handle)
            mark = (dtype << 16) + (ask("device_type", handle) << 8) + ask("device_index", handle)
            mark = mark * 0x369DEA0F31A53F85 + (words(body)[job[KEYS_WORD]] & job[LAZY])
            span, dim = 1, ask("dim", handle) if sizes and strides else 0
            while dim > 0:
                dim -= 1
                size = words(sizes)[dim]
                stride = words(strides)[dim] if size > 1 else 0
                span = span + (size - 1) * stride if size and span else 0
                mark = ((mark ^ (mark >> 29)) * 0x2545F4914F6CDD1D + size) * 0x369DEA0F31A53F85 + stride
            address = ask("data_ptr", handle)
            needed = (ask("storage_offset", handle) + span) * item_size(dtype)
            if span and (not address or needed > ask("storage_size", handle)):
                mark = ~mark
        out[i], out[job[COUNT] + i] = address, mark
        i += 1


@intrinsic(prefer_literal=True)
def ask(typing: Any, getter: Any, handle: Any) -> Any:
    """`aoti_torch_get_<getter>` of a tensor, or 0 if it fails."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        answer = cgutils.alloca_once_value(builder, I64(0))  # Little-endian, so an int32 fills its low half.
        call(builder, f"aoti_torch_get_{getter.literal_value}", I32, args[1], answer)
        return builder.load(answer)

    return types.int64(getter, types.int64), write
