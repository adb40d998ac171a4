"""The database side of the rules: what is stored, what is due, and what becomes of a verdict."""

from alerts.engine.sweeping import sweep

__all__ = ["sweep"]
