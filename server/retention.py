"""Deleting old data, by kind. Off until TRAINBEAT_RETENTION is set."""

from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore

from alerts.models import Alert
from heartbeat import housekeeping


def expire(now: float) -> None:
    SessionStore.clear_expired()
    for kind, seconds in settings.RETENTION.items():
        if kind == "runs":
            housekeeping.expire_runs(now - seconds)
        elif kind == "alerts":
            housekeeping.delete_in_steps(Alert.objects.filter(resolved__lt=now - seconds))
        else:
            housekeeping.expire_points(kind, now - seconds)
