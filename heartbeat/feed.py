"""New heartbeats for the rules, each handed over once.

Ids do not commit in order across runs, so there is no cursor: a row is marked instead.
"""

from collections.abc import Collection

from django.db.models import F, Min, Sum, Window

from heartbeat import signals
from heartbeat.beats import Batch
from heartbeat.models import Inbox
from heartbeat.storage import inbox

TAKE_POINTS, TAKE_ROWS = 160_000, 8192


def pending_runs(most: int = 1000) -> list[int]:
    """Runs with heartbeats that the rules have not seen, the longest-waiting first."""
    pending = Inbox.objects.filter(evaluated=False).values("run_id").annotate(first=Min("id"))
    return list(pending.order_by("first").values_list("run_id", flat=True)[:most])


def take(run_ids: Collection[int]) -> list[Batch]:
    """Mark and return these runs' oldest unseen batches, in order. A large backlog takes several calls.

    Call this in the transaction that saves the rules' state, with other evaluators locked out of these runs.
    """
    # The runs get equal shares, so that one's backlog does not hold back another's alert.
    ahead = Window(Sum("points"), partition_by="run_id", order_by="id") - F("points")
    pending = Inbox.objects.filter(run_id__in=run_ids, evaluated=False).order_by(ahead, "id")
    ids = inbox.within(pending.values_list("id", "points")[:TAKE_ROWS], TAKE_POINTS)
    if batches := list(inbox.load(ids)) if ids else []:
        Inbox.objects.filter(pk__in=ids).update(evaluated=True)
        signals.batches_taken.send(Inbox, batches=batches)
    return batches
