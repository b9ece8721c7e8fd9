"""Workers on this machine."""

import os
import queue
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import joblib
import loky
import torch
from loky.backend.context import LokyContext
from loky.process_executor import TerminatedWorkerError

from dwindle.study.devices import devices, only_gpu
from dwindle.study.runs.pool import ATTEMPTS, Pool, Shared, ThisProcess


def local_pool(workers: int | None, runs: int) -> Pool:
    """A worker on each GPU, or else on each core. Fewer runs than cores share the cores out as threads."""
    cores, gpus = joblib.cpu_count(), devices()
    cuda = gpus[0].type == "cuda"
    if gpus[0].type == "cpu":
        cores = workers or cores
    count = min(workers or (cores if gpus[0].type == "cpu" else len(gpus)), runs)
    threads = max(1, cores // count)
    if count == 1:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        return ThisProcess(cuda, on_close=lambda: torch.set_num_threads(before))
    shared = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    shared["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e15"  # Or a worker that loads its images is replaced.
    return Processes([shared | (only_gpu(i % len(gpus)) if cuda else {}) for i in range(count)], cuda)


class Processes:
    """An executor for each worker, so that each has its own GPU and one's death stops no other."""

    def __init__(self, environments: list[dict[str, str]], cuda: bool) -> None:
        self.environments, self.cuda = environments, cuda
        self.folder = tempfile.TemporaryDirectory(prefix="dwindle-")
        self.executors = list(map(self._start, environments))
        self.idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(self.size()):
            self.idle.put(index)
        self.threads = ThreadPoolExecutor(self.size())

    def size(self) -> int:
        return len(self.environments)

    def submit[R](self, task: Callable[..., R], data: Shared, *args: object) -> Future[R]:
        data_file = Path(self.folder.name, data.fingerprint)
        if not data_file.exists():  # Every worker maps this one copy.
            joblib.dump(data, data_file)
        return self.threads.submit(self._ask, lambda: task(joblib.load(data_file, mmap_mode="r"), *args))

    def close(self) -> None:
        for executor in self.executors:
            executor.shutdown(kill_workers=True)
        self.threads.shutdown(cancel_futures=True)
        self.folder.cleanup()

    def _start(self, environment: dict[str, str]) -> loky.ProcessPoolExecutor:
        parent = os.getpid(), self.folder.name
        return loky.ProcessPoolExecutor(1, context=LokyContext(), initializer=_follow, initargs=parent, env=environment)

    def _ask[R](self, work: Callable[[], R]) -> R:
        index = self.idle.get()
        try:
            for _ in range(ATTEMPTS):
                try:
                    return self.executors[index].submit(work).result()
                except TerminatedWorkerError:
                    self.executors[index] = self._start(self.environments[index])
            raise OSError(f"a worker died {ATTEMPTS} times in one run. If memory ran out, give fewer --workers")
        finally:
            self.idle.put(index)


def _follow(parent: int, folder: str) -> None:
    """A worker leaves Ctrl-C to its parent, and ends if that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
