"""API tokens. Only a digest is stored; a generated secret has 256 random bits, so a fast hash is enough."""

import hashlib
import secrets

from django.contrib.auth.models import User

from heartbeat.models import Cluster, Token


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_token(name: str, scope: str, now: float, cluster: str | None = None, user: User | None = None) -> str:
    """Returns the secret, which cannot be had again."""
    secret = f"tb_{secrets.token_urlsafe(32)}"
    Token.objects.create(
        name=name,
        digest=digest(secret),
        hint=secret[:7],
        scope=scope,
        cluster=Cluster.objects.get_or_create(name=cluster)[0] if cluster else None,
        user=user,
        created=now,
    )
    return secret


def revoke_token(token: Token, now: float) -> None:
    Token.objects.filter(pk=token.pk, revoked=None).update(revoked=now)
