"""Takes first steps in new processes. It imports torch once and forks, which saves seconds for each.

A line of input is a JSON list of environments, which start together. The answer lists what each process found.
"""

import hashlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest  # noqa: F401  `cases` imports it.
import torch


def first_steps(environment):
    assert not {"numba", "dwindle"} & sys.modules.keys()
    os.environ.update(environment)
    sys.path[:0] = os.environ["IMPORT_FROM"].split(os.pathsep)
    import cases

    import dwindle

    digest = hashlib.sha256()
    barrier.wait(timeout=300)
    for name in os.environ["STORAGES"].split():
        storage = cases.STORAGE[name]
        params = cases.weights(storage.dtype, shapes=[(40_007,), (3,)])
        optimizer = dwindle.AdamW(params, max_grad_norm=json.loads(os.environ["MAX_GRAD_NORM"]), **storage.settings)
        digest.update(repr(cases.snapshot(cases.train(optimizer, 2))).encode())
    return {"bits": digest.hexdigest(), "home": dwindle.__file__}


if __name__ == "__main__":
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    for line in sys.stdin:
        environments = json.loads(line)
        barrier = fork.Barrier(len(environments))
        with ProcessPoolExecutor(len(environments), fork) as pool:
            print(json.dumps(list(pool.map(first_steps, environments))), flush=True)
