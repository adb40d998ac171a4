"""A stand-in for the server that records what it is sent, and can be slow, broken or hung."""

import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def eventually(check, timeout=60):
    began = time.monotonic()
    while not (result := check()):
        assert (waited := time.monotonic() - began) < timeout, "timed out"
        time.sleep(min(0.05 + waited / 10, 0.5))  # asking takes CPU from what is awaited
    return result


def strict_json(body):
    def refuse(word):
        raise AssertionError(f"bare {word} is not JSON")

    return json.loads(body, parse_constant=refuse)


def unmerge(body):
    """The batches of a host's request, each as it would have come alone."""

    def with_stack(beat):
        return {**beat, "stack": body["stacks"][beat["stack"]]} if isinstance(beat.get("stack"), int) else beat

    shared = body.get("shared", {})
    return [shared | own | {"heartbeats": list(map(with_stack, own["heartbeats"]))} for own in body["batches"]]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, reply = self.server.recorder.answer(self, strict_json(body or "{}"))
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            for name, value in self.server.recorder.reply_headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)
        except OSError:
            pass  # the client gave up

    do_GET = do_POST

    def log_message(self, *args):
        pass


class Recorder:
    def __init__(self, tls=None):
        self.requests = []  # every batch, repeats and failures included
        self.host_requests = []  # the bodies of `POST batches`
        self.batches = []  # those that were stored
        self.status = 200
        self.delay = self.interval = 0
        self.stop = lambda batch: None
        self.override = lambda batch: None
        self.reply_headers = {}
        self._seen = set()
        self._released = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._http.recorder = self
        self._http.request_queue_size = 128
        self._http.server_bind()  # until `listen`, connections are refused
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self._listening = False
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._http.server_address[1]}"

    def listen(self):
        self._listening = True
        self._http.server_activate()
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def misbehave(self, how):
        if how == "slow":
            self.delay = 5
        elif how == "hung":
            self.delay = 3600
        elif how == "500":
            self.status = 500
        if how != "refuses":
            self.listen()

    def recover(self):
        self.status, self.delay = 200, 0
        self._released.set()
        if not self._listening:
            self.listen()

    def close(self):
        self._released.set()
        if self._listening:
            self._http.shutdown()
        self._http.server_close()

    def answer(self, request, body):
        is_hosts = request.path.endswith("batches")
        batches = unmerge(body) if is_hosts else [body]
        self.host_requests += [body] * is_hosts
        self.requests += batches
        self.headers = request.headers
        self._released.wait(self.delay)
        replies = [self._answer_one(request, batch) for batch in batches]
        if not is_hosts:
            return replies[0]
        whole = next((reply for reply in replies if reply[0] not in (200, 400, 413) or type(reply[1]) is bytes), None)
        bodies = [reply if status == 200 else {"status": status, **reply} for status, reply in replies if not whole]
        return whole or (200, {"replies": bodies, "interval": self.interval})

    def _answer_one(self, request, batch):
        if reply := self.override(batch):
            return reply
        if self.status != 200:
            return self.status, {"detail": "Invalid token." if self.status == 401 else "It broke."}
        if request.path.endswith("whoami"):
            return 200, {"name": "ci", "scope": "ingest", "cluster": None, "user": None, "version": "0.1.0"}
        key = (batch.get("process"), batch.get("seq"), batch.get("batch_id"))
        if key not in self._seen:
            self._seen.add(key)
            self.batches.append(batch)
        count = len(batch.get("heartbeats", ()))
        page = f"{self.url}/runs/1"
        return 200, {"accepted": count, "rejected": [], "run_id": 1, "run_url": page, "stop": self.stop(batch)}

    def beats(self, msg_type, **envelope):
        return [
            beat
            for batch in list(self.batches)
            if all(batch.get(key) == value for key, value in envelope.items())
            for beat in batch["heartbeats"]
            if beat["msg_type"] == msg_type
        ]

    def points(self, name, msg_type="train_metrics", **envelope):
        beats = self.beats(msg_type, **envelope)
        return [(beat.get("step"), beat["metrics"][name]) for beat in beats if name in beat["metrics"]]

    def steps(self, name="loss", **envelope):
        return [step for step, _ in self.points(name, **envelope)]

    def statuses(self, **envelope):
        return [beat["status"] for beat in self.beats("end", **envelope)]
