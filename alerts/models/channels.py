import hashlib
from urllib.parse import urlsplit

from django.conf import settings
from django.db import models

from alerts.channels.endpoints import APPRISE, FEISHU, WEBHOOK, Endpoint, check_endpoint

DEFAULT = "default"


class Channel(models.Model):
    """Somewhere that messages go. `url` and `secret` are secrets: show `where` instead."""

    KINDS = [(FEISHU, "Feishu or Lark"), (WEBHOOK, "JSON webhook"), (APPRISE, "Apprise")]
    LANGUAGES = [("en", "English"), ("zh", "中文")]

    name = models.CharField(max_length=64, unique=True)
    kind = models.CharField(max_length=16, choices=KINDS, default=FEISHU)
    url = models.CharField(max_length=2000)
    secret = models.CharField(max_length=256, blank=True)
    keyword = models.CharField(max_length=64, blank=True)
    language = models.CharField(max_length=8, choices=LANGUAGES, default="en")
    declared = models.BooleanField(default=False)  # in the operator's YAML

    # One worker at a time sends on a channel, so that nothing goes twice or out of order.
    lease = models.CharField(max_length=32, blank=True, editable=False)
    leased_until = models.FloatField(default=0, editable=False)

    failures = models.IntegerField(default=0, editable=False)  # in a row
    retry_at = models.FloatField(default=0, editable=False)
    failing_since = models.FloatField(null=True, editable=False)
    broken_since = models.FloatField(null=True, editable=False)
    last_error = models.TextField(blank=True, editable=False)
    last_sent = models.FloatField(null=True, editable=False)

    def __str__(self) -> str:
        return self.name

    @property
    def from_environment(self) -> bool:
        return self.name == DEFAULT and bool(settings.FEISHU_WEBHOOK) and not self._state.adding

    @property
    def editable(self) -> bool:
        """Over the web, that is."""
        return not (self.declared or self.from_environment)

    @property
    def endpoint(self) -> Endpoint:
        if self.from_environment:
            url, secret = settings.FEISHU_WEBHOOK, settings.FEISHU_SECRET
            return Endpoint(FEISHU, url, secret, settings.FEISHU_KEYWORD, settings.FEISHU_LANGUAGE, trusted=True)
        return Endpoint(self.kind, self.url, self.secret, self.keyword, self.language, trusted=self.declared)

    @property
    def where(self) -> str:
        endpoint = self.endpoint
        # An Apprise URL may hold its token where the host would be.
        return endpoint.url.partition(":")[0] if endpoint.kind == APPRISE else urlsplit(endpoint.url).hostname or ""

    @property
    def is_broken(self) -> bool:
        return self.broken_since is not None

    def clean(self) -> None:
        check_endpoint(self.endpoint)


class Bot(models.Model):
    """When a URL was last posted to. Its rate limit is shared by every worker, and by channels with the same URL."""

    digest = models.CharField(max_length=64, primary_key=True)
    posts = models.JSONField(default=list)

    @staticmethod
    def digest_of(url: str) -> str:
        return hashlib.sha256(url.encode()).hexdigest()
