"""What a file's columns or keys mean, and the rows that every reader makes of them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from heartbeat.beats import Beat
from heartbeat.losses import is_loss, plain

# Best first.
STEPS = (
    *("global_step", "trainer_global_step", "step", "steps", "train_step", "current_steps"),
    *("iteration", "iter", "update", "num_updates", "epoch"),
)
TIMES = (
    *("timestamp", "wall_time", "walltime", "wall_clock", "datetime", "date_time", "time"),
    *("elapsed", "elapsed_time", "runtime", "relative_time", "seconds", "ts"),
)
UNITS = {"ms": 0.001, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "utc": 1.0}
UNITS |= {"min": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0, "days": 86_400.0}
LARGEST_STEP = 2**63 - 1


class Unreadable(Exception):
    """The message names the cause, and where there is one, the cure."""


@dataclass
class Options:
    """What the user says about a file, where its names do not."""

    step: str | None = None
    time: str | None = None
    loss: str | None = None
    decimal: str | None = None
    metrics: frozenset[str] = frozenset()  # those that rules name
    notes: list[str] = field(default_factory=list)  # what reading passed over

    def metric_name(self, column: str) -> str:
        """A column goes by a rule's spelling of it, whatever its case."""
        if column in self.metrics:
            return column
        if self.loss and key(column) == key(self.loss):
            return "loss"
        if self.loss and key(column) == "loss":
            return f"{column} (not chosen)"
        run, _, metric = column.rpartition(" - ")  # W&B's export of a chart puts the run's name first
        if run and not self.loss and (is_loss(metric) or metric in self.metrics):
            return metric
        return next((name for name in self.metrics if key(name) == key(column)), column)

    def note(self, text: str) -> None:
        if len(self.notes) < 10 and text not in self.notes:
            self.notes.append(text)


class Row(NamedTuple):
    beat: Beat  # its step is -1, and its time NaN, where the file gives none
    rank: int = 0
    host: str = ""
    attempt: int | None = None


def key(column: str) -> str:
    return plain(re.sub(r"[()\[\]#\ufeff\u200b]", " ", column)).strip("_")


def step_column(columns: Iterable[str], asked: str | None) -> str | None:
    keys = {key(column): column for column in columns}
    return next((keys[name] for name in ((key(asked),) if asked else STEPS) if name in keys), None)


def time_column(columns: Iterable[str], asked: str | None) -> tuple[str | None, float]:
    """The column, and the seconds in its unit."""
    keys = {key(column): column for column in columns}
    if asked:
        return keys.get(key(asked)), UNITS.get(key(asked).rpartition("_")[2], 1.0)
    for name in TIMES:
        for suffix, unit in {"": 1.0, **UNITS}.items():
            if column := keys.get(f"{name}_{suffix}".rstrip("_")):
                return column, unit
    return None, 1.0


def whole_step(value: float | None, column: str | None) -> int:
    """-1 for none. A ValueError holds the end of a sentence."""
    if value is None:
        return -1
    if 0 <= value <= LARGEST_STEP and (value == int(value) or key(column or "") == "epoch"):
        return int(value)
    raise ValueError("is not a step: a whole number from 0 up")
