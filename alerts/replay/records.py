"""JSON: one record a line, a list of records, or a Hugging Face trainer_state.json."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from alerts.replay import cells
from alerts.replay.columns import Options, Row, Unreadable, step_column, time_column, whole_step
from heartbeat.beats import END, END_STATUSES, MSG_TYPES, PING, TRAIN_METRICS, Beat
from heartbeat.losses import is_loss

DEEPEST = 8


def read_records(lines: Iterator[str], options: Options) -> Iterator[Row]:
    shapes: dict[tuple[str, ...], Shape] = {}
    for where, record in _records(lines, options):
        if not isinstance(record, dict):
            raise Unreadable(f"{where} is not a JSON object")
        flat = dict(_flatten(record, "", DEEPEST))
        if len(shapes) > 1000:
            shapes.clear()
        if (shape := shapes.get(names := tuple(flat))) is None:
            shape = shapes[names] = Shape(names, options)
        try:
            row = shape.row(flat)
        except ValueError as error:
            raise Unreadable(f"{where}: {error}") from None
        for name in shape.losses:
            if flat[name] is None:
                options.note(f"null under {name} is read as NaN; leave the key out where nothing was logged")
        if row.beat.metrics or row.beat.step >= 0 or row.beat.msg_type != TRAIN_METRICS:
            yield row


def _records(lines: Iterator[str], options: Options) -> Iterator[tuple[str, Any]]:
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    try:
        first = _parse(head[-1])
    except ValueError:
        first = None
    if isinstance(first, dict) and "log_history" not in first:
        yield from _one_a_line(chain(head, lines), options)
        return
    try:
        document = _parse("".join(chain(head, lines)))
    except ValueError as error:
        raise Unreadable(f"is neither JSON nor JSON Lines: {error}") from None
    records = document.get("log_history") if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise Unreadable("is JSON, but neither a list of records nor a trainer_state.json with a log_history")
    yield from ((f"record {place}", record) for place, record in enumerate(records, 1))


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _one_a_line(lines: Iterable[str], options: Options) -> Iterator[tuple[str, Any]]:
    broken = 0
    for place, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if broken:
            raise Unreadable(f"line {broken} is not JSON")
        try:
            record = _parse(line.lstrip("\ufeff"))
        except ValueError:
            broken = place
            continue
        yield f"line {place}", record
    if broken:
        options.note(f"passed over the last line, {broken}, which is not JSON")


def _flatten(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if not isinstance(value, dict):
            yield prefix + name, value
        elif depth:
            yield from _flatten(value, "" if (prefix, name) == ("", "metrics") else f"{prefix}{name}_", depth - 1)


class Shape:
    """How to read the records that have these keys."""

    def __init__(self, names: tuple[str, ...], options: Options) -> None:
        self.step = step_column(names, options.step)
        self.time, self.unit = time_column(names, options.time)
        taken = (self.step, self.time, "rank", "attempt")
        self.metrics = {name: options.metric_name(name) for name in names if name not in taken}
        self.losses = [name for name, metric in self.metrics.items() if is_loss(metric)]

    def row(self, flat: dict[str, Any]) -> Row:
        kind = flat["msg_type"] if flat.get("msg_type") in MSG_TYPES else TRAIN_METRICS
        beat = Beat(kind, -1, math.nan, device=_text(flat.get("device")))
        name = self.step
        try:
            if name and (step := flat[name]) is not None:
                beat.step = whole_step(step if type(step) is int else _number(step), name)
            if (name := self.time) and (time := cells.moment(str(flat[name]), ".", self.unit)) is not None:
                beat.time = time
        except ValueError as error:
            raise ValueError(f"{str(flat[name or ''])[:60]!r} under {name} {error}") from None
        if kind == PING:
            beat.phase, beat.text = _text(flat.get("phase")), _text(flat.get("stack"))
        elif kind == END:
            beat.status = flat["status"] if flat.get("status") in END_STATUSES else "finished"
            beat.text = _text(flat.get("message"))
        else:
            values = ((metric, _number(flat[name])) for name, metric in self.metrics.items())
            beat.metrics = {metric: value for metric, value in values if value is not None}
        rank, attempt = (value if type(value := flat.get(name)) is int else None for name in ("rank", "attempt"))
        return Row(beat, rank or 0, _text(flat.get("host")), attempt)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _number(value: Any) -> float | None:
    """As in a heartbeat, null is NaN. Text and lists are no metrics."""
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
