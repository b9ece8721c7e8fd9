"""Workers on a Ray cluster."""

import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from urllib.parse import urlsplit

import ray

from dwindle.study.runs.pool import ATTEMPTS, Shared


class Cluster:
    """One task to a GPU, or to a CPU where the cluster has no GPUs. Ray repeats a task whose worker dies."""

    def __init__(self, address: str, workers: int | None) -> None:
        _require_cluster(address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ray.exceptions.RayError, RuntimeError) as error:  # No token, or another version of Ray.
            raise OSError(f"cannot join the Ray cluster at {address}: {error}") from error
        self.workers = workers
        self.cuda = bool(ray.cluster_resources().get("GPU"))
        self.resource = "GPU" if self.cuda else "CPU"
        # Without max_calls=0, Ray would restart a GPU's worker after each task, and its images would be lost.
        self.remote = ray.remote(num_gpus=int(self.cuda), max_retries=ATTEMPTS - 1, max_calls=0)(_call)
        self.shared: dict[str, object] = {}

    def size(self) -> int:
        """Asked again and again, since nodes come and go."""
        return self.workers or max(1, int(ray.cluster_resources().get(self.resource, 0)))

    def submit[R](self, task: Callable[..., R], data: Shared, *args: object) -> Future[R]:
        if data.fingerprint not in self.shared:
            self.shared[data.fingerprint] = ray.put(data)
        answer: Future[R] = Future()

        def settle(future: Future[R]) -> None:
            if error := future.exception():
                advice = "Every node needs this version of dwindle[ray]. The same command goes on from here"
                answer.set_exception(OSError(f"a task failed on the Ray cluster. {advice}.\n{error}"))
            else:
                answer.set_result(future.result())

        self.remote.remote(task, self.shared[data.fingerprint], *args).future().add_done_callback(settle)
        return answer

    def close(self) -> None:
        ray.shutdown()


def _call[R](task: Callable[..., R], *args: object) -> R:
    return task(*args)


def _require_cluster(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if address == "auto":
        return
    advice = "start one with `ray start --head`, and give --ray auto or the HOST:PORT that it prints"
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port is None:
            raise ValueError("it has no port")
        socket.create_connection((place.hostname, place.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise OSError(f"no Ray cluster answers at {address} ({error}): {advice}") from None
