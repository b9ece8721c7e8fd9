"""Real processes, joined over gloo on loopback. They fork from one server, so that torch is imported once."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PRELOAD = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "numba.np.arraymath",
    "dwindle.optim.adam",
    "dwindle.kernels.cpu.kernel",
]
SECONDS = 120
_shared = {}


class Ranks:
    def __init__(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        self.folder = tempfile.TemporaryDirectory()
        self.pools = [context.Pool(1, _join, (rank, count, self.folder.name)) for rank in range(count)]
        atexit.register(self.close)

    def run(self, function, *args, **keywords):
        """Call a function of a test module on every rank. The first failure is raised, and ends them all."""
        where = f"hosts.{Path(inspect.getfile(function)).stem}", function.__name__
        waiting = [pool.apply_async(_call, (*where, args, keywords)) for pool in self.pools]
        deadline = time.monotonic() + SECONDS
        try:
            while not all(job.ready() for job in waiting):
                assert time.monotonic() < deadline, "a rank hangs"
                for job in waiting:
                    job.wait(0.02)
                    if job.ready():
                        job.get()
            return [job.get() for job in waiting]
        except BaseException:
            self.close()
            raise

    def close(self):
        while self.pools:
            self.pools.pop().terminate()
        self.folder.cleanup()


def ranks(count):
    """A world of this size, which the tests share."""
    if count not in _shared or not _shared[count].pools:
        _shared[count] = Ranks(count)
    return _shared[count]


def on_ranks(count):
    """Run a test's body on each of `count` ranks."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            ranks(count).run(test, **arguments)

        return run

    return decorate


def _join(rank, count, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=SECONDS))


def _call(module, name, args, keywords):
    function = inspect.unwrap(getattr(importlib.import_module(module), name))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for mark in getattr(function, "pytestmark", ()):
            for pattern in mark.args if mark.name == "filterwarnings" else ():
                warnings.filterwarnings("ignore", pattern.removeprefix("ignore:"))
        try:
            return function(*args, **keywords)
        except BaseException as error:  # pytest's own failures are no Exception, and would end the worker unseen.
            raise AssertionError(f"rank {os.environ['RANK']}: {error!r}") from error
