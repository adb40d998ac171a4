"""A stand-in for Feishu's custom bots, over real HTTP. It follows Feishu's published guide, not the live service."""

import base64
import hashlib
import hmac
import json
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOOK = "/open-apis/bot/v2/hook/"
MAX_BYTES = 20_000
ERRORS = {
    9499: (400, "Bad Request"),
    11232: (200, "frequency limited"),
    11246: (200, "ErrCode: 11310; ErrMsg: invalid card"),
    19001: (200, "param invalid: incoming webhook access token invalid"),
    19007: (200, "Bot Not Enabled"),
    19021: (200, "sign match fail or timestamp is not within one hour from current time"),
    19022: (200, "Ip Not Allowed"),
    19024: (200, "Key Words Not Found"),
}


def walk(node):
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from walk(child)


class Message:
    def __init__(self, raw, at):
        self.raw, self.at, self.body = raw, at, json.loads(raw)
        self.kind = self.body.get("msg_type")
        nodes = list(walk(self.body))
        header = self.body.get("card", {}).get("header", {})
        self.colour = header.get("template")
        shown = [value for node in nodes for key, value in node.items() if key in ("title", "content", "text")]
        self.text = "\n".join(value for value in shown if isinstance(value, str))
        self.title = header["title"]["content"] if header else self.text.partition("\n")[0]
        self.buttons = {node["text"]["content"]: node["url"] for node in nodes if node.get("tag") == "button"}
        self.buttons |= {node["text"]: node["href"] for node in nodes if node.get("tag") == "a"}
        # All that Feishu would read tags and links in.
        parsed = [node for node in nodes if node.get("tag") in ("lark_md", "markdown", "text")]
        self.markup = "\n".join(node.get("content") or node["text"] for node in parsed)

    def __repr__(self):
        return f"<{self.colour} {self.kind}: {self.title}>"


class Bot:
    """`messages` are those it accepted; `refused` has a code, or an HTTP status, for each of the rest."""

    def __init__(self, base, clock, secret, keyword):
        self.token = str(uuid.uuid4())
        self.url, self.clock, self.secret, self.keyword = base + HOOK + self.token, clock, secret, keyword
        self.messages, self.refused, self.times, self.script = [], [], [], deque()
        self.failing, self.takes_cards, self.allows_all = None, True, True
        self.awake, self.waiting = threading.Event(), 0
        self.awake.set()

    @property
    def env(self):
        """Makes it a server's default channel."""
        return {"TRAINBEAT_FEISHU_WEBHOOK": self.url, "TRAINBEAT_FEISHU_SECRET": self.secret}

    @property
    def titles(self):
        return [message.title for message in self.messages]

    def about(self, text):
        return [message for message in self.messages if text in message.text]

    def fail(self, answer, times=None):
        """`answer`: one of Feishu's codes, an HTTP status, or (status, body). Without `times`, until `mend`."""
        if times:
            self.script.extend([answer] * times)
        else:
            self.failing = answer

    def hang(self):
        """Until `mend`, requests get no answer, and are then dropped. `waiting` counts them."""
        self.awake.clear()

    def mend(self):
        self.failing = None
        self.script.clear()
        self.awake.set()

    def answer(self, raw):
        now = self.clock()
        self.times.append(now)
        verdict = self.script.popleft() if self.script else self.failing or self._judge(raw, now)
        if verdict is None:
            self.messages.append(Message(raw, now))
            return 200, {"StatusCode": 0, "StatusMessage": "success", "code": 0, "msg": "success", "data": {}}
        self.refused.append(verdict)
        if isinstance(verdict, tuple):
            return verdict
        if verdict < 600:
            return verdict, "<html>error</html>"
        status, words = ERRORS.get(verdict, (200, "error"))
        return status, {"code": verdict, "msg": words, "data": {}}

    def _judge(self, raw, now):
        if sum(at > now - 1 for at in self.times) > 5 or sum(at > now - 60 for at in self.times) > 100:
            return 11232
        try:
            message = Message(raw, now)
        except (ValueError, KeyError, AttributeError):
            return 9499
        if len(raw) > MAX_BYTES or message.kind not in ("text", "post", "interactive"):
            return 9499
        if self.secret and not self._signed(message.body, now):
            return 19021
        if self.keyword and self.keyword not in message.text:
            return 19024
        forbidden = not self.allows_all and "<at id=all>" in message.markup
        return 11246 if message.kind == "interactive" and (forbidden or not self.takes_cards) else None

    def _signed(self, body, now):
        stamp = body.get("timestamp")
        if not isinstance(stamp, str) or not stamp.isdecimal() or abs(now - int(stamp)) > 3600:
            return False
        digest = hmac.new(f"{stamp}\n{self.secret}".encode(), digestmod=hashlib.sha256).digest()
        return body.get("sign") == base64.b64encode(digest).decode()


class Listener:
    """An HTTP server on a free local port. `respond(request, raw)` gives (status, body, *headers), or None."""

    def __enter__(self):
        listener = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                answer = listener.respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
                if answer is None:
                    return
                status, body, *headers = answer
                body = (body if isinstance(body, str) else json.dumps(body)).encode()
                self.send_response(status)
                for name, value in [("Content-Length", str(len(body))), *headers]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.http.shutdown()
        self.http.server_close()


class Feishu(Listener):
    """with Feishu() as feishu: bot = feishu.bot(); server = new_server(**bot.env).start()"""

    def __init__(self, clock=time.time):
        self.clock, self.bots, self.lock = clock, {}, threading.Lock()

    def bot(self, secret="secret-for-tests", keyword=""):
        bot = Bot(self.url, self.clock, secret, keyword)
        self.bots[HOOK + bot.token] = bot
        return bot

    def respond(self, request, raw):
        bot = self.bots.get(request.path)
        if bot is None:
            return 200, {"code": 19001, "msg": ERRORS[19001][1], "data": {}}
        if not bot.awake.is_set():
            bot.waiting += 1
            bot.awake.wait()
            return None
        with self.lock:
            return bot.answer(raw)

    def __exit__(self, *error):
        for bot in self.bots.values():
            bot.mend()
        super().__exit__(*error)


class Pager(Listener):
    """A JSON webhook. `opened` has the monotonic time at which it first heard of each run and rule."""

    def __init__(self):
        self.opened = {}

    def take_every_alert(self, server, *other_channels):
        channel = {"kind": "webhook", "url": self.url, "secret": "whsec_c2VjcmV0LWZvci10ZXN0cy1vbmx5LTAx"}
        routing = {"channels": {"pager": channel}, "routes": [{"name": "all", "channels": ["pager", *other_channels]}]}
        (server.folder / "alerts.yaml").write_text(json.dumps(routing))
        server.run("apply", "alerts.yaml").check_returncode()

    def respond(self, request, raw):
        with suppress(ValueError):  # cut short by a kill
            if (event := json.loads(raw))["type"] == "alert.opened":
                key = event["data"]["run"]["name"], event["data"]["alert"]["rule"]
                self.opened.setdefault(key, time.monotonic())
        return 200, {}
