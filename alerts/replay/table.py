"""CSV: wide, with a column for each metric, or long, with a row for each value, as our export is."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from alerts.replay import cells
from alerts.replay.columns import Options, Row, Unreadable, key, step_column, time_column, whole_step
from heartbeat.beats import MSG_TYPES, TRAIN_METRICS, Beat
from heartbeat.losses import is_loss

SEPARATORS = ",;\t| "
HEADER_WITHIN, SAMPLE = 50, 2000
NAMES = ("name", "metric", "key", "tag")
ABOUT = ("msg_type", "attempt", "rank", "host", "device")


def read_table(lines: Iterator[str], options: Options) -> Iterator[Row]:
    head = list(islice(lines, SAMPLE))
    separator, skipped = _find_header(head[:HEADER_WITHIN], options)
    rest: Iterable[str] = chain(head[skipped:], lines)
    if separator == " ":
        rest = (line.strip() for line in rest)
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
    try:
        header = [cell.strip() for cell in next(reader)]
        numbered = ((reader.line_num + skipped, row) for row in reader if any(row) and not row[0].startswith("#"))
        sample = list(islice(numbered, SAMPLE))
        table = Table(header, [row for _, row in sample], options)
        rows = table.rows(chain(sample, numbered))
        yield from _gathered(rows) if table.value is not None else rows
    except csv.Error as error:
        raise Unreadable(f"line {reader.line_num + skipped}: {error}") from None


def _find_header(lines: list[str], options: Options) -> tuple[str, int]:
    """The separator, and how many lines of title come first: those under which a line names the most that we know."""
    best, found = (0, 0), None
    for separator in SEPARATORS:
        for place, line in enumerate(lines):
            try:
                names = [name for name in next(csv.reader([line], delimiter=separator), []) if name.strip()]
            except csv.Error:
                continue
            known = bool(step_column(names, options.step)) + bool(time_column(names, options.time)[0])
            known += sum(is_loss(metric) or metric in options.metrics for metric in map(options.metric_name, names))
            known += "value" in map(key, names)
            if known and (known, len(names)) > best:
                best, found = (known, len(names)), (separator, place)
        if best[0] >= 2 and separator == "|":
            break  # a title such as "loss by step" must not pass for a header
    if found is None:
        raise Unreadable("found no header that names a step, a time or a loss; name them with --step, --time, --loss")
    return found


class Table:
    def __init__(self, header: list[str], sample: list[list[str]], options: Options) -> None:
        self.header, self.options = header, options
        keys = [key(name) for name in header]
        step, (time, self.unit) = step_column(header, options.step), time_column(header, options.time)
        self.step, self.time = (header.index(name) if name else None for name in (step, time))
        self.name = next((keys.index(name) for name in NAMES if name in keys and "value" in keys), None)
        self.value = None if self.name is None else keys.index("value")
        self.about = {name: keys.index(name) for name in ABOUT if name in keys}
        taken = {self.step, self.time, self.name, *self.about.values()}
        self.metrics = {at: options.metric_name(name) for at, name in enumerate(header) if name and at not in taken}
        self.vital = {at for at, name in self.metrics.items() if is_loss(name) or name in options.metrics}
        for option, asked, found in (("--step", options.step, step), ("--time", options.time, time)):
            if asked and not found:
                raise Unreadable(f"{option}: there is no column {asked}; there are {', '.join(header)}")
        for at in (self.step, self.time, *self.vital):
            if at is not None and keys.count(keys[at]) > 1:
                raise Unreadable(f"two columns are called {header[at]}; rename one")
        for name, count in Counter(self.metrics[at] for at in sorted(self.vital)).items():
            if count > 1:
                raise Unreadable(f"{count} columns hold {name}, as if from several runs; choose one with --loss")
        self.day_first = cells.day_comes_first(cell for row in sample for at, cell in enumerate(row) if at == self.time)
        try:
            numeric = (cell for row in sample for at, cell in enumerate(row) if at in self.metrics or at == self.time)
            self.decimal = options.decimal or cells.decimal_mark(numeric)
        except ValueError as error:
            raise Unreadable(f"{error} could hold a decimal comma or a thousands mark; say --decimal , or .") from None

    def rows(self, numbered: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
        width, wrong = len(self.header), None
        for line, row in numbered:
            if len(row) > width and any(cell.strip() for cell in row[width:]):
                raise Unreadable(f"line {line} has {len(row)} cells, but the header has {width}: a decimal comma?")
            try:
                parsed = self._row(row + [""] * (width - len(row)))
            except Unreadable as error:
                # Forgiven only if no good row follows: a line of totals, or one that was cut short.
                if [cell.strip() for cell in row] != self.header:
                    wrong = wrong or f"line {line}: {error}"
                continue
            if wrong:
                raise Unreadable(wrong)
            if parsed.beat.metrics or parsed.beat.step >= 0:
                yield parsed
        if wrong:
            self.options.note(f"stopped at {wrong}")

    def _row(self, row: list[str]) -> Row:
        at, decimal, metrics = self.step, self.decimal, {}
        beat = Beat(TRAIN_METRICS, -1, math.nan)
        try:
            if at is not None:
                cell = row[at]
                beat.step = whole_step(int(cell) if cell.isdecimal() else self._number(cell), self.header[at])
            if (at := self.time) is not None and (
                time := cells.moment(row[at], decimal, self.unit, self.day_first)
            ) is not None:
                beat.time = time
            if (at := self.value) is not None and self.name is not None:
                if (value := self._number(row[at])) is not None:
                    metrics[self.options.metric_name(_text(row[self.name]))] = value
            else:
                for at, name in self.metrics.items():
                    if row[at] and (value := self._number(row[at], at in self.vital)) is not None:
                        metrics[name] = value
        except ValueError as error:
            raise Unreadable(f"{row[at or 0][:60]!r} in the column {self.header[at or 0]} {error}") from None
        beat.metrics = metrics
        if not self.about:
            return Row(beat)
        about = {name: _text(row[at]) for name, at in self.about.items()}
        if about.get("msg_type") in MSG_TYPES:
            beat.msg_type, beat.device = about["msg_type"], about.get("device", "")
        rank, attempt = (_count(about.get(name, "")) for name in ("rank", "attempt"))
        return Row(beat, rank or 0, about.get("host", ""), attempt)

    def _number(self, cell: str, vital: bool = True) -> float | None:
        try:
            return cells.number(cell, self.decimal)
        except ValueError:
            if vital:
                raise ValueError(f"is not a number (with {self.decimal!r} as the decimal mark)") from None
            return None


def _count(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() and len(cell) < 10 else None


def _text(cell: str) -> str:
    """Our export puts an apostrophe before text that a spreadsheet would run."""
    return cell.removeprefix("'")


def _gathered(rows: Iterable[Row]) -> list[Row]:
    """A long table holds one series after another: make heartbeats of it again, in the order of their sending."""
    beats: dict[tuple[object, ...], Row] = {}
    repeats: Counter[tuple[object, ...]] = Counter()
    for row in rows:
        beat = row.beat
        time = -math.inf if math.isnan(beat.time) else beat.time
        place = (row.attempt or 0, time, beat.step, row.rank, row.host, beat.msg_type, beat.device)
        for name in beat.metrics:
            repeat = 0
            if (*place, 0) in beats and name in beats[*place, 0].beat.metrics:
                repeats[*place, name] += 1
                repeat = repeats[*place, name]
            if (gathered := beats.setdefault((*place, repeat), row)) is not row:
                gathered.beat.metrics.update(beat.metrics)
    return [beats[place] for place in sorted(beats)]
