"""Numbers and times, as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

MISSING = frozenset({"", "na", "n/a", "#n/a", "none", "null", "-", "--", "–", "—"})
WORDS = {"true": 1.0, "false": 0.0, "∞": math.inf, "-∞": -math.inf, "-nan": math.nan, "nan(ind)": math.nan}
GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a thousand, or just over one
WRAPPED = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+)[^()]*\)")  # written without .item()
CLOCK = re.compile(r"(?:(\d+) days?, )?(?:(\d+):)?(\d{1,2}):(\d\d(?:[.,]\d+)?)")
YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d\d?)[/.-](\d\d?)[ T_]+(\d\d?)(:.*)")
YEAR_LAST = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}),? +(.+)")
SPELLED = ("%d %b %Y %H:%M:%S", "%d-%b-%Y %H:%M:%S", "%b %d, %Y %H:%M:%S", "%a %b %d %H:%M:%S %Y")
MILLISECONDS_ABOVE = 1e11


def tidy(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-").strip().removeprefix("=").strip("\"'")
    if match := WRAPPED.fullmatch(cell):
        cell = match[1]
    return re.sub(r"(?<=\d)[ '’](?=\d{3}\b)", "", cell).lower()


def number(cell: str, decimal: str) -> float | None:
    """None for a cell that says that nothing was logged; ValueError for one that is no number."""
    if decimal == "." or "." not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    cell = tidy(cell)
    if cell in MISSING:
        return None
    if cell in WORDS:
        return WORDS[cell]
    if cell.endswith("%"):
        return _plain_number(cell[:-1].strip(), decimal) / 100
    return _plain_number(cell, decimal)


def _plain_number(cell: str, decimal: str) -> float:
    other = "," if decimal == "." else "."
    if GROUPED[decimal].fullmatch(cell):
        cell = cell.replace(other, "")
    if other in cell:
        raise ValueError(cell)
    return float(cell.replace(",", "."))


def decimal_mark(cells: Iterable[str]) -> str:
    """`.` or `,`, whichever more of the cells can only be read with. A ValueError holds a cell that could be either."""
    votes, unsure = {".": 0, ",": 0}, ""
    for cell in cells:
        if "," not in cell and "." not in cell:
            continue
        if EITHER.fullmatch(tidy(cell)):
            unsure = unsure or (cell if "," in cell else "")
            continue
        for mark in votes:
            try:
                number(cell, mark)
            except ValueError:
                continue
            votes[mark] += 1
    if unsure and not any(votes.values()):
        raise ValueError(unsure)
    return "," if votes[","] > votes["."] else "."


def day_comes_first(cells: Iterable[str]) -> bool | None:
    """In dates such as 03/04/2026; None if these cells do not tell."""
    for match in filter(None, (YEAR_LAST.fullmatch(cell.strip()) for cell in cells)):
        if match[2] == "." or int(match[1]) > 12 or int(match[3]) > 12:
            return int(match[3]) <= 12
    return None


def moment(cell: str, decimal: str, unit: float = 1.0, day_first: bool | None = None) -> float | None:
    """Seconds, from a number, a running clock such as 1:02:03, or a date and time. ValueError says what is wrong."""
    try:
        value = number(cell, decimal)
    except ValueError:
        return _written_time(cell.strip(), day_first)
    if value is None or not math.isfinite(value):
        return None
    value *= unit
    while abs(value) > MILLISECONDS_ABOVE:  # or microseconds, or nanoseconds
        value /= 1000
    return value


def _written_time(cell: str, day_first: bool | None) -> float:
    if match := CLOCK.fullmatch(cell):
        days, hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if match := YEAR_LAST.fullmatch(cell):
        if day_first is None:
            raise ValueError("could be day-first or month-first; write times as 2026-01-31 14:00:00, or in seconds")
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        cell = f"{match[4]}-{month}-{day} {match[5]}"
    if match := YEAR_FIRST.fullmatch(cell):
        cell = "{}-{:0>2}-{:0>2} {:0>2}{}".format(*match.groups())
    try:
        parsed = datetime.fromisoformat(cell.removesuffix(" UTC"))
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        pass
    for layout in SPELLED:
        with suppress(ValueError):
            return datetime.strptime(cell, layout).replace(tzinfo=UTC).timestamp()
    raise ValueError("is not a time: use seconds, H:MM:SS or 2026-01-31 14:00:00")
