"""Console blocks against a plain list of lines, with limits so small that every edge is met."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

import pytest
from django.db import connections, transaction
from hypothesis import given, settings
from hypothesis import strategies as st

from heartbeat import limits
from heartbeat.console import blocks, download, reading, store, upkeep
from heartbeat.console.blocks import Origin
from heartbeat.console.reading import Cursor, Filter, Order
from heartbeat.models import BlockState, ConsoleBlock
from tests.support.jobs import START, fetch_run, send

LINES = st.lists(st.tuples(st.integers(0, 30), st.text("aAbß\n损", max_size=6)), min_size=1, max_size=12)
REQUESTS = st.lists(st.tuples(st.integers(0, 3), LINES), min_size=1, max_size=3)
SEARCHES = st.sampled_from(["", "", "a", "SS", "b\n", "损"])
FILTERS = st.builds(Filter, st.none(), st.none() | st.integers(0, 3), st.none(), SEARCHES)
names = count()


def new_run():
    name = f"run-{next(names)}"
    send({"msg_type": "ping"}, run=name)
    return fetch_run(name)


def origin(run, rank=0):
    return Origin(run.pk, run.attempt_id, f"p{rank}", rank, "n1")


def every_text(run, **wanted):
    return [line.text for page in download.every_line(run.pk, Filter(**wanted)) for line in page]


def walk(run, wanted, page, link, limit):
    """The pages that follow this one by its `earlier` or `later` link."""
    while cursor := getattr(page, link):
        yield (page := reading.read_page(run.pk, wanted, cursor, limit))


@pytest.fixture
def tiny(monkeypatch):
    for module, sizes in [
        (blocks, {"BLOCK_LINES": 5, "BLOCK_CHARACTERS": 14, "BLOCK_MS": 20_000}),
        (upkeep, {"LAST_LINES": 2, "PASS_BLOCKS": 4, "PASS_RANKS": 2}),
        (reading, {"PAGE_CHARACTERS": 20, "FIRST_FETCH": 1, "MAX_FETCH": 2}),
        (download, {"SORTED_CHARACTERS": 600, "PILE_LINES": 3, "MEMORY_BYTES": 100}),
    ]:
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)


@given(st.lists(st.tuples(st.integers(0, 10**14), st.integers(1, 2**62), st.text()), min_size=1))
def test_a_block_gives_back_its_lines(lines):
    fields = blocks.fields_of(lines := sorted(lines))
    assert list(zip(*blocks.decode(fields["data"], fields["first_number"]), strict=True)) == lines


def test_a_block_of_a_later_version_is_not_misread():
    with pytest.raises(ValueError, match="newer Trainbeat"):
        blocks.decode(b"\x02" + blocks.fields_of([(0, 1, "a")])["data"][1:], 1)


def test_a_block_of_version_1_opens():
    data = bytes.fromhex("0128b52ffd2014a100009392cd03e8cd01f49201ff92a6e68d9fe5a4b1a0")
    assert blocks.decode(data, 7) == ([1000, 1500], [8, 7], ["损失", ""])


@pytest.mark.django_db
@settings(max_examples=40)
@given(
    before=st.lists(REQUESTS | st.none(), max_size=6),
    meanwhile=st.lists(REQUESTS | st.none(), max_size=4),
    wanted=FILTERS,
    limit=st.integers(1, 9),
    order=st.sampled_from([Order.LATER, Order.EARLIER]),
)
def test_pages_and_following_give_each_line_once_whatever_is_added_and_merged(
    tiny, before, meanwhile, wanted, limit, order
):
    run, numbers = new_run(), count(1)

    def act(steps):
        """Each step is a request or a merge. Returns the lines that the filter should give, oldest first."""
        sent = []
        for request in steps:
            if request is None:
                upkeep.merge(run.pk)
                continue
            store.append([(origin(run, rank), lines) for rank, lines in request], START)
            sent += [(time * 1000, next(numbers), rank, text) for rank, lines in request for time, text in lines]
        return sorted(one for one in sent if wanted.rank in (None, one[2]) and wanted.q.casefold() in one[3].casefold())

    def lines_of(pages):
        assert all(len(page.lines) <= limit and sum(len(line.text) for line in page.lines) <= 20 for page in pages)
        return [(line.ms, line.number, line.rank, line.text) for page in pages for line in page.lines]

    old = act(before)
    first = reading.read_page(run.pk, wanted, Cursor(order), limit)
    new = act(meanwhile)
    pages = [*reversed([*walk(run, wanted, first, "earlier", limit)]), first, *walk(run, wanted, first, "later", limit)]
    assert lines_of(pages) == old
    assert lines_of([*reversed([*walk(run, wanted, pages[-1], "earlier", limit)]), pages[-1]]) == old
    followed = [reading.read_page(run.pk, wanted, first.follow, limit)]
    followed += walk(run, wanted, followed[0], "later", limit)
    assert sorted(lines_of(followed)) == new
    assert reading.read_page(run.pk, wanted, followed[-1].follow, limit).lines == []
    downloaded = [line for lines in download.every_line(run.pk, wanted) for line in lines]
    assert [(line.ms, line.number, line.rank, line.text) for line in downloaded] == sorted(old + new)


@pytest.mark.django_db
@pytest.mark.parametrize("seconds", [1, 40])
def test_a_download_of_ranks_that_print_at_once_decodes_each_block_once(monkeypatch, seconds):
    run, decoded, decode = new_run(), [], blocks.decode
    sent = [(rank, [(place % seconds, f"{rank} {place}") for place in range(40)]) for rank in range(50)]
    store.append([(origin(run, rank), lines) for rank, lines in sent], START)
    monkeypatch.setattr(download, "SORTED_CHARACTERS", 100 * download.LINE_COST)
    monkeypatch.setattr(download, "PILE_LINES", 10)
    monkeypatch.setattr(blocks, "decode", lambda *stored: decoded.append(stored) or decode(*stored))
    pages = list(download.every_line(run.pk, Filter()))
    assert len(decoded) == 50 and max(map(len, pages)) <= 140
    whole = reading.read_page(run.pk, Filter(), Cursor(Order.LATER), 2000)
    assert [line for page in pages for line in page] == whole.lines and len(whole.lines) == 2000


@pytest.mark.django_db
def test_a_live_jobs_small_rows_are_merged_when_due_and_shrink():
    run = new_run()
    texts = [f"step {step} | loss {1 / (step + 1):.4f} | lr 3.00e-04 | 4,096 tokens/s" for step in range(5000)]

    def say(steps):
        for step in steps:
            store.append([(origin(run), [(START + step, text) for text in texts[step : step + 10]])], START + step)
        upkeep.merge_due(START + step)
        return list(ConsoleBlock.objects.order_by("first_ms").values_list("state", "count"))

    assert say(range(0, 100, 10)) == [(BlockState.NEW, 10)] * 10
    assert say(range(100, 2100, 10)) == [(BlockState.TAIL, 2100)]
    assert say(range(2100, 5000, 10)) == [(BlockState.FULL, 2048)] * 2 + [(BlockState.TAIL, 904)]
    assert every_text(run) == texts
    assert sum(len(block.data) for block in ConsoleBlock.objects.all()) < sum(map(len, texts)) / 8


@pytest.mark.django_db
@pytest.mark.parametrize(("limit", "size"), [("LINES", 100), ("CHARACTERS", 400), ("BLOCKS", 20)])
def test_past_a_limit_the_oldest_lines_go_but_not_another_ranks_last_words(tiny, monkeypatch, limit, size):
    monkeypatch.setattr(limits, f"RUN_CONSOLE_{limit}", size)
    run, flood = new_run(), [f"{number:04}" for number in range(300)]
    store.append([(origin(run, 1), [(0, "last"), (0, "words")])], START)
    store.append([(origin(run), [(1, text) for text in flood])], START)
    upkeep.merge_due(START + upkeep.DUE_SECONDS)
    kept = every_text(run, rank=0)
    assert 50 < len(kept) <= 100 and kept == flood[-len(kept) :]
    assert every_text(run, rank=1) == ["last", "words"]
    assert reading.read_page(run.pk, Filter(), Cursor(Order.LATER), 1).trimmed == 300 - len(kept)


@pytest.mark.django_db
def test_a_damaged_block_holds_up_no_other_run(caplog):
    damaged, sound = new_run(), new_run()
    for run in (damaged, damaged, sound, sound):
        store.append([(origin(run), [(0, "line")])], START)
    ConsoleBlock.objects.filter(run=damaged).update(data=b"\x01damaged", received=0)
    upkeep.merge_due(START + upkeep.DUE_SECONDS)
    assert [ConsoleBlock.objects.filter(run=run).count() for run in (damaged, sound)] == [2, 1]
    assert "Could not merge" in caplog.text


@pytest.mark.django_db(transaction=True)
def test_a_follower_misses_no_line_whose_request_commits_late():
    run, written, may_commit = new_run(), threading.Event(), threading.Event()

    def say(rank):
        with transaction.atomic():
            store.append([(origin(run, rank), [(rank, f"rank {rank}")])], START)
            written.set()
            assert rank or may_commit.wait(30)
        connections.close_all()

    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(say, 0)
        assert written.wait(30)
        wait([quick := pool.submit(say, 1)], timeout=0.3)  # for as long as it is kept waiting
        page = reading.read_page(run.pk, Filter(), Cursor(Order.EARLIER), 10)
        may_commit.set()
        slow.result(), quick.result()
    followed = reading.read_page(run.pk, Filter(), page.follow, 10)
    assert [line.text for line in page.lines + followed.lines] == ["rank 0", "rank 1"]
