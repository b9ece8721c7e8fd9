"""Where a study's tasks run on one machine. `cluster` has the same pool for Ray."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import joblib
import torch

from dwindle.study.data import Data
from dwindle.study.training import devices

ATTEMPTS = 4  # A task whose worker dies is given to a new one.


class Pool(Protocol):
    cuda: bool  # Whether each worker has a CUDA GPU.

    def size(self) -> int:
        """How many tasks can run at once."""

    def submit(self, task: Callable[..., Any], data: Data, *args: Any) -> Future[Any]:
        """Starts `task(data, *args)`."""

    def close(self) -> None:
        """Ends the workers, without waiting for their tasks."""


def local_pool(workers: int | None, runs: int) -> Pool:
    """A worker on each GPU, or else on each core. Fewer runs than cores share the cores out as threads."""
    cores, gpus = joblib.cpu_count(), devices()
    cuda = gpus[0].type == "cuda"
    if gpus[0].type == "cpu":
        cores = workers or cores
    count = min(workers or (cores if gpus[0].type == "cpu" else len(gpus)), runs)
    threads = max(1, cores // count)
    if count == 1:
        return ThisProcess(threads, cuda)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(gpus))))).split(",")
    shared = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    return Processes([shared | {"CUDA_VISIBLE_DEVICES": visible[i % len(gpus)]} for i in range(count)], cuda)


class ThisProcess:
    def __init__(self, threads: int, cuda: bool) -> None:
        self.threads_before, self.cuda = torch.get_num_threads(), cuda
        torch.set_num_threads(threads)

    def size(self) -> int:
        return 1

    def submit(self, task: Callable[..., Any], data: Data, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(task(data, *args))
        return future

    def close(self) -> None:
        torch.set_num_threads(self.threads_before)


class Processes:
    """Each worker has its own pipe. ProcessPoolExecutor's share one, and can hang when one is killed."""

    def __init__(self, environments: list[dict[str, str]], cuda: bool) -> None:
        self.environments, self.cuda = environments, cuda
        self.folder = tempfile.TemporaryDirectory(prefix="dwindle-")
        self.workers = [self._start(index) for index in range(self.size())]
        self.idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(self.size()):
            self.idle.put(index)
        self.threads = ThreadPoolExecutor(self.size())
        self.lock, self.closed = threading.Lock(), False

    def size(self) -> int:
        return len(self.environments)

    def submit(self, task: Callable[..., Any], data: Data, *args: Any) -> Future[Any]:
        data_file = Path(self.folder.name, data.fingerprint)
        if not data_file.exists():  # Every worker maps this one copy.
            joblib.dump(data, data_file)
        return self.threads.submit(self._ask, pickle.dumps((task, data_file, args)))

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for worker in self.workers:
                worker.kill()
        self.threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            _end(worker)
        self.folder.cleanup()

    def _start(self, index: int) -> Any:
        command = [sys.executable, "-P", "-m", "dwindle.study.worker", self.folder.name]
        pipe = subprocess.PIPE
        # In a process group of its own, a worker leaves Ctrl-C to the study.
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=self.environments[index], process_group=0)

    def _ask(self, request: bytes) -> Any:
        index = self.idle.get()
        try:
            for _ in range(ATTEMPTS):
                worker = self.workers[index]
                try:
                    pickle.dump(request, worker.stdin)
                    worker.stdin.flush()
                    answer = pickle.load(worker.stdout)
                except (OSError, EOFError, pickle.UnpicklingError):
                    with self.lock:
                        if self.closed:
                            raise
                        _end(worker)
                        self.workers[index] = self._start(index)
                    continue
                if isinstance(answer, Exception):
                    raise answer
                return answer
            raise OSError(f"a worker died {ATTEMPTS} times in one run. If memory ran out, give fewer --workers")
        finally:
            self.idle.put(index)


def _end(worker: Any) -> None:
    with contextlib.suppress(OSError), worker:  # Closes the pipes, where a request may be stuck, and waits.
        worker.kill()
