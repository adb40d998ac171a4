"""Unsent batches on disk.

    <spool>/<process id>/owner.json                {"format": 1, "url", "host", "pid"}; pid is null after the exit
    <spool>/<process id>/<name>-<count>.json.gz    a request body, as it would have been sent

Home folders on clusters are shared and often cannot lock, so there are no locks. A batch carries its own id, and
sending one twice does no harm.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainbeat._batch import Batch, seal, unseal
from trainbeat._guard import warn
from trainbeat._link import Link, Reply, salvage

FORMAT = 1
ABANDONED_AFTER = 300  # a live owner touches its folder at every retry
BLOCK = 4096
DAMAGED = (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, zlib.error)


class Spool:
    """One process's folder. The limit is for all the folders together."""

    def __init__(self, root: Path, process: str, url: str, limit: int) -> None:
        self.folder = root / process
        self._url = url
        self._limit = limit
        self._own = 0
        self._others = 0
        self._measured = -float("inf")

    def has_room(self, size: int) -> bool:
        if time.monotonic() - self._measured > 60:
            self._measured = time.monotonic()
            self._others = sum(_size(folder) for folder in _folders(self.folder.parent) if folder != self.folder)
        if self._own + self._others + _on_disk(size) > self._limit:
            for folder, _ in abandoned(self.folder.parent):
                warn(f"the spool in {self.folder.parent} is full; the oldest batches of earlier jobs are deleted")
                self._others -= _size(folder)
                _remove(folder)
                if self._own + self._others + _on_disk(size) <= self._limit:
                    break
        return self._own + self._others + _on_disk(size) <= self._limit

    def store(self, batch: Batch) -> None:
        """Move the batch's body to disk. Raises OSError."""
        if not (self.folder / "owner.json").exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._sign(os.getpid())
        path = self.folder / f"{batch.name}-{batch.count}.json.gz"
        _write(path, batch.body)
        batch.path, batch.body = path, b""
        self._own += _on_disk(batch.size)

    def forget(self, batch: Batch) -> None:
        if batch.path:
            self._own -= _on_disk(batch.size)
            with contextlib.suppress(OSError):
                batch.path.unlink()
            if not self._own:
                _remove(self.folder)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder)

    def release(self) -> None:
        """Let another process deliver what is left."""
        with contextlib.suppress(OSError):
            self._sign(None)

    def _sign(self, pid: int | None) -> None:
        owner = {"format": FORMAT, "url": self._url, "host": socket.gethostname(), "pid": pid}
        _write(self.folder / "owner.json", json.dumps(owner).encode())


def abandoned(root: Path, any_host: bool = True) -> Iterator[tuple[Path, str]]:
    """The folders whose process is gone, oldest first, each with the address that it was sending to."""
    for folder in _folders(root):
        try:
            owner = json.loads((folder / "owner.json").read_text())
            if owner["format"] != FORMAT:
                warn(f"{folder} was written by a newer client, and is left for it", "spool format")
            elif not any_host and owner["host"] != socket.gethostname():
                continue
            elif not _alive(owner) or time.time() - folder.stat().st_mtime > ABANDONED_AFTER:
                yield folder, owner["url"]
        except DAMAGED:
            continue


def deliver(folder: Path, link: Link) -> Iterator[tuple[int, Reply]]:
    """Send an abandoned folder as history, a request at a time. It stops at a failure, which is the last reply."""
    for path in sorted(folder.glob("*.json.gz")):
        try:
            envelope, beats = unseal(path.read_bytes())
            batch = seal({**envelope, "backfill": True}, beats, path.name.partition("-")[0])
        except FileNotFoundError:  # another process is delivering this folder too
            continue
        except DAMAGED:
            warn(f"{path} is damaged, and is skipped")
        else:
            for count, reply in send_whole(batch, link):
                yield count, reply
                if reply.status not in (200, 400, 413):
                    return
        with contextlib.suppress(OSError):
            path.unlink()
    _remove(folder)


def send_whole(batch: Batch, link: Link) -> Iterator[tuple[int, Reply]]:
    """Send a batch, in parts if need be. Gives each final reply with the number of heartbeats that it is about."""
    reply = link.post(batch.body)
    parts = salvage(batch, batch.body, reply) if reply.status in (400, 413) else []
    if not parts:
        yield batch.count, reply
    for part in parts:
        yield from send_whole(part, link)


def _alive(owner: dict[str, Any]) -> bool:
    if owner["pid"] is None:
        return False
    if owner["host"] == socket.gethostname() and os.name == "posix":
        try:
            os.kill(owner["pid"], 0)
        except OSError:
            return False
    return True


def _folders(root: Path) -> list[Path]:
    """Only folders with our marker, in case the spool was pointed at a folder that holds other things."""
    found = []
    with contextlib.suppress(OSError):
        for marker in root.glob("*/owner.json"):
            with contextlib.suppress(OSError):
                found.append((marker.stat().st_mtime, marker.parent))
    return [folder for _, folder in sorted(found)]


def _size(folder: Path) -> int:
    try:
        return sum(_on_disk(path.stat().st_size) for path in folder.glob("*.json.gz"))
    except OSError:
        return 0


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _write(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError:  # on a full disk, half a file would take room that the job needs
        partial.unlink(missing_ok=True)
        raise


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for pattern in ("*.json.gz", "*.partial", "owner.json"):
            for path in folder.glob(pattern):
                path.unlink(missing_ok=True)
        folder.rmdir()
