"""The paper's network, data and experiments: what `dwindle train`, `study` and `tune` run."""

from importlib.util import find_spec


def require_extra(extra: str) -> None:
    modules = {"study": ("loky", "matplotlib", "PIL", "scipy", "sklearn", "tqdm"), "ray": ("ray",)}[extra]
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"this needs the {extra} extra ({', '.join(missing)} not found): "
            f'run `pip install ".[{extra}]"` in your clone of dwindle'
        )
