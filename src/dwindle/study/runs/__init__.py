"""Where runs are done and kept, whatever they train."""

from dwindle.study import require_extra
from dwindle.study.runs.pool import Pool


def check_workers(workers: int | None, ray: str | None) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= 10_000):
        raise ValueError(f"--workers must be from 1 to 10000, not {workers!r}")
    if ray:
        require_extra("ray")
    require_extra("study")


def open_pool(workers: int | None, ray: str | None, runs: int) -> Pool:
    """Ray and torch are slow to import, so each loads only here."""
    if ray:
        from dwindle.study.runs.cluster import Cluster

        return Cluster(ray, workers)
    from dwindle.study.runs.workers import local_pool

    return local_pool(workers, runs)
