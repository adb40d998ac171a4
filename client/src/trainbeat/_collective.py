"""Agreeing on a stop, so that no rank leaves while the others wait for it in their next collective."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from trainbeat._guard import warn
from trainbeat._launcher import process_group

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def any_rank(flag: bool) -> bool:
    """Whether `flag` is true on some rank. Every rank must call this at the same point."""
    dist = process_group()
    if dist is None or dist.get_world_size() == 1:
        return flag
    torch: Any = sys.modules["torch"]
    try:
        group, device = _meeting_place(dist, torch)
        vote = torch.tensor([int(flag)], dtype=torch.int32, device=device)
        dist.all_reduce(vote, op=dist.ReduceOp.MAX, group=group)
        return bool(vote.item())
    except RuntimeError as error:
        # A peer has died. The job's own next collective will say so; leaving alone would hide it.
        warn(f"the ranks could not agree on whether to stop: {error!s:.200}", "collective")
        return False


def first_offer(key: str, value: str) -> str | None:
    """The value that the first rank to come here offered. No rank waits for another; None without a process group."""
    try:
        return str(process_group().distributed_c10d._get_default_store().compare_set(key, "", value).decode())
    except (AttributeError, RuntimeError, ValueError):
        return None


def _meeting_place(dist: Any, torch: Any) -> tuple[Any, Any]:
    """The group to vote in and the device to vote on: the CPU, since reading a GPU's result waits for its queue."""
    if "gloo" in str(dist.get_backend()):
        return None, "cpu"
    world = dist.group.WORLD
    if world not in _side_groups:
        try:
            _side_groups[world] = dist.new_group(backend="gloo")
        except (RuntimeError, ValueError) as error:
            warn(f"should_stop() waits for the GPU, as there is no gloo group ({error!s:.200}); call it seldom")
            _side_groups[world] = None
    group = _side_groups[world]
    return group, "cuda" if group is None and "nccl" in str(dist.get_backend()) else "cpu"
