"""Flags between `trainbeat run` and the clients inside its job. Each is a file in a private folder."""

from __future__ import annotations

import contextlib
import json
import os

FOLDER = "_TRAINBEAT_WRAPPER_DIR"

# Set by the wrapper.
STOPPING = "stopping"  # the SIGTERM that follows is a requested stop, not a preemption
# Set by the job when it sends these itself, so that the wrapper does not.
METRICS = "metrics"
MLPERF = "mlperf"
DEVICES = "devices"
CONSOLE = "console"  # its lead rank's output reaches the wrapper by a detour, such as `| tee` or srun, or not at all
# Set by a job that opens a run of another name than the wrapper's.
OTHER_RUN = "other-run"
# Set by a job that was given `console=False`.
NO_CONSOLE = "no-console"
# Set by a job that calls `should_stop`. A SIGTERM would only cut its last checkpoint short.
STOPS_ITSELF = "stops-itself"
# Set, with a run's id after it, by whichever has printed that run's address.
ADDRESS = "address"
# Set by a job that waited for the server in vain at its exit, so that the wrapper does not wait as long again.
GAVE_UP = "gave-up"
# For `--restarts`. Set, with the step after it, by each process at its first step; and by one that logs a NaN loss.
FIRST_STEP = "first-step-"
NAN = "nan"
# Set by a job that has started W&B or a TensorBoard writer. This file lists the names that are mirrored.
MIRRORED = "mirrored"


def present() -> bool:
    return bool(os.environ.get(FOLDER))


def set_flag(flag: str) -> None:
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError), open(os.path.join(folder, flag), "w"):
            pass


def has_flag(flag: str) -> bool:
    folder = os.environ.get(FOLDER, "")
    return bool(folder) and os.path.exists(os.path.join(folder, flag))


def lowest_number(flag: str) -> int | None:
    """Of those that have been set after this flag."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        return min(int(name[len(flag) :]) for name in os.listdir(os.environ[FOLDER]) if name.startswith(flag))
    return None


def add_mirrored(names: list[str]) -> None:
    """Call it with no names too, to show that the tracker is still given losses."""
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError), open(os.path.join(folder, MIRRORED), "a") as file:
            file.write("".join(f"{json.dumps(name)}\n" for name in names))
            os.utime(file.name)


def mirrored_version() -> tuple[int, int] | None:
    """Changes with `add_mirrored`. None if the job has started no tracker."""
    with contextlib.suppress(OSError, KeyError):
        stat = os.stat(os.path.join(os.environ[FOLDER], MIRRORED))
        return stat.st_size, stat.st_mtime_ns
    return None


def mirrored() -> set[str]:
    with contextlib.suppress(OSError, KeyError, ValueError), open(os.path.join(os.environ[FOLDER], MIRRORED)) as file:
        return {json.loads(line) for line in file if line.endswith("\n")}
    return set()
