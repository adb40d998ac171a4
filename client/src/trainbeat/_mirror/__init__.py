"""Sends what a job gives to W&B and TensorBoard. Their own calls run first, and are not changed."""

from __future__ import annotations

import functools

from trainbeat._errors import never_raises
from trainbeat._imports import when_imported
from trainbeat._mirror import runs, tensorboard, wandb


@never_raises
def start() -> None:
    """Call this when a run that mirrors has opened. The job may import the trackers before or after."""
    runs.current()  # made now, since the job may log a name before a tracker does
    _watch_imports()
    wandb.follow_current_run()


@functools.cache
def _watch_imports() -> None:
    for name, patch in {**wandb.PATCHES, **tensorboard.PATCHES}.items():
        when_imported(name, never_raises(patch))
