"""A sweep: the runs that one person has in one experiment on one cluster, and which of them is best.

The experiment alone would say too little. By default it is the git branch, which a whole team shares.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple
from urllib.parse import urlencode

from django.conf import settings
from django.db.models import Count, Q

from heartbeat import standings
from heartbeat.goals import Goal
from heartbeat.models import Run
from heartbeat.models.runs import WATCHED_STATES
from heartbeat.standings import Standing

MIN_RUNS = 5  # fewer runs than this are shown one by one
MAX_RANKED = 2000  # the runs that are read at once


class Sweep(NamedTuple):
    experiment: str
    owner: str
    cluster: str

    @classmethod
    def of(cls, run: Run) -> "Sweep":
        return cls(run.experiment, run.owner, run.cluster.name)

    @property
    def path(self) -> str:
        """The address of its page. Not by `reverse`, which knows the public path only within a request."""
        query = urlencode({"name": self.experiment, "owner": self.owner, "cluster": self.cluster})
        return f"{settings.PUBLIC_PATH}/experiment?{query}"


COLUMNS = ("experiment", "owner", "cluster__name")


class Winner(NamedTuple):
    run: Run
    goal: Goal
    value: float  # its best
    among: int  # the number of runs in the sweep
    is_final: bool  # none of them is still to end


def in_any(sweeps: Collection[Sweep]) -> Q:
    """A filter for their runs. It costs a query even for no sweep, so a page's number of queries is constant."""
    return Q(Q(pk=0), *(Q(*zip(COLUMNS, sweep, strict=True)) for sweep in sweeps), _connector=Q.OR)


def members(sweeps: Collection[Sweep]) -> dict[Sweep, list[Run]]:
    """Their runs. Past MAX_RANKED in all, the largest sweeps are left out."""
    sizes = Run.objects.filter(in_any(sweeps)).values_list(*COLUMNS).annotate(size=Count("pk")).order_by("size")
    room, chosen = MAX_RANKED, []
    for *key, size in sizes:
        if (room := room - size) >= 0:
            chosen.append(Sweep(*key))
    found = defaultdict(list)
    for run in Run.objects.filter(in_any(chosen)).select_related("cluster").defer("config").order_by("id"):
        found[Sweep.of(run)].append(run)
    return dict(found)


def winner(runs: Sequence[Run], known: Mapping[int, Standing]) -> Winner | None:
    """The best of a sweep's runs by the sweep's goal, if any is sound. `known` has their standings."""
    goal, by_run = standings.compared(runs, known)
    first = min(runs, key=lambda run: by_run[run.pk].order, default=None)
    if first is None or goal is None or (standing := by_run[first.pk]).best is None or standing.problem:
        return None
    return Winner(first, goal, standing.best, len(runs), all(run.state not in WATCHED_STATES for run in runs))


def winners(sweeps: Collection[Sweep]) -> dict[Sweep, Winner | None]:
    found = members(sweeps)
    known = standings.of_runs(list(chain(*found.values())))
    return {sweep: winner(runs, known) for sweep, runs in found.items()}
