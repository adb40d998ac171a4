"""Bodies that arrive in part or slowly, at a real web process."""

import io
import socket
import time
from contextlib import ExitStack

import pytest

from server.stalled_bodies import PATIENCE_SECONDS, CutShort, WatchedInput

pytestmark = pytest.mark.once

# Each of these parts would be usable, were it the whole.
HEARTBEAT = '{"run": "half", "loss": 1}'
LOG = ':::MLLOG {"time_ms": 1, "key": "run_start"}\n'
SILENCE = '{"duration": "1h", "match": {"cluster": "a100"}}'


def send_part(server, route, part, chunked=False):
    sender = socket.create_connection(("127.0.0.1", server.port), 60)
    head = f"POST /api/v1/{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {server.token}\r\n"
    chunk = f"Transfer-Encoding: chunked\r\n\r\n{len(part):x}\r\n{part}\r\n"
    rest = chunk if chunked else f"Content-Length: {len(part) + 9}\r\n\r\n{part}"
    sender.sendall(f"{head}Content-Type: application/json\r\n{rest}".encode())
    return sender


def test_senders_that_freeze_in_mid_request_store_nothing_and_do_not_keep_the_web_threads(new_server):
    server = new_server("embedded").up()
    parts = [("heartbeats", HEARTBEAT), ("mlperf", LOG), ("mlperf", LOG, True), ("silences", SILENCE)]
    with ExitStack() as cleanup:
        for sender in [cleanup.enter_context(send_part(server, *part)) for part in parts]:
            assert sender.recv(1) == b""
        assert server.post("heartbeats", {"run": "alive", "loss": 1})["accepted"] == 1
    assert [run["name"] for run in server.get("runs")["results"]] == ["alive"]
    assert server.get("silences")["results"] == []
    assert "Traceback" not in server.log


def test_a_body_that_arrives_slowly_is_waited_for(server):
    def trickle():
        yield HEARTBEAT.encode()
        for _ in range(PATIENCE_SECONDS + 3):
            time.sleep(1)
            yield b" "

    assert server.session.post(f"{server.url}/api/v1/heartbeats", data=trickle(), timeout=60).json()["accepted"] == 1


def test_a_body_that_ends_before_its_length_is_not_passed_on():
    def body(length):
        return WatchedInput({"wsgi.input": io.BytesIO(b"a\nbcd"), "REMOTE_ADDR": "", "CONTENT_LENGTH": str(length)})

    whole = body(5)
    assert [whole.readline(), whole.readline(1), whole.read(9), whole.read()] == [b"a\n", b"b", b"cd", b""]
    with pytest.raises(CutShort):
        body(6).read(6)
