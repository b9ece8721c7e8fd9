"""What an optimizer's next step will do, group by group."""

from types import SimpleNamespace

from torch.nn.parameter import is_lazy

from dwindle import text, units
from dwindle.kernels.element import GROUP_COLUMNS
from dwindle.ops import NUMBERS, Value
from dwindle.optim import clock
from dwindle.optim.groups import Groups
from dwindle.optim.spec import Group


class Description(list[dict[str, Value]]):
    """One dict for each group. It prints as a table."""

    def __repr__(self) -> str:
        return text.table(self)


def describe(follower: Groups, groups: list[Group]) -> Description:
    spec, settings = follower.spec, follower.read(groups)[1].settings
    settings.wait()
    now = clock.now(spec.config, groups)
    (eta, length), steps = clock.pace(spec.config, now), spec.config.cycle_steps(now)
    rows = Description()
    for index, (group, numbers) in enumerate(zip(groups, settings.table[1:].tolist(), strict=True)):
        s = SimpleNamespace(**dict(zip(GROUP_COLUMNS, numbers, strict=False)))
        decoupled, alpha = spec.is_decoupled(group), follower.alpha(groups, index)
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
