"""Every time in these models is Unix seconds on the server's clock."""

from alerts.models.alerts import Alert, Event, Severity
from alerts.models.channels import Bot, Channel
from alerts.models.outbox import Delivery
from alerts.models.routing import Route, Silence
from alerts.models.rules import Recheck, Rule, Watch

__all__ = ["Alert", "Bot", "Channel", "Delivery", "Event", "Recheck", "Route", "Rule", "Severity", "Silence", "Watch"]
