"""Telling an outside watcher that all is well, so that it can raise the alarm when we cannot."""

import logging

import requests
from django.conf import settings

from alerts import routing

logger = logging.getLogger(__name__)


def ping() -> bool:
    """Call it only while the server is ready. With every channel broken, all is not well either."""
    channels = list(routing.all_channels())
    if channels and all(channel.is_broken for channel in channels):
        return False
    try:
        with requests.get(settings.DEADMAN_URL, timeout=5, allow_redirects=False, stream=True) as reply:
            problem = "" if reply.status_code < 300 else f"HTTP {reply.status_code}"
    except (OSError, ValueError) as error:
        problem = type(error).__name__  # its words hold the URL
    if problem:
        logger.warning("Could not ping TRAINBEAT_DEADMAN_URL: %s", problem)
    return not problem
