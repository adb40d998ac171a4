"""Slowing the guessing of passwords. Tries are counted in the database, so every web process sees them."""

import ipaddress

from django.conf import settings
from django.http import HttpRequest
from django.utils.crypto import salted_hmac

from heartbeat.models import LoginTry

WINDOW_SECONDS = 600
# The limit on an account alone is high, since it lets a stranger lock its owner out.
PER_ACCOUNT_AND_ADDRESS, PER_ADDRESS, PER_ACCOUNT = 5, 30, 100


def address_of(request: HttpRequest) -> str:
    """Only the entries of X-Forwarded-For that our own proxies added can be believed."""
    hops = [*request.headers.get("X-Forwarded-For", "").split(","), request.META.get("REMOTE_ADDR", "")]
    text = hops[-1 - settings.TRUSTED_PROXIES] if len(hops) > settings.TRUSTED_PROXIES else ""
    try:
        address = ipaddress.ip_address(text.strip() or hops[-1])
    except ValueError:
        return hops[-1][:64]
    if isinstance(address, ipaddress.IPv6Address):
        # One machine commonly has a whole /64 to itself.
        return str(address.ipv4_mapped or ipaddress.ip_network((int(address), 64), strict=False))
    return str(address)


def _account(username: str) -> str:
    return salted_hmac("login", username.encode(errors="replace"), algorithm="sha256").hexdigest()


def begin(username: str, address: str, now: float) -> float:
    """Count a try, before its password is checked so that parallel ones count too. Returns the seconds to wait."""
    LoginTry.objects.filter(at__lte=now - WINDOW_SECONDS).delete()
    account = _account(username)
    this = LoginTry.objects.create(account=account, address=address, at=now)
    others = LoginTry.objects.exclude(pk=this.pk).order_by("-at").values_list("at", flat=True)
    limits = (
        (others.filter(account=account, address=address), PER_ACCOUNT_AND_ADDRESS),
        (others.filter(address=address), PER_ADDRESS),
        (others.filter(account=account), PER_ACCOUNT),
    )
    blocking = [at for tries, most in limits for at in tries[most - 1 : most]]
    if not blocking:
        return 0
    this.delete()
    return max(blocking) + WINDOW_SECONDS - now


def succeed(username: str, address: str) -> None:
    LoginTry.objects.filter(account=_account(username), address=address).delete()
