"""The reader of `kernels.fingerprints`, compiled, on torch's stable C interface.

From Python these checks take longer than the whole step of a small tensor.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite.binding
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dwindle import torch_compat
from dwindle.kernels.cpu.native import Intrinsic, Pointer, Words, compiled, prefetch, words
from dwindle.kernels.cpu.vectors import I32, I64, call
from dwindle.kernels.fingerprints import PLAIN, Reader
from dwindle.ops import Value

GETTERS = "layout dim sizes strides dtype device_type device_index storage_offset storage_size data_ptr".split()  # noqa: SIM905
# The words of a job.
COUNT, ADDRESSES_AT, PRINTS_AT, TYPE_WORD, HANDLE_WORD, KEYS_WORD, STORAGE_WORD = range(7)
TENSOR, PARAMETER, STRIDED, LAZY = range(7, 11)
AHEAD = 4  # Tensors that the reader gets through while memory answers.

list_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
item_size = types.ExternalFunction("aoti_torch_dtype_element_size", types.int64(types.int32))


class CompiledReader(Reader):
    def __init__(self, count: int, spare: int = 0) -> None:
        super().__init__(count, spare)
        self.function, constants = _build()
        self.job = np.array([count, self.addresses.ctypes.data, self.prints.ctypes.data, *constants], np.int64)
        self.job_at = self.job.ctypes.data

    def read(self, tensors: list[Value]) -> None:
        assert len(tensors) >= self.count
        self.function(tensors, self.job_at)


@cache
def best_reader() -> type[Reader]:
    """The compiled reader, if this build of torch has what it needs and it tells some tensors apart."""
    square = torch.ones(2, 2, dtype=torch.complex64, device="cpu")
    probes = [square.clone(), square, square.T, square[1], square.conj(), square.to(torch.complex128)]
    try:
        reader = CompiledReader(len(probes))
    except (StopIteration, OSError, AttributeError):
        return Reader
    reader.read(probes)
    right = reader.addresses.tolist() == [probe.data_ptr() for probe in probes]
    prints = reader.prints.tolist()
    return CompiledReader if right and prints[0] == prints[1] and len(set(prints)) == len(probes) - 1 else Reader


@cache
def _build() -> tuple[Callable[[object, int], None], tuple[int, ...]]:
    probe = torch.empty(1, device="cpu")
    library = ctypes.CDLL(next(str(p) for p in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*")))
    for name in (*(f"aoti_torch_get_{getter}" for getter in GETTERS), item_size.symbol):
        llvmlite.binding.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    body, storage, keys, lazy = torch_compat.tensor_internals(probe)
    # A handle is the address of the field that points to a tensor's body, its C++ object.
    outer = [_find(value, id(probe)) for value in (id(type(probe)), body)]
    # The C interface does not tell of lazy views, so those are read from the tensor's dispatch keys.
    inner = [_find(value, body) for value in (keys, storage)]
    constants = (*outer, *inner, *map(id, PLAIN), library.aoti_torch_layout_strided(), lazy)
    holding_the_gil = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)
    return holding_the_gil(compiled(types.void(types.int64, Words), _read)), constants


def _find(value: int, address: int) -> int:
    """Which word of the object at an address holds a value."""
    return next(i for i in range(32) if ctypes.c_int64.from_address(address + 8 * i).value == value)


def _read(tensors: int, job: Pointer) -> None:
    def body_of(index: int) -> int:
        """0 for what is no plain tensor."""
        header = words(list_item(tensors, min(index, job[COUNT] - 1)))
        plain = header[job[TYPE_WORD]] == job[TENSOR] or header[job[TYPE_WORD]] == job[PARAMETER]
        return header[job[HANDLE_WORD]] if plain else 0

    addresses, prints, i = words(job[ADDRESSES_AT]), words(job[PRINTS_AT]), 0
    while i < job[COUNT]:
        # After a backward pass, none of the tensors' descriptions is in the cache.
        far, near = body_of(i + 2 * AHEAD), body_of(i + AHEAD)
        if far:
            prefetch(far, 4)
        if near:
            prefetch(words(near)[job[STORAGE_WORD]], 2)
        item, body = list_item(tensors, i), body_of(i)
        kind, handle = words(item)[job[TYPE_WORD]], item + 8 * job[HANDLE_WORD]
        address, code = 0, kind
        if body and ask("layout", handle) == job[STRIDED]:
            dtype, sizes, strides = ask("dtype", handle), ask("sizes", handle), ask("strides", handle)
            code = (dtype << 16) + (ask("device_type", handle) << 8) + ask("device_index", handle)
            code = code * 0x369DEA0F31A53F85 + (words(body)[job[KEYS_WORD]] & job[LAZY])
            span, dim = 1, ask("dim", handle) if sizes and strides else 0
            while dim > 0:
                dim -= 1
                size = words(sizes)[dim]
                stride = words(strides)[dim] if size > 1 else 0
                span = span + (size - 1) * stride if size and span else 0
                code = ((code ^ (code >> 29)) * 0x2545F4914F6CDD1D + size) * 0x369DEA0F31A53F85 + stride
            address = ask("data_ptr", handle)
            needed = (ask("storage_offset", handle) + span) * item_size(dtype)
            if span and (not address or needed > ask("storage_size", handle)):
                code = ~code
        addresses[i], prints[i] = address, code
        i += 1


@intrinsic(prefer_literal=True)
def ask(typing: object, getter: types.Literal, handle: types.Type) -> Intrinsic:
    """`aoti_torch_get_<getter>` of a tensor, or 0 if it fails."""

    def write(context: object, builder: ir.IRBuilder, signature: object, args: list[ir.Value]) -> ir.Value:
        answer = cgutils.alloca_once_value(builder, I64(0))  # Little-endian, so an int32 fills its low half.
        call(builder, f"aoti_torch_get_{getter.literal_value}", I32, args[1], answer)
        return builder.load(answer)

    return types.int64(getter, types.int64), write
