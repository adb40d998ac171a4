"""Who is asking, which clusters they see, and what they may do. The API and the dashboard share these answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
from django.contrib.auth.models import User
from django.db.models import QuerySet

from heartbeat import prepared
from heartbeat.models import Cluster, Profile, Role, Run, Scope
from heartbeat.tokens import digest
from heartbeat.values import normalize

RUN_CLUSTER_SQL = "SELECT name FROM heartbeat_cluster WHERE id = (SELECT cluster_id FROM heartbeat_run WHERE id = %s)"
TOKEN_SQL = """SELECT t.id, t.name, t.scope, CAST(t.clusters AS text), u.username, CAST(p.clusters AS text)
    FROM heartbeat_token t LEFT JOIN auth_user u ON u.id = t.user_id LEFT JOIN heartbeat_profile p ON p.user_id = u.id
    WHERE t.digest = %s AND t.revoked IS NULL AND (u.id IS NULL OR u.is_active)"""

Rows = TypeVar("Rows", bound=QuerySet[Any])
Limit = tuple[str, ...] | None  # the names of some clusters; None for every cluster, and empty for none


@dataclass(frozen=True)
class Actor:
    name: str  # as shown in an alert's history
    role: str  # what they may change, given a scope that allows changes
    scope: str | None = None  # a token's; none for a login
    username: str | None = None
    clusters: Limit = None  # all that they may see or touch
    token_id: int | None = None
    operator_of: tuple[str, ...] = ()  # the clusters in which a viewer is an operator

    @property
    def may_ingest(self) -> bool:
        return self.scope in (Scope.INGEST, Scope.ADMIN)

    @property
    def may_read(self) -> bool:
        return self.scope != Scope.INGEST

    @property
    def may_write(self) -> bool:
        return self.scope in (None, Scope.ADMIN)

    @property
    def is_limited(self) -> bool:
        return self.clusters is not None

    @property
    def only_cluster(self) -> str | None:
        """The cluster that is meant where none is named. None says nothing of what they may see."""
        return self.clusters[0] if self.clusters and len(self.clusters) == 1 else None

    @property
    def default_cluster(self) -> str:
        """Where a sender's request goes if it names no cluster."""
        return self.only_cluster or "default"

    @property
    def is_operator(self) -> bool:
        """May stop, acknowledge, silence and set rules in all that they see. Of one cluster, ask `operates`."""
        return self.may_write and self.role in (Role.OPERATOR, Role.ADMIN)

    @property
    def is_admin(self) -> bool:
        """May change what concerns the whole server: channels, users and tokens."""
        return self.may_write and self.role == Role.ADMIN and not self.is_limited

    @property
    def operated(self) -> Limit:
        """The clusters in which they are an operator."""
        if self.is_operator:
            return self.clusters
        return narrowest(self.clusters, self.operator_of) if self.may_write else ()

    def sees(self, cluster: str | None) -> bool:
        """No cluster stands for the whole server, here and in `operates`."""
        return _holds(self.clusters, cluster)

    def operates(self, cluster: str | None) -> bool:
        return _holds(self.operated, cluster)

    def in_cluster(self, cluster: str) -> "Actor":
        """They, as far as one cluster goes."""
        role = Role.OPERATOR if self.operates(cluster) else self.role
        return replace(self, role=role, clusters=narrowest(self.clusters, [normalize(cluster)]))

    def may_control(self, run: Run) -> bool:
        is_own = self.may_write and run.owner == self.username
        return self.operates(run.cluster.name) or (is_own and self.sees(run.cluster.name))

    def within(self, rows: Rows, cluster_field: str = "cluster") -> Rows:
        """The rows that they see. `cluster_field` leads to a row's cluster, as in `run__cluster`."""
        return rows if self.clusters is None else rows.filter(**{f"{cluster_field}__name__in": self.clusters})

    def visible_clusters(self) -> QuerySet[Cluster]:
        clusters = Cluster.objects.order_by("name")
        return clusters if self.clusters is None else clusters.filter(name__in=self.clusters)

    def runs(self) -> QuerySet[Run]:
        return self.within(Run.objects.all())

    def sees_run(self, run_id: int) -> bool:
        """Whether it is among `runs`. The ORM would take a tenth of the time of a curve to say so."""
        found = prepared.execute(RUN_CLUSTER_SQL, [run_id]) if run_id.bit_length() < 64 else []
        return bool(found) and self.sees(found[0][0])


def _holds(limit: Limit, cluster: str | None) -> bool:
    return limit is None or normalize(cluster or "") in limit


def narrowest(*limits: Sequence[str] | None) -> Limit:
    """The clusters that every one of these limits allows."""
    given = [set(limit) for limit in limits if limit is not None]
    return tuple(sorted(set.intersection(*given))) if given else None


def actor_for_user(user: User) -> Actor:
    profile = Profile.objects.filter(user=user).first() or Profile(
        role=Role.ADMIN if user.is_superuser else Role.VIEWER
    )
    clusters, operator_of = narrowest(profile.clusters), tuple(profile.operator_of)
    return Actor(user.username, profile.role, username=user.username, clusters=clusters, operator_of=operator_of)


def role_of(user: User) -> str:
    return actor_for_user(user).role


def user_operates(username: str, cluster: str) -> bool:
    """For a token that only sends, whose own role says nothing of its user's."""
    user = User.objects.filter(username=username).first()
    return user is not None and actor_for_user(user).operates(cluster)


def actor_for_token(secret: str) -> Actor | None:
    """Looked up for every request, so that revoking it, or limiting its user, takes effect at once."""
    for token_id, name, scope, own_limit, username, users_limit in prepared.execute(TOKEN_SQL, [digest(secret)]):
        # A user's token never outranks the user, nor reaches further.
        clusters = narrowest(*(msgspec.json.decode(limit) for limit in (own_limit, users_limit) if limit))
        if username and scope == Scope.ADMIN:
            user = actor_for_user(User.objects.get(username=username))
            return replace(user, scope=scope, clusters=clusters, token_id=token_id)
        return Actor(username or f"token {name}", Role.ADMIN, scope, username, clusters, token_id)
    return None
