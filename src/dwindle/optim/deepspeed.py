"""DeepSpeed's ZeRO puts flat shards in place of the parameters, and calls `step()` once for each."""

import sys

from torch import Tensor


class Shards:
    """Tells them from the parameters that the optimizer was `given`."""

    def __init__(self, given: list[Tensor]) -> None:
        self.given = id(given[0]) if given else None
        self.first: str | None = None

    def is_later_one(self, params: list[Tensor]) -> bool:
        """Whether this call goes on with a step that has been counted.

        In stage 3, which names its shards, every call sees all groups. Before it, each group has a call to itself.
        """
        name = getattr(params[0], "ds_id", None) if len(params) == 1 else None
        if not isinstance(name, str):
            return False
        self.first = self.first or name
        return name != self.first

    def refuse_clipping(self, params: list[Tensor]) -> None:
        flat = len(params) == 1 and type(params[0]) is Tensor and params[0].dim() == 1
        if flat and self.given not in (None, id(params[0])) and "deepspeed" in sys.modules:
            raise ValueError(
                "under DeepSpeed a step sees one shard of one group, so max_grad_norm cannot find the model's norm: "
                'leave it out, and set "gradient_clipping" in DeepSpeed\'s configuration'
            )
