"""Stored blobs begin with a byte that gives their format's version."""


def body_of(stored: bytes | memoryview, version: bytes, what: str) -> bytes | memoryview:
    if stored[:1] != version:
        raise ValueError(f"{what} has format version {stored[0]}; it takes a newer Trainbeat to read it.")
    return stored[1:]
