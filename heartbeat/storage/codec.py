"""The stored formats. The first byte of each is its version; docs/architecture.md has the layouts."""

import threading
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import zstandard
from numpy.typing import NDArray

from heartbeat.storage.points import POINT, Points, make_points
from heartbeat.versions import body_of

VERSION = b"\x01"


class _Zstd(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def _body(stored: bytes | memoryview) -> bytes | memoryview:
    return body_of(stored, VERSION, "Stored data")


def pack(content: bytes) -> bytes:
    return VERSION + _zstd.compress(content)


def unpack(stored: bytes | memoryview) -> bytes:
    return _zstd.decompress(_body(stored))


def narrowed(values: NDArray[np.float64]) -> NDArray[np.floating]:
    """The values as float32, if that loses nothing."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype("<f4")
    same = narrow == values
    return narrow if same.all() or (same | np.isnan(values)).all() else values


def encode_points(points: Points) -> bytes:
    values = narrowed(np.ascontiguousarray(points["value"]))
    planes = [_delta_planes(points["step"].tobytes()), _delta_planes(points["ms"].tobytes()), _planes(values).tobytes()]
    return VERSION + bytes([values.itemsize]) + _zstd.compress(b"".join(planes))


def decode_points(stored: bytes | memoryview) -> Points:
    body = _body(stored)
    width = body[0]
    planes = np.frombuffer(_zstd.decompress(body[1:]), np.uint8).reshape(16 + width, -1)
    with np.errstate(invalid="ignore"):
        return make_points(
            _from_deltas(_column(planes[:8], "<u8")),
            _from_deltas(_column(planes[8:16], "<u8")),
            _column(planes[16:], f"<f{width}"),
        )


def encode_plain(points: Points) -> bytes:
    """Uncompressed, for the coarse rollup: a long curve reads thousands of these."""
    return VERSION + points.tobytes()


def decode_plain(stored: Iterable[bytes]) -> tuple[Points, list[int]]:
    """Many at once: all their points, and how many each held."""
    bodies = [_body(item) for item in stored]
    return np.frombuffer(b"".join(bodies), POINT), [len(body) // POINT.itemsize for body in bodies]


@lru_cache(maxsize=64)
def _delta_planes(numbers: bytes) -> bytes:
    """Cached, since the metrics that a job logs together have the same steps and times."""
    return _planes(_deltas(np.frombuffer(numbers, "<i8"))).tobytes()


def _deltas(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Differences, zigzagged so that a small negative one has zero high bytes too."""
    deltas = numbers.copy()
    deltas[1:] -= numbers[:-1]
    return (deltas << 1) ^ (deltas >> 63)


def _from_deltas(zigzag: NDArray[np.uint64]) -> NDArray[np.int64]:
    return np.cumsum((zigzag >> np.uint64(1)).view("<i8") ^ -(zigzag & np.uint64(1)).view("<i8"))


def _planes(numbers: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Every number's first byte, then every second byte, and so on: like bytes compress better together."""
    return np.ascontiguousarray(np.ascontiguousarray(numbers).view(np.uint8).reshape(len(numbers), -1).T)


def _column(planes: NDArray[np.uint8], dtype: str) -> NDArray:
    return np.ascontiguousarray(planes.T).view(dtype).ravel()
