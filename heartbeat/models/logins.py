from django.db import models


class LoginTry(models.Model):
    """A login that has not succeeded, kept for as long as it counts against the next."""

    account = models.CharField(max_length=64)  # a digest: people type passwords into the name field
    address = models.CharField(max_length=64)
    at = models.FloatField(db_index=True)
