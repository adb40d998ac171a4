"""Points as one array, and how a long curve is thinned without losing what matters in it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heartbeat import limits

POINT = np.dtype([("step", "<i8"), ("ms", "<i8"), ("value", "<f8")])
Points = NDArray[np.void]
Indexes = NDArray[np.intp]
FEW_POINTS = 32  # which Python handles sooner than NumPy gets started


def make_points(steps: object, ms: object, values: NDArray[np.floating]) -> Points:
    points = np.empty(len(values), POINT)
    points["step"], points["ms"], points["value"] = steps, ms, values
    return points


def joined(pieces: Sequence[Points]) -> Points:
    # Several times faster than np.concatenate, which handles a record field by field.
    return pieces[0] if len(pieces) == 1 else np.frombuffer(b"".join(piece.tobytes() for piece in pieces), POINT)


def by_step(points: Points) -> Points:
    """Repeated steps keep their order."""
    steps = points["step"]
    if len(steps) <= FEW_POINTS and (listed := steps.tolist()) == sorted(listed):
        return points
    return points if (steps[1:] >= steps[:-1]).all() else points.take(np.argsort(steps, kind="stable"))


def in_range(points: Points, low: int, high: int) -> Points:
    if low <= 0 and high >= limits.STEP:
        return points
    inside = (points["step"] >= low) & (points["step"] <= high)
    return points if inside.all() else points.compress(inside)


def rollup(points: Points, width: int) -> Points:
    """The first and last point, and of every `width` points the lowest, the highest and any first non-finite one."""
    values = np.ascontiguousarray(points["value"])
    starts = np.arange(0, len(points), width)
    if len(points) % width or not np.isfinite(values).all():
        return points.take(_keep(values, starts))
    rows, chosen = values.reshape(-1, width), np.zeros(len(values), bool)  # a shortcut for the usual chunk
    chosen[0] = chosen[-1] = chosen[starts + rows.argmin(axis=1)] = chosen[starts + rows.argmax(axis=1)] = True
    return points.take(chosen.nonzero()[0])


def thin(points: Points, max_points: int, weights: NDArray[np.float64] | None = None) -> Points:
    """At most `max_points` points, with the ends, the extremes and marks of non-finite values.

    `weights` says how many logged points each one stands for, where some come from rollups.
    """
    if len(points) <= max_points:
        return points
    values = np.ascontiguousarray(points["value"])
    kinds = len(_non_finite_kinds(values))
    buckets = max(1, (max_points - 2 - kinds) // (3 if kinds else 2))
    reach = np.arange(1.0, len(points) + 1) if weights is None else np.cumsum(weights)
    starts = np.searchsorted(reach, np.arange(buckets) * (reach[-1] / buckets), side="right")
    kept = _keep(values, np.append(starts[:-1][starts[:-1] < starts[1:]], starts[-1]))  # without empty buckets
    if len(kept) > max_points:  # too few for even one bucket: the ends go first, then the highest, then the lowest
        finite = np.where(np.isfinite(values), values, np.nan)[kept]
        wanted = [kept[-1], kept[0], kept[np.argsort(-finite)[0]], kept[np.argsort(finite)[0]], *kept]
        kept = np.sort(list(dict.fromkeys(wanted))[:max_points])
    return points.take(kept)


def _keep(values: NDArray[np.float64], starts: Indexes) -> Indexes:
    finite = np.isfinite(values)
    kept = [np.array([0, len(values) - 1])]
    if not finite.all():
        kept += [_first_in_each(~finite, starts), np.array(_non_finite_kinds(values))]
        values = np.where(finite, values, np.nan)
    sizes = np.diff(starts, append=len(values))
    for extreme in (np.fmin, np.fmax):
        kept.append(_first_in_each(values == np.repeat(extreme.reduceat(values, starts), sizes), starts))
    chosen = np.zeros(len(values), bool)
    chosen[np.concatenate(kept)] = True
    return np.flatnonzero(chosen)


def _first_in_each(matches: NDArray[np.bool_], starts: Indexes) -> Indexes:
    """The first match at or after each start. A bucket with none of its own only repeats a later bucket's."""
    found = np.flatnonzero(matches)
    places = np.searchsorted(found, starts)
    return found[places[places < len(found)]]


def _non_finite_kinds(values: NDArray[np.float64]) -> list[int]:
    """Where NaN, infinity and minus infinity each first occur."""
    if np.isfinite(values).all():
        return []
    kinds = (np.isnan(values), values == np.inf, values == -np.inf)
    return [int(kind.argmax()) for kind in kinds if kind.any()]
