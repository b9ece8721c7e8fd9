"""What an optimizer's next step will do, group by group."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch.nn.parameter import is_lazy

from dwindle import text, units
from dwindle.kernels.element import GROUP_COLUMNS
from dwindle.ops import NUMBERS
from dwindle.optim import clock

if TYPE_CHECKING:
    from dwindle.optim.base import Optimizer


class Description(list[dict[str, Any]]):
    """One dict for each group. It prints as a table."""

    def __repr__(self) -> str:
        return text.table(self)


def describe(optimizer: "Optimizer") -> Description:
    stepper, config = optimizer._ready(), optimizer._config
    with stepper.lock:
        stepper.read_groups(optimizer)
        stepper.reader.settings.wait()
        table = stepper.reader.settings.table[1:].tolist()
    now = clock.now(optimizer.param_groups)
    (eta, length), steps = clock.pace(config, now), config.cycle_steps(now)
    rows = Description()
    for index, (group, numbers) in enumerate(zip(optimizer.param_groups, table, strict=True)):
        s = SimpleNamespace(**dict(zip(GROUP_COLUMNS, numbers, strict=False)))
        decoupled, alpha = optimizer._is_decoupled(group), optimizer._alpha(index)
        lr, amount = units.at_step(NUMBERS, s, eta, length, decoupled)
        row = {
            "group": index,
            "tensors": len(group["params"]),
            "parameters": sum(param.numel() for param in group["params"] if not is_lazy(param)),
            "lr": lr,
            "shrink": amount if decoupled else 0.0,
            "kind": "none" if not s.weight_decay else "decoupled" if decoupled else "l2",
            **dict.fromkeys(units.KEYWORDS),
            "l2": None if decoupled else amount,
        }
        if decoupled:
            s.lr, s.correction = 1.0, 0.0
            row["weight_decay"] = units.at_step(NUMBERS, s, 1.0, length, decoupled)[1]
            paper = units.to_paper(row["weight_decay"], "torch", lr=alpha)
            if alpha:
                row |= {"decay": paper, "timescale": units.from_paper(paper, "timescale")}
            if alpha and steps:
                row["normalized_decay"] = units.from_paper(paper, "normalized", steps=steps)
        rows.append(row)
    return rows
