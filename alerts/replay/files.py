"""Opens a file of any supported kind and encoding, and yields its rows oldest first."""

import codecs
import gzip
import io
import math
import os
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice, pairwise
from typing import Any

from alerts.replay.columns import Options, Row, Unreadable
from alerts.replay.records import read_records
from alerts.replay.table import read_table

SNIFF, SAMPLE = 65_536, 200
REPORT_EVERY = 5000  # lines


def read_rows(path: str, options: Options, report: Callable[[float], None] = lambda share: None) -> Iterator[Row]:
    """`report` hears now and then what share of the file has been read."""
    try:
        with open(path, "rb", buffering=SNIFF) as raw:
            size = os.fstat(raw.fileno()).st_size
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # type: ignore[attr-defined]
            head = stream.peek(SNIFF)
            encoding = _encoding(head)
            start = head.decode(encoding, "replace").lstrip()
            if not start:
                raise Unreadable("is empty")
            if "\0" in start or head.startswith(b"PK\3\4"):
                raise Unreadable("is not text; save it as CSV or JSON Lines")
            if start.startswith(("//", "#", "```")) and start.partition("\n")[2].lstrip().startswith("{"):
                raise Unreadable("line 1 is not JSON; remove what stands before the first record")
            is_json = start[0] == "{" or (start[0] == "[" and start[1:].lstrip()[:1] in ("{", "]"))

            def lines() -> Iterator[str]:
                for place, line in enumerate(io.TextIOWrapper(stream, encoding, "replace"), 1):
                    if size and not place % REPORT_EVERY:
                        report(raw.tell() / size)
                    yield line

            yield from _in_order((read_records if is_json else read_table)(lines(), options), options)
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _spreadsheet_days(times: list[float]) -> bool:
    """Days since 1900 lie in this range from 2009 to 2064, and a run's rows are a small part of a day apart."""
    return 40_000 < times[0] < times[-1] < 60_000 and (times[-1] - times[0]) / len(times) < 0.02


def _in_order(rows: Iterator[Row], options: Options) -> Iterator[Row]:
    sample = list(islice(rows, SAMPLE))
    if not sample:
        raise Unreadable("; ".join(options.notes) or "holds no rows of numbers")
    steps = [row.beat.step for row in sample if row.beat.step >= 0]
    if len(set(steps)) > 2 and steps == sorted(steps, reverse=True):
        rows = reversed([*sample, *rows])
        sample = list(islice(rows, SAMPLE))
    times = [row.beat.time for row in sample if row.rank == sample[0].rank and not math.isnan(row.beat.time)]
    if len(times) > 2 and not options.time and _spreadsheet_days(times):
        raise Unreadable(
            f"its times, such as {times[0]}, could be a spreadsheet's days or seconds; "
            "add `(days)` to the column's name, or name it with --time for seconds"
        )
    is_clock = sum(later < earlier for earlier, later in pairwise(times)) <= max(2, len(times) / 5)
    if not is_clock:
        options.note("its times go up and down, as durations do, so they are not used; name a clock with --time")
    for row in chain(sample, rows):
        if not is_clock:
            row.beat.time = math.nan
        yield row
