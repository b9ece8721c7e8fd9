"""A local worker process: it reads tasks from standard input and writes their answers to standard output."""

import contextlib
import os
import pickle
import queue
import shutil
import sys
import threading
from typing import Any

import joblib


def serve(folder: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the answers.
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:  # The study is gone, perhaps killed before it could tidy up.
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)

    threading.Thread(target=listen).start()
    while True:
        answer: Any
        try:
            task, data_file, args = pickle.loads(requests.get())
            answer = task(joblib.load(data_file, mmap_mode="r"), *args)
        except Exception as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # `listen` is about to end the process.
        serve(sys.argv[1])
