"""Slack, DingTalk, WeCom, e-mail and the rest, as plain text through Apprise."""

import apprise

from alerts.channels.endpoints import Endpoint
from alerts.channels.outcome import Outcome, Result
from alerts.messages.message import Message, defused

MOST_BYTES, FEWEST_BYTES = 8000, 1000
SECONDS = 15
TYPES = {"red": "failure", "orange": "warning", "green": "success"}


def send(endpoint: Endpoint, message: Message) -> Outcome:
    asset = apprise.AppriseAsset(app_id="Trainbeat", app_desc="Trainbeat", http_redirects=False, async_mode=False)
    services = apprise.Apprise(asset=asset)
    if not services.add(endpoint.url):
        return Outcome(Result.PERMANENT, "Apprise does not understand this channel's URL.")
    title = defused(message.heading)
    # Apprise counts characters where some services count bytes, and may put the title in the body.
    room = min(MOST_BYTES, services[0].body_maxlen) - len(title.encode()) - 10

    def encode(fitted: Message) -> bytes:
        texts = [*fitted.opening(), *fitted.labelled(), *fitted.closing()]
        links = [f"{button.label}: {button.url}" for button in fitted.buttons]
        return "\n".join([*map(defused, texts), *links, f"{fitted.footer} {endpoint.keyword}".strip()]).encode()

    body = message.fit(encode, max(room, FEWEST_BYTES)).decode()
    if services.notify(body, title, TYPES.get(message.colour, "info"), body_format="text", timeout=SECONDS):
        return Outcome(Result.SENT)
    # Apprise tells no passing error from a permanent one, and its log holds the URL.
    return Outcome(Result.PASSING, "The service refused the message or did not answer. `apprise -vv` shows why.")
