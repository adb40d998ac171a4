"""The order in which waiting requests get ingest's threads, so that no sender can starve another.

Tokens share the threads' time equally, however many runs or connections each uses. Within a token, runs take turns,
those with small requests first. A run's own requests keep their order. Small requests whose turns follow one another
are taken as a group. A token's agents have a share of their own, so that a job's burst never makes a host look silent.
"""

import io
import re
import zlib
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from heartbeat import waiting_pings
from heartbeat.api.auth import split_authorization
from heartbeat.api.bodies import GZIP_MAGIC
from heartbeat.api.groups import MAX_BODY_BYTES
from server.web.threads import SENDER_PATHS, is_agents

# Parsing a body takes a thread, so the queue only glances at its start. A wrong guess changes nothing but the order.
GLANCE_BYTES = 2**16
RUN = re.compile(rb'"run"\s*:\s*"((?:[^"\\]++|\\.)*+)')
VITAL = re.compile(rb'"msg_type"\s*:\s*"(?:ping|end)"')
AGENT_NEWS = re.compile(rb'"(?:kernel"\s*:\s*\{|gone"\s*:\s*\[\s*\{)')
# The `Priority` header by which a sender says that its request holds no news. In RFC 9218 it is the lowest urgency.
ROUTINE = "u=7"
# Requests of up to this size are alike. Past it, each doubling is a class of its own.
SMALL_BYTES = 1024
# The most that a group holds, which takes about a tenth of a second to store.
GROUP_REQUESTS, GROUP_BYTES = 32, 2**20
# The shares of the health checks, and of all tokens that have yet to be accepted. No token holds a space.
HEALTH, UNPROVEN = " health", " unproven"
AGENTS = " agents of "  # and a token


@dataclass(eq=False)
class Ticket:
    """A waiting request."""

    token: str
    run: bytes = b""  # as it stands between the quotes
    size_class: int = 0
    is_vital: bool = False  # refusing it could make a live job, or this server, look dead
    size: int = 0
    may_join: bool = False  # a group
    is_routine: bool = False  # so it may wait for a group to form
    body: bytes = b""  # of a job's vital request, decompressed
    has_batches: bool = False  # it is a host's request

    @classmethod
    def of(cls, environ: dict[str, Any]) -> "Ticket":
        if not environ["PATH_INFO"].startswith("/api/"):
            return cls(HEALTH, is_vital=True)
        start, size = _glance(environ["wsgi.input"], int(environ["CONTENT_LENGTH"]))
        run, is_vital = RUN.search(start), size <= GLANCE_BYTES and bool(VITAL.search(start))
        size_class = 0 if is_vital else (size // SMALL_BYTES).bit_length()
        scheme, token = split_authorization(environ.get("HTTP_AUTHORIZATION", ""))
        if is_agents(environ):
            token = AGENTS + token
            if AGENT_NEWS.search(start):
                return cls(token, b"\0news", is_vital=True, size=size)  # ahead of the readings
        path = environ["PATH_INFO"].removesuffix("/")
        is_post = path in SENDER_PATHS and environ["REQUEST_METHOD"] == "POST"
        may_join = is_post and not environ["QUERY_STRING"] and scheme == "bearer" and size <= MAX_BODY_BYTES
        is_routine = may_join and environ.get("HTTP_PRIORITY") == ROUTINE
        body, has_batches = start if is_post and is_vital else b"", path.endswith("/batches")
        return cls(token, run[1] if run else b"", size_class, is_vital, size, may_join, is_routine, body, has_batches)

    @cached_property
    def runs(self) -> set[waiting_pings.RunName]:
        """Those that a vital request is for. Unlike `run`, this is no guess, so it costs a parse."""
        return waiting_pings.runs_in(self.body, self.has_batches)


def _glance(body: IO[bytes], length: int) -> tuple[bytes, int]:
    """The body's start and its size, both after decompression."""
    start = body.read(GLANCE_BYTES)
    if start.startswith(GZIP_MAGIC) and length > 4:
        body.seek(-4, io.SEEK_END)
        length = max(length, int.from_bytes(body.read(), "little"))  # gzip ends with the size
        with suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, GLANCE_BYTES if length <= GLANCE_BYTES else 4096)
    body.seek(0)
    return start, length


class Share:
    """One token's waiting requests, and the time that it has had."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.lines: dict[bytes, deque[Ticket]] = {}  # by run
        # The first ticket of each line, by size class and in the order of their turns.
        self._firsts: dict[int, OrderedDict[Ticket, None]] = defaultdict(OrderedDict)

    def add(self, ticket: Ticket) -> None:
        line = self.lines.setdefault(ticket.run, deque())
        line.append(ticket)
        self._firsts[line[0].size_class].setdefault(line[0])

    def add_first(self, ticket: Ticket) -> None:
        if line := self.lines.setdefault(ticket.run, deque()):
            del self._firsts[line[0].size_class][line[0]]
        line.appendleft(ticket)
        self._firsts[ticket.size_class][ticket] = None
        self._firsts[ticket.size_class].move_to_end(ticket, last=False)

    def next(self) -> Ticket:
        return next(iter(self._firsts[min(size for size, firsts in self._firsts.items() if firsts)]))

    def remove(self, ticket: Ticket) -> None:
        line = self.lines[ticket.run]
        line.remove(ticket)
        self._firsts[ticket.size_class].pop(ticket, None)
        if line:
            self._firsts[line[0].size_class].setdefault(line[0])
        else:
            del self.lines[ticket.run]


class FairQueue:
    """It has no lock and no clock of its own."""

    def __init__(self) -> None:
        self._shares = {HEALTH: Share(), UNPROVEN: Share()}
        self._share_of: dict[Ticket, Share] = {}
        self._waiting: set[Share] = set()
        self._seconds = 0.0  # what the share that was served last had had

    def __len__(self) -> int:
        return len(self._share_of)

    def add(self, ticket: Ticket) -> None:
        self._enter(ticket).add(ticket)

    def give_back(self, tickets: list[Ticket]) -> None:
        """Their group has not answered these. They get their turns back, to be served alone."""
        for ticket in reversed(tickets):
            ticket.may_join = False
            self._enter(ticket).add_first(ticket)

    def _enter(self, ticket: Ticket) -> Share:
        share = self._share_of[ticket] = self._shares.get(ticket.token) or self._shares[UNPROVEN]
        share.seconds = max(share.seconds, self._seconds)  # a token saves up nothing while it is idle
        self._waiting.add(share)
        return share

    def take(self) -> tuple[Ticket, Share] | None:
        """The next request, and the share to which its time is to be added."""
        if not self._waiting:
            return None
        share = min(self._waiting, key=lambda share: share.seconds)
        self._seconds, ticket = share.seconds, share.next()
        self.remove(ticket)
        return ticket, share

    def take_companions(self, first: Ticket, share: Share) -> list[Ticket]:
        """The share's next requests, as far as they can form a group with the one that was just taken."""
        companions, size = list[Ticket](), first.size
        while first.may_join and share.lines and len(companions) + 1 < GROUP_REQUESTS:
            ticket = share.next()
            if not ticket.may_join or ticket.token != first.token or (size := size + ticket.size) > GROUP_BYTES:
                break
            self.remove(ticket)
            companions.append(ticket)
        return companions

    def remove(self, ticket: Ticket) -> bool:
        """False if it is no longer waiting."""
        if (share := self._share_of.pop(ticket, None)) is None:
            return False
        share.remove(ticket)
        if not share.lines:
            self._waiting.remove(share)
        return True

    def is_next_of_its_run(self, ticket: Ticket) -> bool:
        return ticket in self._share_of and self._share_of[ticket].lines[ticket.run][0] is ticket

    def is_proven(self, token: str) -> bool:
        return token in self._shares

    def prove(self, token: str) -> None:
        """Give a token that has been accepted a share of its own. Made-up ones could otherwise take any number."""
        if not self.is_proven(token):
            self._shares[token] = Share()
