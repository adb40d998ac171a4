"""What routes and silences match on. Every key given must match, and any one of a key's patterns will do."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from heartbeat import limits
from heartbeat.ingest import values

PATTERN_KEYS = ("cluster", "run", "owner", "experiment", "rule", "severity", "host")
SIZE_KEYS = ("min_world_size", "max_world_size")
KEYS = (*PATTERN_KEYS, "labels", *SIZE_KEYS)
SEVERITIES = ("critical", "warning", "info")
MOST_PATTERNS = 1000


class Subject(NamedTuple):
    """An alert, or just a run, in the terms of a match."""

    cluster: str
    run: str
    owner: str = ""
    experiment: str = ""
    labels: Mapping[str, str] = {}
    world_size: int = 1
    rule: Sequence[str] = ()  # its name and its type
    severity: str = ""
    host: Sequence[str] = ()


def matches(match: Mapping[str, Any], subject: Subject) -> bool:
    return (
        match.get("min_world_size", 0) <= subject.world_size <= match.get("max_world_size", limits.RANK)
        and all(_fits(match[key], getattr(subject, key)) for key in PATTERN_KEYS if key in match)
        and all(_fits(wanted, subject.labels.get(label, ())) for label, wanted in match.get("labels", {}).items())
    )


def _fits(patterns: str | list[str], names: str | Iterable[str]) -> bool:
    # Only * and ? are special: run names such as `lr[3]` are common.
    return any(
        fnmatchcase(name, pattern.replace("[", "[[]"))
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        for name in ([names] if isinstance(names, str) else names)
    )


def clean_match(match: Any) -> dict[str, Any]:
    """The match as it is stored. Raises ValueError with a sentence that names the mistake."""
    if not isinstance(match, dict):
        raise ValueError("A match must be a map, such as {cluster: a100}.")
    cleaned = {}
    for key, value in match.items():
        if key not in KEYS:
            raise ValueError(f"There is no key {ascii(key)[:80]}; use {', '.join(KEYS)}.")
        try:
            cleaned[key] = _clean(key, value)
        except ValueError as error:
            raise ValueError(f"{key} {error}.") from None
    if cleaned.get("min_world_size", 0) > cleaned.get("max_world_size", limits.RANK):
        raise ValueError("min_world_size is above max_world_size, so nothing could match.")
    return {key: value for key, value in cleaned.items() if value != {}}


def _clean(key: str, value: Any) -> Any:
    if key in SIZE_KEYS:
        return values.integer(value, limits.RANK, lowest=1)
    if key == "labels":
        return values.labels(value)
    listed = value if isinstance(value, list) else [value]
    if not 0 < len(listed) <= MOST_PATTERNS:
        raise ValueError(f"must be a pattern, or a list of 1 to {MOST_PATTERNS:,}")
    patterns = [values.name(pattern) for pattern in listed]
    if key == "severity" and not all(_fits(pattern, SEVERITIES) for pattern in patterns):
        raise ValueError("must be critical, warning or both")
    return patterns if isinstance(value, list) else patterns[0]
