"""The runs whose pings wait in an overloaded web worker's queue. For them alone, that is an outage of ours.

The pulse does not show it, since health checks have a share of ingest's time to themselves. Nor should it: a token
that floods would then put off everyone's alerts.
"""

from collections.abc import Collection

from django.db.models import Q

from heartbeat import bulk, prepared, pulse
from heartbeat.access import actor_for_token
from heartbeat.models import WaitingPing
from heartbeat.models.runs import WATCHED_STATES


def record(token: str, run_names: Collection[str], now: float) -> None:
    """Note that pings with this token have waited for longer than `pulse.OUTAGE_SECONDS`, and still do."""
    if (actor := actor_for_token(token)) and actor.may_ingest:
        runs = actor.runs().filter(Q(name__in=run_names) | Q(sent_name__in=run_names), state__in=WATCHED_STATES)
        rows = [{"run_id": run_id, "at": now} for run_id in runs.order_by("pk").values_list("pk", flat=True)]
        bulk.insert(WaitingPing, rows, key=["run_id"])
        if rows:
            pulse.record(pulse.OVERLOADED, now)


def last_waited(run_ids: Collection[int]) -> dict[int, float]:
    """Count a run's silence from no earlier than this. Most runs have no entry."""
    return dict(prepared.by_key(WaitingPing, "run_id, at", run_ids))
