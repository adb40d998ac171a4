"""Authentication and permissions for every API route. `request.auth` is always an Actor."""

from typing import Any, cast

from drf_spectacular.authentication import SessionScheme, TokenScheme
from rest_framework import authentication, exceptions, permissions
from rest_framework.request import Request

from heartbeat import values
from heartbeat.access import Actor, actor_for_token, actor_for_user
from heartbeat.api.parameters import check_parameters


def actor_of(request: Request) -> Actor:
    return cast(Actor, request.auth)


def split_authorization(header: str) -> tuple[str, str]:
    """The scheme, in lower case, and the secret."""
    scheme, _, secret = header.strip().partition(" ")
    return scheme.lower(), secret.strip()


class BearerAuthentication(authentication.TokenAuthentication):
    keyword = "Bearer"

    def authenticate(self, request: Request) -> tuple[None, Actor] | None:
        header = request.META.get("HTTP_AUTHORIZATION")
        if not header:
            return None
        scheme, secret = split_authorization(header)
        if scheme == "basic":
            return None  # meant for a proxy in front of us; the login may still do
        if scheme != "bearer":
            raise exceptions.AuthenticationFailed("Send the token as `Authorization: Bearer TOKEN`.")
        actor = actor_for_token(secret)
        if actor is None:
            raise exceptions.AuthenticationFailed("The token is unknown or has been revoked.")
        return None, actor


class LoginAuthentication(authentication.SessionAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Actor] | None:
        found = super().authenticate(request)
        return (found[0], actor_for_user(found[0])) if found else None


class BearerScheme(TokenScheme):
    target_class = BearerAuthentication  # type: ignore[assignment]
    name, priority = "token", 0


class LoginScheme(SessionScheme):
    target_class = LoginAuthentication  # type: ignore[assignment]
    name = "login"


class IsKnown(permissions.BasePermission):
    """The base of every route's permission. It checks the query too, so that no route can forget to."""

    def has_permission(self, request: Request, view: Any) -> bool:
        allowed = isinstance(request.auth, Actor) and self.allows(request.auth, request)
        if allowed:
            check_parameters(request, view)
        return allowed

    def allows(self, actor: Actor, request: Request) -> bool:
        return True


class CanIngest(IsKnown):
    message = "This takes a token with the ingest or admin scope."

    def allows(self, actor: Actor, request: Request) -> bool:
        return actor.may_ingest


class CanRead(IsKnown):
    """The default. A view that changes something must also ask the actor about that very thing."""

    def allows(self, actor: Actor, request: Request) -> bool:
        if request.method in permissions.SAFE_METHODS:
            self.message = "This takes a login, or a token with the read or admin scope."
            return actor.may_read
        self.message = "This takes a login, or a token with the admin scope."
        return actor.may_write


class IsAdmin(IsKnown):
    message = "This takes an admin's login or an admin token, and one that is not bound to clusters."

    def allows(self, actor: Actor, request: Request) -> bool:
        return actor.is_admin


def cluster_for(actor: Actor, asked: str | None) -> str:
    """The cluster that a sender's request goes to."""
    cluster = values.normalize(asked) if asked else actor.default_cluster
    if not actor.sees(cluster):
        raise beyond_limit(actor, f", not {cluster}." if asked else ". Name a cluster, as with CLUSTER_NAME.")
    return cluster


def beyond_limit(actor: Actor, ending: str = ".") -> exceptions.PermissionDenied:
    who = "token" if actor.scope else "login"
    if not actor.clusters:
        return exceptions.PermissionDenied(f"This {who} reaches no cluster, since its user no longer has access.")
    noun = "cluster" if actor.only_cluster else "clusters"
    return exceptions.PermissionDenied(f"This {who} is bound to the {noun} {', '.join(actor.clusters)}{ending}")
