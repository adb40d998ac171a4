"""The lines of a log file as console heartbeats, with none sent twice, however often `trainbeat tail` reads it."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import json
import math
import time
from pathlib import Path

from trainbeat._console.host import Console, as_beats
from trainbeat._console.lines import Lines
from trainbeat._console.relay.records import OUTPUT
from trainbeat._console.screen import Line
from trainbeat._console.selection import Neighbours, Selection, shown
from trainbeat._progress import Beat
from trainbeat._settings import Settings, spool_dir
from trainbeat.cli._logs import MAX_LINE, parse_timestamp

# What is sent of the start and the end of a long history, measured as in `lines`.
HISTORY_HEAD, HISTORY_TAIL = 40_000_000, 4_000_000


class History:
    """Lines that were written before now. Each has the time that it gives, or else that of the lines around it."""

    def __init__(self) -> None:
        self._reader = Lines(HISTORY_HEAD, rate=0, flood_tail=HISTORY_TAIL)
        self._lines: list[Line] = []
        self._reads = 0

    def add(self, data: bytes) -> None:
        self._reads += 1  # it stands in for the clock, so that the same file always gives the same lines
        self._reader.add((self._reads, 0, OUTPUT, data))
        self._lines += self._reader.take(self._reads)

    def beats(self, modified: float) -> list[Beat]:
        lines = shown(self._lines + self._reader.take(math.inf))
        times = [found if (found := parse_timestamp(line.text)) and found <= modified else 0 for line in lines]
        moment = next(filter(None, times), modified)
        return as_beats([Line(moment := max(moment, found), line.text) for line, found in zip(lines, times)])


class FileConsole:
    """Takes a file's bytes from its start: as history, and after `follow` as they are written.

    A note beside the spool says how much of the file has been sent, with a digest of that much, and to which run.
    """

    def __init__(self, settings: Settings, start: bytes) -> None:
        self._settings = settings
        key = repr((settings.url, settings.identity["run"], start[:200].partition(b"\n")[0]))
        self._note: Path = spool_dir() / f"tail-lines-{hashlib.sha256(key.encode()).hexdigest()[:16]}.v1"
        self._sent_length, self._sent_digest, self._sent_page = 0, "", ""
        with contextlib.suppress(OSError, ValueError):
            length, self._sent_digest, self._sent_page = self._note.read_text().split(" ")
            self._sent_length = int(length)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(start[:3].ljust(3)))("replace")
        self._rest = b""
        self._length, self._digest = 0, hashlib.sha256()
        self._old, self._new = History(), History()
        self._is_same_file = False
        self._live: Console | None = None

    def add(self, data: bytes, last: bool = False) -> None:
        """A line that is half written waits, unless this is the `last` call."""
        data = self._rest + self._decoder.decode(data).encode()
        end = len(data) if last or len(data) > 2 * MAX_LINE else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        data, self._rest = data[:end], data[end:]
        if not self._live and (old := data[: max(self._sent_length - self._length, 0)]):
            self._count(old)
            self._old.add(old)
            self._is_same_file, data = self._digest.hexdigest() == self._sent_digest, data[len(old) :]
        if data:
            self._count(data)
            self._live.add((time.time(), 0, OUTPUT, data)) if self._live else self._new.add(data)

    def history(self, page: str | None, modified: float) -> list[tuple[str, Beat]]:
        """The heartbeats that the run at `page` lacks, each with a name that is the same whenever it is made."""
        is_sent = self._is_same_file and page in (None, self._sent_page)  # a run that was deleted has another page
        parts = {self._sent_length: self._new} if is_sent else {-1: self._old, self._sent_length: self._new}
        self._old, self._new = History(), History()
        return [
            (repr((start, number, [text for _, text in beat["lines"]])), beat)
            for start, part in parts.items()
            for number, beat in enumerate(part.beats(modified))
        ]

    def follow(self) -> None:
        self._live = Console(Selection(0, 1, True, Neighbours()), self._settings.ping_interval)

    def read(self, last: bool = False) -> list[Beat]:
        """The heartbeats of what has been added since `follow`."""
        assert self._live
        if last:
            self.add(b"", last=True)
        return self._live.flush() if last else self._live.read()

    def note_sent(self, page: str | None) -> None:
        self._sent_page = page or self._sent_page
        with contextlib.suppress(OSError):
            self._note.parent.mkdir(parents=True, exist_ok=True)
            self._note.write_text(f"{self._length} {self._digest.hexdigest()} {self._sent_page}")

    def _count(self, data: bytes) -> None:
        self._length += len(data)
        self._digest.update(data)
