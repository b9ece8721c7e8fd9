"""Takes several actions as one, so that Ctrl-C leaves all of them done or none."""

import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import call

from dwindle.kernels.table import Action


def run(actions: Sequence[Action], native: bool = True) -> None:
    """Python raises an interrupt only between its own instructions, and `native` actions run none."""
    if native and len(actions) == 1:
        actions[0]()
    elif native:
        deque(map(call, actions), maxlen=0)
    else:
        with uninterrupted():
            deque(map(call, actions), maxlen=0)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block is over."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
