"""Writes a small checkpoint of each storage format that has none yet, with the weights three steps later.

Later releases must resume these files, so never write one again. pickled.pt is a whole optimizer, which
the first release wrote. Run: PYTHONPATH=tests python <this file>
"""

import copy
from pathlib import Path

import torch
from cases import STORAGES, train, weights

import dwindle

for storage in STORAGES:
    path = Path(__file__).with_name(f"{storage.id}.pt")
    if not path.exists():
        params = weights(storage.dtype, shapes=[(5, 7)])
        optimizer = train(dwindle.AdamWR(params, lr=0.01, first_cycle=4, **storage.settings), 6)
        stored = copy.deepcopy({"weights": [p.detach() for p in params], "optimizer": optimizer.state_dict()})
        stored["grads"] = []
        for step in range(6, 9):
            train(optimizer, 1, step)
            stored["grads"].append([p.grad for p in params])
        torch.save(stored | {"later": [p.detach() for p in params]}, path)
