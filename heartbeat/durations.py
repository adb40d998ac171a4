"""Durations as people write and read them."""

import math
import re

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
LONGEST = 3650 * UNITS["d"]
PATTERN = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([smhd]?)\s*", re.IGNORECASE)


def parse_duration(value: object) -> float:
    """Seconds, from a number or a string such as `90s`, `10m`, `3.5h` or `2d`."""
    seconds = math.nan
    if isinstance(value, str) and len(value) < 40 and (match := PATTERN.fullmatch(value)):
        seconds = float(match[1]) * UNITS[match[2].lower() or "s"]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    if not 0 <= seconds <= LONGEST:
        raise ValueError("must be a duration: seconds, or a string such as 90s, 10m, 3.5h or 2d")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """`45 s`, `7 min`, `3.5 h` or `2 d`."""
    if seconds < 120:
        return f"{round(seconds)} s"
    if seconds < 2 * UNITS["h"]:
        return f"{round(seconds / 60)} min"
    if seconds < 2 * UNITS["d"]:
        return f"{round(seconds / 3600, 1):g} h"
    return f"{round(seconds / 86_400, 1):g} d"
