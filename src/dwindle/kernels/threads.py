"""Runs a compiled function on several threads at once. The function shares out its own work."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch


def _find_openmp() -> Any:
    """The entry to the threads that torch already has. A second pool would fight them while they spin."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


openmp = _find_openmp()
Job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run(function: Any, argument: int, most: int) -> None:
    """Call the `Job` on up to `most` threads, and no more than torch is set to use."""
    threads = torch.get_num_threads() if most > 1 else 1
    if threads == 1:
        function(argument)
    elif openmp:
        openmp(function, argument, threads, 0)  # A smaller team would make OpenMP drop threads that torch needs.
    else:
        helpers = [_pool().submit(function, argument) for _ in range(min(threads, most) - 1)]
        try:
            function(argument)
        finally:  # Even after Ctrl-C, the tensors must outlive the threads that write to them.
            for helper in helpers:
                helper.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="dwindle")


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, and GNU OpenMP would wait for them for ever."""
    global openmp
    openmp = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
