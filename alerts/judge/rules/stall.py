"""stall: the job makes no progress (hung), is not heard from (silent), or has never shown a step (no_steps)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from alerts.judge.liveness import STACK_CHANGE_GRACE, Liveness
from alerts.judge.params import AUTO, Param, Params
from alerts.judge.rules.base import CRITICAL, NEVER, EvalContext, Rule, Verdict
from alerts.judge.timeouts import PING_TIMEOUT
from diagnosis.engine.stacks import Rank, workers
from diagnosis.engine.wording import NO_STEPS_ADVICE
from diagnosis.flight.compare import compare
from diagnosis.jobs import status as job_status
from heartbeat import flight
from heartbeat.beats import LOST
from heartbeat.durations import duration_text
from heartbeat.phrases import capitalize, join_sentences, name_ranks
from heartbeat.translation import Text, translate

RANK_SILENT, NO_STEPS = "rank_silent", "no_steps"
WHOLE_JOB_CAUSES = ("hung", "silent", NO_STEPS)  # these make the run `stalled`
# In a paced job, this share of the interval is allowed on top of it for a host's request to get through.
DELIVERY_SHARE = 0.5
# With evidence of a hang, there is no warm-up. The ranks that are waited for must have been still for this long.
STILL_SECONDS = 45.0
EARLY_START_UP_LIMIT = 5 * 60.0  # and before the first step, this is the limit
RECHECK_SECONDS = 5.0
ENDING_SECONDS = 60.0  # the longest that an alert waits for an attempt to end, once the scheduler says that its job has


def silent_limit(params: Params, liveness: Liveness) -> float:
    """How long every sender may go unheard."""
    if liveness.phases or not liveness.pings:
        return liveness.limit(params).seconds
    if params["silent_after"] != AUTO:
        return params["silent_after"]
    return liveness.timeout.silent_limit() if params["after"] == AUTO else params["after"]


def ping_limit(params: Params, liveness: Liveness) -> float:
    """How long a sender may go without a ping, outside any phase."""
    limit = liveness.timeout.silent_limit() if params["silent_after"] == AUTO else params["silent_after"]
    return max(limit, (2 + DELIVERY_SHARE) * liveness.report_interval)


def rank_limit(params: Params, liveness: Liveness) -> float:
    """How long one rank may go unheard while others are heard."""
    return max(ping_limit(params, liveness), liveness.limit(params).seconds if liveness.phases else 0.0)


def alive_limit(params: Params, liveness: Liveness) -> float:
    """How long after a heartbeat the process counts as alive. It is less for a short limit with quick pings."""
    if not liveness.pings:
        return PING_TIMEOUT
    return min(PING_TIMEOUT, max(2.5 * liveness.ping_gap, liveness.limit(params).seconds / 2))


def remaining_ranks(context: EvalContext) -> list[Rank]:
    """The ranks that keep an attempt open after others have ended, if pings can tell whether they live."""
    ranks = workers(context.ranks or ())
    left = [rank for rank in ranks if not rank.status]
    ending = not context.status and any(rank.status not in ("", LOST) for rank in ranks)
    return left if ending and all(rank.pings for rank in left) else []


def is_terminating(context: EvalContext) -> bool:
    """Whether every rank that has not ended has worked on after a SIGTERM, so that a SIGKILL is to be expected."""
    left = [rank for rank in workers(context.ranks or ()) if rank.status in ("", LOST)]
    return bool(left) and all(rank.had_sigterm for rank in left)


def killed_by(params: Params, context: EvalContext) -> float:
    """When silence shows that a job which is terminating has been killed. No phase puts this off."""
    liveness = context.liveness
    if context.status or not (liveness.was_heard and liveness.has_ending):
        return NEVER
    wait = max(silent_limit(params, liveness), alive_limit(params, liveness))
    return max(liveness.last_seen, context.since) + (
        min(wait, ping_limit(params, liveness)) if liveness.pings else wait
    )


def silent_ranks(params: Params, context: EvalContext) -> list[Rank]:
    latest = context.now - rank_limit(params, context.liveness)
    return [
        rank
        for rank in workers(context.ranks or ())
        if rank.status == LOST or (rank.pings and not rank.status and max(rank.last_seen, context.since) <= latest)
    ]


class Evidence(NamedTuple):
    """That a job hangs, whatever it may have shown of pauses so far."""

    is_mismatch: bool
    ranks: list[int]  # those that the others wait for, or that have entered another collective


class EarlyHang(msgspec.Struct):
    evidence: Evidence
    last_progress: float  # it holds until there is more


def find_evidence(ranks: list[Rank], now: float, unheard_limit: float) -> Evidence | None:
    """Whether ranks wait in a collective for one that stands still, or have entered different collectives.

    Every rank that does not wait must be still, since the one that is waited for may itself wait for a busy one, on a
    lock. What the waiting ranks use says nothing: in NCCL they spin.
    """
    if any(rank.status or rank.last_seen < now - unheard_limit for rank in ranks):
        return None
    still = {rank.rank for rank in ranks if rank.still_for >= STILL_SECONDS}
    others = {rank.flight for rank in ranks if rank.rank not in still}
    if not all(stored and flight.decode(stored).is_waiting for stored in others):
        return None
    summaries = flight.decode_all({rank.rank: rank.flight for rank in ranks})
    for finding in compare(summaries, max(rank.rank for rank in ranks) + 1):
        if finding.kind == "mismatch" or (finding.ranks and still.issuperset(finding.ranks)):
            return Evidence(finding.kind == "mismatch", list(finding.ranks))
    return None


def early_limit(liveness: Liveness) -> float:
    """How long a job may go without progress if there is evidence of a hang. A pause that it has shown is allowed."""
    limit = max(liveness.timeout.learned_limit(), (1 + DELIVERY_SHARE) * liveness.report_interval)
    return limit if liveness.timeout.step_count else max(limit, EARLY_START_UP_LIMIT)


class Stall(Rule):
    name = "stall"
    help = translate("The job makes no progress, or is not heard from.")
    parameters = (
        Param("after", "duration_or_auto", translate("How long without progress; `auto` learns it."), AUTO, least=0),
        Param("silent_after", "duration_or_auto", translate("How long without a ping."), AUTO, least=0),
        Param("lost_after", "duration", translate("How much longer a silent run takes to become lost."), 1800.0),
    )
    severity = CRITICAL
    reads = frozenset()

    cause: str = ""
    early: EarlyHang | None = None
    looked_at: float = 0.0  # when it last looked for evidence
    held_since: float = 0.0  # since then it would fire, but waits for the scheduler

    def move_times(self, move: Callable[[float], float]) -> None:
        self.looked_at, self.held_since = move(self.looked_at), move(self.held_since)
        if self.early:
            self.early.last_progress = move(self.early.last_progress)

    def early_at(self, params: Params, context: EvalContext) -> float:
        """From when to look for evidence of a hang among the ranks."""
        liveness = context.liveness
        is_allowed = params["after"] != AUTO or liveness.phases  # somebody has said how long to wait
        if is_allowed or self.cause or context.status or liveness.flight_at <= liveness.last_progress:
            return NEVER
        start = max(liveness.last_progress, context.since)
        news_at = self.looked_at + liveness.report_interval  # looking at thousands of ranks takes a second or two
        return max(start + early_limit(liveness), liveness.saving_at + STILL_SECONDS, news_at)

    def deadline(self, params: Params, context: EvalContext) -> float:
        liveness = context.liveness
        if not liveness.was_heard or context.status:
            return NEVER
        if self.early and liveness.last_progress <= self.early.last_progress:
            return liveness.last_progress
        # Only progress ends a stall. An outage of the server, or a stack that changes, is no recovery.
        stalled = self.cause not in ("", RANK_SILENT)
        since = -math.inf if stalled else context.since
        limit = liveness.limit(params)
        start = max(liveness.last_progress, since)
        # Until every host of a paced job has reported, the ranks of the slowest to report would seem to be behind.
        hung = start + max(limit.seconds, (1 + DELIVERY_SHARE) * liveness.report_interval)
        if liveness.busy_at and not stalled and limit.basis not in ("fixed", "phase_declared"):
            busy_until = liveness.busy_at + STACK_CHANGE_GRACE
            hung = max(hung, min(busy_until, start + liveness.max_busy_seconds(limit.seconds)))
        if loop := liveness.loop(params):
            hung = min(hung, max(liveness.last_seen, since) + loop[0])
        return min(hung, max(liveness.last_seen, since) + silent_limit(params, liveness)) if liveness.pings else hung

    def due(self, params: Params, context: EvalContext) -> float:
        if self.cause in ("hung", NO_STEPS) and not context.status:
            return max(context.liveness.last_seen, context.since) + alive_limit(params, context.liveness)
        if self.cause == "silent":
            return NEVER
        if self.held_since and not context.status:
            return context.now + job_status.RECHECK_SECONDS
        return min(self.deadline(params, context), max(self.early_at(params, context), context.now + RECHECK_SECONDS))

    def check(self, params: Params, context: EvalContext) -> Verdict | None:
        liveness = context.liveness
        if self.early and liveness.last_progress > self.early.last_progress:
            self.early = None
        if context.now > self.held_since + 2 * ENDING_SECONDS:  # the job has gone on since
            self.held_since = 0.0
        if context.ranks and self.early_at(params, context) <= context.now < self.deadline(params, context):
            evidence = find_evidence(workers(context.ranks), context.now, PING_TIMEOUT + liveness.report_interval)
            self.early, self.looked_at = evidence and EarlyHang(evidence, liveness.last_progress), context.now
        late = context.now >= (deadline := self.deadline(params, context))
        if context.ranks is None and (late or self.cause in ("", RANK_SILENT)):
            return None
        missing, left, verdict = silent_ranks(params, context), remaining_ranks(context), Verdict()
        if not self.cause and left and all(rank.last_seen < context.now - PING_TIMEOUT for rank in left):
            return None  # the attempt is about to end, and the crash rule will say why
        if late and is_terminating(context) and (liveness.last_seen < deadline or self.cause):
            return None  # unless it is heard again, the attempt is about to end as terminated
        if late:
            verdict = self._stalled(params, context, missing)
        elif self._is_rank_silent(params, context, missing):
            summary, since = _silent_ranks_summary(missing, context), min(rank.last_seen for rank in missing)
            verdict = Verdict(RANK_SILENT, summary, liveness.step, since=since, hosts=hosts_of(missing))
        self.held_since = (self.held_since or context.now) if verdict.cause and not self.cause else 0.0
        if self.held_since and self._waits_for_scheduler(verdict, context):
            return None
        self.cause, self.held_since = verdict.cause, 0.0
        return verdict

    def _waits_for_scheduler(self, verdict: Verdict, context: EvalContext) -> bool:
        """A job that was cancelled or preempted may vanish without a word."""
        if context.job.how in job_status.EXPLAINED:
            return context.now < self.held_since + ENDING_SECONDS
        # It went at some time between its last heartbeat and the ping that should have followed.
        gone_by = (verdict.since or 0.0) + (0.0 if verdict.cause == "hung" else context.liveness.ping_gap)
        return context.job.is_awaited(min(gone_by, self.held_since), self.held_since, context.now)

    def _is_rank_silent(self, params: Params, context: EvalContext, missing: list[Rank]) -> bool:
        """Whether these ranks are silent while the others are alive."""
        if not missing or context.status:
            return False
        if self.cause:
            return True
        liveness, last = context.liveness, min(rank.last_seen for rank in missing)
        if liveness.last_seen < context.now - PING_TIMEOUT:
            return False  # the others are falling silent too
        # While the rest wait for it, the rank may only be busy, and a fixed limit says for how long.
        return liveness.last_progress > last + PING_TIMEOUT or context.now - last >= silent_limit(params, liveness)

    def _stalled(self, params: Params, context: EvalContext, missing: list[Rank]) -> Verdict:
        liveness, ranks = context.liveness, context.ranks or []
        limit, began = liveness.limit(params), liveness.last_progress
        loop = liveness.loop(params)
        if loop and context.now >= liveness.last_seen + loop[0]:
            limit, began = loop[1], liveness.visits_began
        where = translate("step {step}", step=f"{liveness.step:,}")
        if limit.phase:
            where = translate("step {step}, in the phase {phase}", step=f"{liveness.step:,}", phase=limit.phase)
        values = {"where": where, "time": duration_text(limit.seconds), "why": limit.why}
        culprits = []
        if self.early:
            named = set(self.early.evidence.ranks)
            culprits = [rank for rank in workers(ranks) if rank.rank in named]
            values |= {"time": duration_text(early_limit(liveness)), "why": _why_early(self.early.evidence, culprits)}
        alive = liveness.pings or liveness.last_seen > began
        # A job that was found hung has not fallen silent just because we could not hear it.
        heard = max(liveness.last_seen, context.since) if self.cause in ("hung", NO_STEPS) else liveness.last_seen
        if not alive or context.now >= heard + alive_limit(params, liveness):
            if liveness.pings and not limit.phase:
                quiet = min(limit.seconds, silent_limit(params, liveness))
                allowed = quiet if context.now >= liveness.last_seen + quiet else alive_limit(params, liveness)
                why = translate("pings have stopped: killed, frozen or cut off")
                values |= {"time": duration_text(allowed), "why": why}
            summary = translate("Silent since {where}: no heartbeat for over {time} ({why}).", **values)
            unheard = [rank for rank in ranks if rank.status in ("", LOST)]
            return Verdict("silent", summary, liveness.step, since=liveness.last_seen, hosts=hosts_of(unheard))
        ended = [rank.rank for rank in workers(ranks) if rank.status not in ("", LOST)]
        if liveness.shows_nothing and not (missing or ended or liveness.flight_at):
            summary = translate("No step has been recognised in {time}, though the process is alive.", **values)
            return Verdict(NO_STEPS, join_sentences(summary, NO_STEPS_ADVICE), since=began)
        summary = join_sentences(
            translate("Hung at {where}: the process is alive, but no progress for over {time} ({why}).", **values),
            _silent_ranks_summary(missing, context) if missing else None,
            capitalize(translate("{ranks} already ended.", ranks=name_ranks(ended))) if ended else None,
        )
        hosts = list(dict.fromkeys([*hosts_of(missing), *hosts_of(culprits)]))
        return Verdict("hung", summary, liveness.step, since=began, hosts=hosts)


def _why_early(evidence: Evidence, culprits: list[Rank]) -> Text:
    if evidence.is_mismatch:
        return translate("the ranks have entered different collectives")
    ranks = name_ranks(evidence.ranks, hosts_of(culprits))
    return translate("the others wait for {ranks}, where nothing is running", ranks=ranks)


def _silent_ranks_summary(missing: list[Rank], context: EvalContext) -> Text:
    ranks = name_ranks((rank.rank for rank in missing), hosts_of(missing))
    step = f"{min(rank.step for rank in missing) or context.liveness.step:,}"  # a rank may send no step of its own
    if len(missing) == len(workers(context.ranks or ())):
        return capitalize(translate("{ranks} went silent at step {step}.", ranks=ranks, step=step))
    summary = translate("{ranks} went silent at step {step}, while the others are alive.", ranks=ranks, step=step)
    return capitalize(summary)


def hosts_of(ranks: list[Rank]) -> list[str]:
    return sorted({rank.host for rank in ranks} - {""})
