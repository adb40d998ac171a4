"""One POST, bounded in time and size, that follows no redirect."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import requests
import urllib3

from alerts.channels.outcome import Outcome, Result

CONNECT_SECONDS, REPLY_SECONDS = 4, 8
REPLY_BYTES = 65_536
LONGEST_RETRY_AFTER = 600


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: float


def post(url: str, body: bytes, headers: Mapping[str, str] | None = None) -> Reply | Outcome:
    """An Outcome if there was no reply. The library's own messages hold the URL, so none is passed on."""
    headers = {"Content-Type": "application/json; charset=utf-8", "User-Agent": "Trainbeat", **(headers or {})}
    timeout = (CONNECT_SECONDS, REPLY_SECONDS)
    try:
        with requests.post(url, body, headers=headers, timeout=timeout, allow_redirects=False, stream=True) as reply:
            wait = reply.headers.get("Retry-After", "")[:9]
            return Reply(
                reply.status_code, _read(reply), min(int(wait), LONGEST_RETRY_AFTER) if wait.isdecimal() else 0
            )
    except requests.exceptions.SSLError:
        return Outcome(Result.PASSING, "The host's TLS certificate could not be verified.")
    except requests.exceptions.ProxyError:
        return Outcome(Result.PASSING, "The proxy in HTTPS_PROXY or HTTP_PROXY did not let us through.")
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        return Outcome(Result.PASSING, "The host did not answer in time.")
    except (OSError, ValueError, urllib3.exceptions.HTTPError):
        return Outcome(Result.PASSING, "Could not connect. Check the address, DNS, and the firewall or proxy.")


def _read(reply: requests.Response) -> bytes:
    # The timeout is for each read, and a reply that trickles must not outlast the sender's lease.
    body, deadline = b"", time.monotonic() + REPLY_SECONDS / 2
    while len(body) < REPLY_BYTES and time.monotonic() < deadline:
        if not (block := reply.raw.read1(REPLY_BYTES, decode_content=True)):
            break
        body += block
    return body


def failure(reply: Reply) -> Outcome:
    """What a status other than success means."""
    if 300 <= reply.status < 400:
        return Outcome(Result.PERMANENT, f"The host answered with a redirect (HTTP {reply.status}); none is followed.")
    passing = reply.status >= 500 or reply.status in (408, 425, 429)
    result = Result.PASSING if passing else Result.PERMANENT
    return Outcome(result, f"The host answered HTTP {reply.status}.", reply.retry_after)
