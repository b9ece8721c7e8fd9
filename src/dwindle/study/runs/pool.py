"""What a search asks of the place where its tasks run: this process, several on this machine, or a Ray cluster."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

ATTEMPTS = 4  # A task whose worker dies is given to a new one.


class Shared(Protocol):
    """What many tasks need, and so is sent only once: the images, or the user's function."""

    @property
    def fingerprint(self) -> str: ...


class Pool(Protocol):
    cuda: bool  # Whether each worker has a CUDA GPU.

    def size(self) -> int:
        """How many tasks can run at once."""

    def submit[R](self, task: Callable[..., R], data: Shared, *args: object) -> Future[R]:
        """Starts `task(data, *args)`."""

    def close(self) -> None:
        """Ends the workers, without waiting for their tasks."""


class ThisProcess:
    def __init__(self, cuda: bool = False, on_close: Callable[[], None] = lambda: None) -> None:
        self.cuda, self.on_close = cuda, on_close

    def size(self) -> int:
        return 1

    def submit[R](self, task: Callable[..., R], data: Shared, *args: object) -> Future[R]:
        future: Future[R] = Future()
        future.set_result(task(data, *args))
        return future

    def close(self) -> None:
        self.on_close()
