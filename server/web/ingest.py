"""Ingest's threads, which serve requests in the order that `fairness` gives and refuse those that wait too long.

One thread serves while it keeps up. Requests that arrive meanwhile are then stored as a group, which costs far less
than a thread and a commit for each. Another thread starts when a request has waited, as behind one that needs a lock.
Routine requests, which are nearly all of a large cluster's, wait a moment for each other, so that they form groups too.
A thread that has company waits a little between groups, or senders that post again at once would split into small ones.
"""

import asyncio
import threading
import time
from collections import defaultdict
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from heartbeat.api.groups import MAX_BODY_BYTES
from heartbeat.waiting_pings import RunName
from server.web import threads
from server.web.fairness import GROUP_REQUESTS, FairQueue, Share, Ticket
from server.web.threads import Reply

SECONDS_BEFORE_ANOTHER_THREAD = 0.02
GATHER_SECONDS = 0.4  # for routine requests
MAX_SECONDS_BETWEEN_GROUPS = 0.005
# Our client waits 10 s for a reply. A vital request is worth storing even after its sender has given up.
MAX_WAIT_SECONDS, MAX_VITAL_WAIT_SECONDS = 5, 30

serving_routine = ContextVar("serving_routine", default=False)  # whether this thread's requests are all routine


class Overloaded(Exception):
    pass


@dataclass
class _Request:
    environ: dict[str, Any]
    reply: asyncio.Future[Reply]
    arrived: float = field(default_factory=time.monotonic)
    timer: asyncio.TimerHandle = field(init=False)  # from when it enters the queue


class Dispatcher:
    """The lock guards the queue and the count of threads. Only the event loop touches a reply or a timer."""

    def __init__(self, pool: threads.Pool) -> None:
        self._pool, self._lock, self._queue = pool, threading.Lock(), FairQueue()
        self._requests: dict[Ticket, _Request] = {}  # until they are answered or refused
        self._serving = 0  # threads
        self._has_enough, self._enough = threading.Condition(self._lock), 0  # requests, for the next group
        self._gathered: list[Ticket] = []  # routine requests that are not in the queue yet

    async def run(self, environ: dict[str, Any]) -> Reply:
        loop, ticket = asyncio.get_running_loop(), Ticket.of(environ)
        request = self._requests[ticket] = _Request(environ, loop.create_future())
        if not ticket.is_routine:
            self._enter([ticket])
        else:
            if not self._gathered:
                loop.call_later(GATHER_SECONDS, self._enter_gathered)
            self._gathered.append(ticket)
        return await request.reply

    def runs_kept_waiting(self, seconds: float) -> dict[str, set[RunName]]:
        """By token, the runs that have had a vital request waiting for this long. Any thread may ask."""
        before, names = time.monotonic() - seconds, defaultdict[str, set[RunName]](set)
        for ticket, request in self._requests.copy().items():
            is_late = ticket.is_vital and request.arrived <= before and self._queue.is_proven(ticket.token)
            if is_late and ticket.runs:
                names[ticket.token] |= ticket.runs
        return names

    def _enter_gathered(self) -> None:
        gathered, self._gathered = self._gathered, []
        self._enter(gathered)

    def _enter(self, tickets: list[Ticket]) -> None:
        with self._lock:
            for ticket in tickets:
                self._requests[ticket].timer = self._begin_wait(ticket)
                self._queue.add(ticket)
            if len(self._queue) >= self._enough:
                self._has_enough.notify()
            self._start_thread(up_to=1)

    def _begin_wait(self, ticket: Ticket) -> asyncio.TimerHandle:
        seconds = GATHER_SECONDS if ticket.is_routine else SECONDS_BEFORE_ANOTHER_THREAD
        return asyncio.get_running_loop().call_later(seconds, self._hurry, ticket)

    def _start_thread(self, up_to: int) -> None:
        if self._queue and self._serving < up_to:
            self._serving += 1
            self._pool.start(self._serve)

    def _hurry(self, ticket: Ticket) -> None:
        seconds = MAX_VITAL_WAIT_SECONDS if ticket.is_vital else MAX_WAIT_SECONDS
        self._requests[ticket].timer = asyncio.get_running_loop().call_later(seconds, self._refuse, ticket)
        with self._lock:
            self._start_thread(up_to=self._pool.threads)

    def _refuse(self, ticket: Ticket) -> None:
        with self._lock:
            # Its run would lose its turn, and in a long queue might never be heard, and so be taken for silent.
            if ticket.is_vital and self._queue.is_next_of_its_run(ticket):
                return
            was_waiting = self._queue.remove(ticket)
        if was_waiting:
            self._reply({ticket: Overloaded()}, [])

    def _reply(self, answers: dict[Ticket, Reply | Exception], given_back: list[Ticket]) -> None:
        for ticket in given_back:
            if request := self._requests.get(ticket):  # another thread may have answered it by now
                request.timer.cancel()
                request.timer = self._begin_wait(ticket)
        for ticket, answer in answers.items():
            request = self._requests.pop(ticket)
            request.timer.cancel()
            if request.reply.cancelled():
                continue
            if isinstance(answer, Exception):
                request.reply.set_exception(answer)
            else:
                request.reply.set_result(answer)

    def _serve(self) -> None:
        """Answer requests until none waits. The thread takes them itself, which spares a turn of the event loop."""
        while taken := self._take():
            tickets, share = taken
            began, loop = time.monotonic(), self._requests[tickets[0]].reply.get_loop()
            answers = self._answer(tickets)
            given_back = [ticket for ticket in tickets if ticket not in answers]
            with self._lock:
                share.seconds += time.monotonic() - began
                if any(not isinstance(answer, Exception) and answer[0] == 200 for answer in answers.values()):
                    self._queue.prove(tickets[0].token)
                self._queue.give_back(given_back)
                expected = len(self._queue) + len(answers)
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._reply, answers, given_back)
                if tickets[0].size > MAX_BODY_BYTES:
                    _let_catch_up(loop)
            if tickets[0].may_join and expected > 1:
                self._wait_for_group(min(expected, GROUP_REQUESTS))

    def _wait_for_group(self, size: int) -> None:
        with self._lock:
            self._enough = size
            self._has_enough.wait_for(lambda: len(self._queue) >= size, MAX_SECONDS_BETWEEN_GROUPS)

    def _take(self) -> tuple[list[Ticket], Share] | None:
        with self._lock:
            if (taken := self._queue.take()) is None:
                self._serving -= 1
                return None
            first, share = taken
            return [first, *self._queue.take_companions(first, share)], share

    def _answer(self, tickets: list[Ticket]) -> dict[Ticket, Reply | Exception]:
        """A group may leave some of its requests unanswered."""
        environs = [self._requests[ticket].environ for ticket in tickets]
        serving_routine.set(all(ticket.is_routine for ticket in tickets))
        try:
            if len(tickets) == 1:
                return {tickets[0]: threads.answer(environs[0])}
            return {tickets[place]: reply for place, reply in threads.answer_group(environs).items()}
        except Exception as error:
            return dict.fromkeys(tickets, error)


def _let_catch_up(loop: asyncio.AbstractEventLoop) -> None:
    """Wait until the event loop has dealt with what has arrived so far.

    Large requests hold the GIL for milliseconds at a time, and the loop needs it for every read. In a flood it would
    fall many seconds behind, and a small request would wait that long before it even had a turn.
    """
    caught_up = threading.Event()
    loop.call_soon_threadsafe(caught_up.set)
    caught_up.wait(MAX_WAIT_SECONDS)


dispatcher = Dispatcher(threads.INGEST)
