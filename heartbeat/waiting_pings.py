"""The runs whose pings wait in an overloaded web worker's queue. For them alone, that is an outage of ours.

The pulse does not show it, since health checks have a share of ingest's time to themselves. Nor should it: a token
that floods would then put off everyone's alerts.
"""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from django.db.models import Q

from heartbeat import bulk, prepared, pulse
from heartbeat.access import Actor, actor_for_token
from heartbeat.ingest import Message, Unusable, parse
from heartbeat.ingest.host_request import parse_batches
from heartbeat.ingest.placement import runs_for_token
from heartbeat.limits import PastLimit
from heartbeat.models import Run, WaitingPing
from heartbeat.models.runs import WATCHED_STATES


class RunName(NamedTuple):
    """As a sender gives it."""

    cluster: str  # empty if that is left to the token
    name: str


def runs_in(body: bytes, has_batches: bool) -> set[RunName]:
    """The runs that a request is for. One that will be refused is for none."""
    try:
        messages = parse_batches(body, time.time()) if has_batches else [parse(body, time.time())]
    except (Unusable, PastLimit, RecursionError):
        return set()
    return {RunName(one.cluster, one.run) for one in messages if isinstance(one, Message)}


def record(token: str, names: Collection[RunName], now: float) -> None:
    """Note that pings with this token have waited for longer than `pulse.OUTAGE_SECONDS`, and still do."""
    if (actor := actor_for_token(token)) and actor.may_ingest and (run_ids := _live_runs(actor, names)):
        bulk.insert(WaitingPing, [{"run_id": run_id, "at": now} for run_id in sorted(run_ids)], key=["run_id"])
        pulse.record(pulse.OVERLOADED, now)


def _live_runs(actor: Actor, names: Collection[RunName]) -> set[int]:
    """The ids of those that ingest may give these pings to. Other clusters and users may have runs of the same name."""
    sent, by_name = {one.name for one in names}, defaultdict[RunName, list[Run]](list)
    runs = actor.runs().filter(Q(name__in=sent) | Q(sent_name__in=sent)).select_related("cluster")
    for run in runs.only("name", "sent_name", "owner", "is_personal", "state", "cluster__name"):
        for name in {run.name, run.sent_name}:
            by_name[RunName(run.cluster.name, name)].append(run)
    found: list[Run] = []
    for cluster, name in names:
        namesakes = by_name[RunName(cluster or actor.default_cluster, name)]
        found += runs_for_token(namesakes, Message(run=name, user=actor.username or ""))
    return {run.pk for run in found if run.state in WATCHED_STATES}


def last_waited(run_ids: Collection[int], until: float) -> dict[int, float]:
    """Count a run's silence from no earlier than this. It is `until` while a ping still waits. Most runs have none."""
    noted = prepared.by_key(WaitingPing, "run_id, at", run_ids)
    return {run_id: until if at > until - pulse.OUTAGE_SECONDS else at for run_id, at in noted}
