from django.db import models


class Vital(models.Model):
    """When one of our own recurring jobs last worked, and since when it has without a break."""

    name = models.CharField(max_length=32, primary_key=True)
    at = models.FloatField()
    since = models.FloatField()
