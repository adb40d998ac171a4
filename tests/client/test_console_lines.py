"""What is sent of a job's output. Bytes and time are passed in, so no process runs."""

import base64
import io
import os
import pickle
import random
import re

import pytest

from trainbeat import _masking
from trainbeat._console import lines, selection
from trainbeat._console.host import Console, HostConsole, TapReader
from trainbeat._console.relay import session
from trainbeat._console.relay.records import CUT, OUTPUT, Backlog
from trainbeat._console.selection import Neighbours, Selection

pytestmark = pytest.mark.once
SEEDS = range(25)
LEFT_OUT = re.compile(r"\[trainbeat: ([\d,]+) lines? left out.*\]")


class Rank:
    def __init__(self, rank=0, world_size=2, neighbours=None):
        self.now = 1000.0
        chooser = Selection(rank, world_size, rank == 0, neighbours or Neighbours())
        self.console = Console(chooser, ping_interval=10, clock=lambda: self.now)
        self.sent = []

    def write(self, data, wait=0.0, stream=1):
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), 4000):
            self.console.add((self.now, stream, OUTPUT, data[start : start + 4000]))
        return self.wait(wait)

    def wait(self, seconds):
        self.now += seconds
        self.sent += [line for beat in self.console.read() for line in beat["lines"]]
        return self.texts

    def close(self):
        self.sent += [line for beat in self.console.flush() for line in beat["lines"]]
        return self.texts

    @property
    def texts(self):
        return [text for _, text in self.sent]


def sent(data, seed=None, longest_pause=0.02):
    """The lead rank's lines. With a seed, the bytes come in random pieces, with pauses between them."""
    rank, data = Rank(), data.encode() if isinstance(data, str) else data
    rng = random.Random(seed)
    while data:
        size = len(data) if seed is None else rng.choice([1, 2, 7, 40, 300])
        rank.write(data[:size], rng.uniform(0, longest_pause))
        data = data[size:]
    return rank.close()


def accounted_for(texts):
    return sum(int(cut[1].replace(",", "")) if (cut := LEFT_OUT.fullmatch(text)) else 1 for text in texts)


def numbered(count, start=0):
    return "".join(f"line {number}\n" for number in range(start, start + count))


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    monkeypatch.setattr(_masking, "_known_values", frozenset())
    monkeypatch.setattr(_masking, "_environment", None)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (b"one\r\ntwo\r\r\n\n  three", ["one", "two", "  three"]),
        (b"\x1b[1;31mred\x1b[0m \x1b[38:5:1mtoo\x1b(B\x1b[?25l\n", ["red too"]),
        (b"\x1b]8;;file:///a.py\x1b\\a.py\x1b]8;;\x1b\\ \x1b]0;title\x07ok\n", ["a.py ok"]),
        (b"a\0b\x07\tc \xff\xfe " + "损失".encode() + b"\n", ["ab\tc \ufffd\ufffd 损失"]),
        (b"working |\b/\b-\bdone\n", ["working done"]),
        (b"10%\r20%\r100%\r\nnext\n", ["100%", "next"]),
        (b"\rbar 1\r     \rnote\n\rbar 2", ["note", "bar 2"]),
        (b"a 1\nb 1\n\x1b[2A\x1b[2Ka 2\n\x1b[2Kb 2\n", ["a 2", "b 2"]),
        (
            b"Epoch 1/9 [train] loss 3\nEpoch 2/9 [train] loss 2\n",
            ["Epoch 1/9 [train] loss 3", "Epoch 2/9 [train] loss 2"],
        ),
    ],
)
def test_lines_are_what_a_terminal_would_show_however_the_reads_fall(output, expected):
    assert all(sent(output, seed) == expected for seed in (None, *SEEDS))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_bytes_give_clean_lines_that_do_not_depend_on_the_reads(seed):
    rng = random.Random(seed)
    pieces = [b"\n", b"\r", b"\b", b"\x1b", b"[", b"]", b"\x1b[A", b"\x1b[9B", b"\x1b[2K", b"\x1b[J", b"\0", b"word "]
    data = b"".join(rng.choice([*pieces, "é损".encode(), rng.randbytes(2)]) for _ in range(1500))
    whole = sent(data)
    assert whole == sent(data, seed, longest_pause=0)
    assert not re.search(r"[\0-\x08\n-\x1f\x7f\ud800-\udfff]", "".join(whole + sent(data, seed, longest_pause=20)))


def test_each_line_has_its_time_and_stdout_and_stderr_keep_their_own_lines():
    rank = Rank()
    rank.write("first\nhalf", 0.25)
    rank.write("warning\n", 0.25, stream=2)
    assert rank.write(" a line\n", 2) and rank.sent == [[1000, "first"], [1000.25, "warning"], [1000.5, "half a line"]]


class Timed(io.StringIO):
    """A file that gives each write to a rank, and lets time pass."""

    encoding = "utf-8"

    def __init__(self):
        super().__init__()
        self.rank = Rank()

    def write(self, text):
        self.rank.write(text)

    def flush(self):
        self.rank.wait(0.1)


def test_tqdm_bars_leave_their_last_state_and_what_was_written_between_them():
    tqdm, file = pytest.importorskip("tqdm").tqdm, Timed()
    for epoch in tqdm(range(3), "epochs", file=file, mininterval=0):
        for _ in tqdm(range(100), "batches", file=file, mininterval=0, leave=False):
            pass
        tqdm.write(f"epoch {epoch} done", file=file)
    *notes, bar = file.rank.close()
    assert notes == [f"epoch {epoch} done" for epoch in range(3)] and re.match(r"epochs: 100%.* 3/3", bar)


def test_rich_bars_leave_their_last_state_and_what_was_printed_above_them():
    rich, file = pytest.importorskip("rich.progress"), Timed()
    screen = rich.Console(file=file, force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"})
    with rich.Progress(console=screen, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as progress:
        tasks = [progress.add_task(name, total=30) for name in ("train", "valid")]
        for step in range(30):
            progress.advance(tasks[0]), progress.advance(tasks[1]), progress.refresh()
            file.rank.wait(3)
            if step % 10 == 0:
                screen.print(f"saved {step}")
    texts = file.rank.close()
    assert texts[:3] == ["saved 0", "saved 10", "saved 20"]
    assert [(text[:5], "100%" in text) for text in texts[3:]] == [("train", True), ("valid", True)]


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: "\b" * 60 + f"\r{n:3}/100 [{'=' * 12}>...] - ETA: 1s - loss: 0.{n}" + "\n" * (n == 100),
        lambda n: f"{n:3}/100 [{'=' * 12}>...] - ETA: 1s - loss: 0.{n}\n",
        lambda n: f"\x1b[1m{n:3}/100\x1b[0m \x1b[32m{'━' * 20}\x1b[0m 1s 2ms/step - loss: 0.{n}\n",
        lambda n: f"[default0]:{n:3}%|###  | {n}/100 [00:01<00:02, 9it/s]\n",
    ],
)
def test_keras_bars_and_bars_behind_a_prefix_leave_one_line_an_epoch(draw):
    rank = Rank()
    for _ in range(2):
        for step in range(1, 101):
            rank.write(draw(step), 2)
    assert ["100/100" in text for text in rank.close()] == [True, True]


def test_a_bar_that_is_redrawn_without_end_sends_next_to_nothing_and_is_not_held():
    rank, held = Rank(), []
    for second in range(120):
        rank.write("".join(f"\r 7%|#| {100 * second + draw}/8640000 [00:01<09:59]" for draw in range(100)), 1)
        held.append(len(pickle.dumps(rank.console.__dict__ | {"_clock": None})))
    assert len(rank.texts) <= 1 and max(held[60:]) <= 1.1 * max(held[:60])


def test_a_bar_that_has_stopped_is_sent_once_and_half_a_line_waits():
    rank = Rank()
    rank.write("token=abc", stream=2)
    assert rank.write("\r1/9\r2/9", 5) == []
    assert rank.wait(60) == rank.wait(60) == ["2/9"]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_part_of_a_secret_is_sent_however_the_reads_fall(seed, monkeypatch):
    rng = random.Random(seed)
    value, named, below, token = ("x9" + rng.randbytes(12).hex() for _ in range(4))
    monkeypatch.setenv("MY_API_KEY", value)
    body = base64.b64encode(rng.randbytes(48 * 12 + 9)).decode()
    rows = [body[start : start + 64] for start in range(0, len(body), 64)]
    prefix = rng.choice(["", "[rank0]: ", "INFO key "])
    key = "".join(f"{prefix}{row}\n" for row in ["-----BEGIN PRIVATE KEY-----", *rows, "-----END PRIVATE KEY-----"])
    filler = "y" * (rng.choice([lines.MAX_LINE, 20_000]) - rng.randrange(1, 25))
    shrinks = base64.b64encode(rng.randbytes(14_985)).decode()
    output = (
        f"start\nusing {value[:5]}\x1b[1m{value[5:]}\npassword = {named}\npassword:\n  {below}\n{key}"
        f"{filler} hf_{token}\n{filler} {value}\n{shrinks} {value}\nend\n"
    )
    texts = sent(output, seed, longest_pause=0.3)
    everything = "\n".join(texts)
    assert [secret for secret in (value, named, below, token, *rows) if secret[:7] in everything] == []
    assert (texts[0], texts[-1]) == ("start", "end") and max(map(len, texts)) < lines.MAX_LINE + 60


def test_a_key_that_never_ends_holds_nothing_back_for_long():
    rank = Rank()
    assert rank.write("-----BEGIN RSA PRIVATE KEY-----\nthe file is damaged\n", 15)[-1] == "the file is damaged"


def test_a_long_line_says_how_much_it_lost():
    assert sent(" word" * 200_000 + "!\n")[0].endswith("[trainbeat: 996,001 characters left out]")


@pytest.mark.parametrize("seed", range(10))
def test_a_flood_loses_its_middle_and_every_line_is_sent_or_counted(seed):
    rng, rank = random.Random(seed), Rank()
    rank.console._lines = lines.Lines(burst=100_000, rate=3000, flood_tail=20_000)
    waiting, data = Backlog(30_000), numbered(50_000).encode()
    while data or waiting:
        for _ in range(rng.choice([1, 60])):
            size = rng.randrange(1, 1500)
            if data:
                waiting.add((rank.now, 1, OUTPUT, data[:size]))
            data = data[size:]
        for _ in range(rng.randrange(30)):
            if waiting:
                rank.console.add(waiting.pop())
        rank.wait(rng.random())
    texts = rank.close()
    kept = [int(text.removeprefix("line ")) for text in texts if not LEFT_OUT.fullmatch(text)]
    assert accounted_for(texts) == 50_000 and kept == sorted(set(kept)) and kept[-1] == 49_999 and len(kept) < 5000


def test_a_burst_is_sent_whole_and_a_flood_keeps_its_start_and_end():
    assert len(sent(numbered(20_000))) == 20_000
    texts = sent(numbered(300_000))
    assert (texts[0], texts[-1], accounted_for(texts)) == ("line 0", "line 299999", 300_000)
    assert len(list(filter(LEFT_OUT.fullmatch, texts))) == 1


def test_a_secret_that_a_cut_runs_through_is_dropped():
    rank = Rank()
    rank.write("before\nkey hf_abcdefgh")
    rank.console.add((rank.now, 1, CUT, b"3"))
    rank.write("ijklmnopqrstuvwxyz\nafter\n")
    assert rank.close() == ["before", "[trainbeat: 4 lines left out]", "after"]


def test_one_large_read_keeps_its_start():
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    tap = session.Tap(write_end, False)
    tap.put(1, OUTPUT, numbered(200_000).encode())
    assert next(TapReader(read_end).read())[3].startswith(b"line 0\n")
    tap.close(), os.close(read_end)


def test_a_line_that_two_readers_of_a_tap_share_is_dropped():
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    tap, info = (
        session.Tap(write_end, False),
        {"rank": 0, "world_size": 1, "lead": True, "ping_interval": 9, "secrets": []},
    )
    monitor, rank = HostConsole().add(read_end, info), HostConsole().add(read_end, info)
    beats = []
    for reader, data in ((monitor, b"one\nhf_abcdefgh"), (rank, b"ijklmnopqrstuvw\ntwo\n"), (monitor, b"three\n")):
        tap.put(1, OUTPUT, data)
        beats += reader.read()
    tap.close()
    beats += rank.flush() + monitor.close()
    texts = sorted(text for beat in beats for _, text in beat["lines"])
    assert texts == ["[trainbeat: 1 line left out]", "one", "three", "two"]


def test_another_rank_sends_only_the_lines_around_an_error():
    rank = Rank(1)
    assert rank.write(numbered(500) + "val error: 0.31 Error: 0.2\n", 5) == []
    rank.write("ValueError: no such shard\n" + numbered(500, 500), 5)
    texts = rank.close()
    assert texts[:2] == ["[trainbeat: 452 lines left out]", "line 452"] and texts[-1] == "line 599"
    assert texts[50] == "ValueError: no such shard"


def test_a_late_rank_sends_its_latest_lines_once():
    rank = Rank(1)
    rank.console.note_idle(5)
    assert rank.write("reading shard 7\n", 5) == []
    for _ in range(2):
        rank.console.note_idle(40)
        assert rank.write("retrying\n", 5) == ["reading shard 7", "retrying"]


def test_a_rank_that_keeps_printing_errors_is_limited_and_still_has_its_last_words():
    rank = Rank(1)
    for _ in range(200):
        rank.write("OSError: cannot read the image, so it is skipped\n" * 100, 1)
    assert sum(map(len, rank.texts)) < selection.ALLOWANCE
    rank.write("corrupted size")
    assert rank.console.last_words().endswith("skipped\ncorrupted size")
    assert rank.close()[-1] == "corrupted size" and accounted_for(rank.texts) == 20_001


def test_last_words_hold_the_start_of_a_long_crash_report_but_no_survived_one():
    rank, other = Rank(), Rank()
    rank.write("Fatal Python error: Segmentation fault\n" + numbered(200))
    words = rank.console.last_words().splitlines()
    assert (words[0], words[-1], len(words)) == ("Fatal Python error: Segmentation fault", "line 199", 31)
    other.write("Traceback (most recent call last):\n", 5), other.write(numbered(200))
    assert "Traceback" not in other.console.last_words()


@pytest.mark.parametrize(("world_size", "whole"), [(8, 8), (16_384, 2)])
def test_in_a_large_job_a_host_sends_a_crash_that_its_ranks_share_once(world_size, whole):
    neighbours = Neighbours()
    ranks = [Rank(number, world_size, neighbours) for number in range(8, 16)]
    for number, rank in enumerate(ranks, 8):
        error = "OutOfMemoryError" if number == 13 else "ConnectionError"
        rank.write(f"[rank{number}]: Traceback (most recent call last):\n{numbered(30)}[rank{number}]: {error}\n")
        assert rank.close()[-1] == f"[rank{number}]: {error}"
        assert accounted_for(rank.texts) == 32
    assert sum(len(rank.texts) == 32 for rank in ranks) == whole
