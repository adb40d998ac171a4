from django.db import models

from heartbeat.models.runs import Run


class ComponentHealth(models.Model):
    """When one of our own recurring jobs last worked, and since when it has without a break."""

    name = models.CharField(max_length=32, primary_key=True)
    at = models.FloatField()
    since = models.FloatField()

    class Meta:
        db_table = "heartbeat_vital"  # fixed, since backup and restore read it in databases of any release


class WaitingPing(models.Model):
    """When a ping or an ending of the run was last seen to have waited long for ingest."""

    # No database constraint: its check would lock the run's row, which may be what the ping waits for.
    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+", db_constraint=False)
    at = models.FloatField()
