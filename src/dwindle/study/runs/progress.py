"""The progress bar of both commands."""

import sys

from tqdm import tqdm


def progress_bar(total: int, done: int, unit: str, shown: bool = True) -> tqdm:
    return tqdm(
        total=total,
        initial=done,
        bar_format=f"{{l_bar}}{{bar}}| {{n:.0f}}/{{total}} {unit}s [{{elapsed}}<{{remaining}}{{postfix}}]",
        mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every redrawing.
        miniters=0,
        smoothing=0,
        disable=not shown,
    )
