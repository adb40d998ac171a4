"""How `trainbeat run` and the clients inside its job tell each other things: empty files in a private folder."""

from __future__ import annotations

import contextlib
import os

FOLDER = "_TRAINBEAT_WRAPPER_DIR"

# From the wrapper.
STOPPING = "stopping"  # the SIGTERM that follows is a requested stop, and no preemption
# From the job: the wrapper need not send these as well.
METRICS = "metrics"
MLPERF = "mlperf"
DEVICES = "devices"
# From the job: it asks `should_stop`, and a SIGTERM would only cut its last checkpoint short.
STOPS_ITSELF = "stops-itself"
# From the job: it has waited for the server in vain at its exit, and the wrapper should not wait as long again.
GAVE_UP = "gave-up"


def present() -> bool:
    return bool(os.environ.get(FOLDER))


def announce(note: str) -> None:
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError), open(os.path.join(folder, note), "w"):
            pass


def announced(note: str) -> bool:
    folder = os.environ.get(FOLDER, "")
    return bool(folder) and os.path.exists(os.path.join(folder, note))
