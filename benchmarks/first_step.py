"""Times the first step of a new process: on a new install, with the cache filled, and eight at once."""

import os
import subprocess
import sys
import tempfile

PROCESS = """
import time, torch, dwindle
model = torch.nn.Linear(64, 10)
model(torch.ones(64)).sum().backward()
optimizer = dwindle.AdamW(model.parameters())
start = time.perf_counter()
optimizer.step()
print(time.perf_counter() - start)
"""


def slowest(count, cache):
    command, environment = [sys.executable, "-c", PROCESS], os.environ | {"NUMBA_CACHE_DIR": cache}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(count)]
    return max(float(process.communicate()[0]) for process in processes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        print(f"new install: {slowest(1, one):.2f} s")
        print(f"later: {slowest(1, one):.2f} s")
        print(f"eight at once on a new install: {slowest(8, other):.2f} s")
