"""An inbox row's heartbeats. Their values lie apart, as matrices, so that curves are made of them without a loop."""

import struct
from collections import defaultdict
from itertools import chain, repeat

import msgspec

from heartbeat.beats import Beat
from heartbeat.storage import codec


class Table(msgspec.Struct, array_like=True, gc=False):
    """The values of those beats that have the same type, device and names."""

    names: tuple[str, ...]
    places: list[int]  # of the beats
    values: bytes  # little-endian float64, a row for each beat


class Payload(msgspec.Struct, array_like=True, gc=False):
    beats: list[Beat]  # without their metrics
    tables: list[Table]

    @classmethod
    def of(cls, beats: list[Beat]) -> "Payload":
        shapes: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for place, beat in enumerate(beats):
            if beat.metrics:
                shapes[beat.msg_type, beat.device, *beat.metrics].append(place)
        tables = []
        for shape, places in shapes.items():
            values = list(chain.from_iterable([beats[place].metrics.values() for place in places]))
            tables.append(Table(shape[2:], places, struct.pack(f"<{len(values)}d", *values)))
        return cls([msgspec.structs.replace(beat, metrics={}) for beat in beats], tables)

    def whole_beats(self) -> list[Beat]:
        beats = self.beats
        for table in self.tables:
            rows = struct.iter_unpack(f"<{len(table.names)}d", table.values)
            for place, metrics in zip(table.places, map(dict, map(zip, repeat(table.names), rows)), strict=True):
                beats[place].metrics = metrics
        return beats

    def encode(self) -> bytes:
        return codec.pack(msgspec.msgpack.encode(self))


_decoder = msgspec.msgpack.Decoder(Payload)


def decode(stored: bytes | memoryview) -> Payload:
    return _decoder.decode(codec.unpack(stored))
