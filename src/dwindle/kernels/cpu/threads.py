"""Runs a compiled function on several threads at once. The function shares out its own work."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch

from dwindle import torch_compat

type Job = Callable[[int], None]
JOB = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
FORKED_WITHOUT_EXEC = 0x40  # Among the flags that Linux keeps for a process.


def _was_forked() -> bool:
    """A hook would miss a fork that came before this module was loaded."""
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & FORKED_WITHOUT_EXEC)


def _find_openmp() -> Callable[[Job, int, int, int], None] | None:
    """The entry to the threads that torch already has. A second pool would fight them while they spin."""
    parallel = getattr(torch_compat.native_library(), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


# A forked child has none of its parent's threads, and GNU OpenMP would wait for them for ever.
forked = _was_forked()
openmp = None if forked else _find_openmp()


def prepare(job: Job, argument: int, most: int) -> Callable[[], None]:
    """The call that runs a job on up to `most` threads, and no more than torch is set to use."""
    threads = torch.get_num_threads() if most > 1 else 1
    if threads == 1:
        return partial(job, argument)
    if openmp:
        return partial(openmp, job, argument, threads, 0)  # A smaller team would make OpenMP drop torch's threads.
    return partial(_on_our_pool, job, argument, min(threads, most))


def _on_our_pool(job: Job, argument: int, threads: int) -> None:
    helpers = [_pool().submit(job, argument) for _ in range(threads - 1)]
    try:
        job(argument)
    finally:  # Even after Ctrl-C, the tensors must outlive the threads that use them.
        for helper in helpers:
            helper.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="dwindle")


def _forget_threads() -> None:
    global forked, openmp
    forked, openmp = True, None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
