"""Durations as the server reads them."""

from __future__ import annotations

import math
import numbers
import re

UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
PATTERN = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([smhd]?)\s*", re.IGNORECASE)


def seconds(value: object) -> float | None:
    """Seconds from a number, a timedelta or a string such as `90s` or `3.5h`; None for anything else."""
    number = math.nan
    if isinstance(value, str) and (match := PATTERN.fullmatch(value)):
        number = float(match[1]) * UNITS[match[2].lower()]
    elif hasattr(value, "total_seconds"):
        number = value.total_seconds()
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
    return number if 0 <= number <= 3650 * UNITS["d"] else None
