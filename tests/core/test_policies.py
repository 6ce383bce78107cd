"""The parts that do no I/O, alone."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offload_core._paging.arena import Arena
from offload_core._paging.block import Access, Block, Kind, Span, are_adjacent, choose_page_bytes
from offload_core._paging.eviction import EvictionOrder, choose_victims
from offload_core._paging.trace import Trace
from offload_core._storage.extents import FreeList

PAGE = 4096
quick = settings(max_examples=150, derandomize=True, deadline=None)
# A positive number allocates that many units; any other frees one of the live allocations.
requests = st.lists(st.integers(-9, 9), max_size=80)


def block(key, pages=1):
    return Block(key=key, nbytes=pages * PAGE, page_bytes=PAGE, kind=Kind.OTHER, origin=None)


def assert_disjoint(runs, limit):
    edges = [
        0,
        *itertools.chain.from_iterable((start, start + length) for start, length in sorted(runs)),
        limit,
    ]
    assert edges == sorted(edges)


@quick
@given(requests)
def test_extents_never_overlap_and_merge_when_freed(requests):
    space, live = FreeList(), []
    for request in requests:
        if request > 0:
            if shortfall := space.shortfall(request):
                space.grow(shortfall)
            live.append((space.take(request), request))
        elif live:
            space.give_back(*live.pop(request % len(live)))
        assert_disjoint(live, space.size)
        assert space.free_bytes == space.size - sum(length for _, length in live)
    for run in live:
        space.give_back(*run)
    assert space.shortfall(space.size) == 0


@quick
@given(requests, st.randoms(use_true_random=False))
def test_evicting_the_chosen_victims_always_makes_room(requests, dice):
    arena, resident = Arena(24 * PAGE, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8)), EvictionOrder()

    def evict(page):
        arena.free(page.frame)
        resident.remove(page)

    for request in requests:
        if request <= 0:
            if pages := list(resident):
                evict(pages[request % len(pages)])
            continue
        pages = block(0, request).pages
        if (frames := arena.take(pages)) is None:
            for victim in choose_victims(resident.furthest_first(50), request * PAGE, 50, lambda page: True):
                evict(victim)
            frames = arena.take(pages)
        for page, frame in zip(pages, frames, strict=True):
            page.frame, page.next_use_tick = frame, dice.randrange(100)
            resident.file(page, page.next_use_tick)
        assert are_adjacent(pages) and arena.used_bytes == len(list(resident)) * PAGE
        assert_disjoint([(page.frame.offset, PAGE) for page in resident], arena.capacity)


@quick
@given(requests)
def test_sliding_frames_keeps_their_bytes_and_joins_the_gaps(requests):
    arena, live = Arena(64 * PAGE, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8)), []
    for number, request in enumerate(requests):
        if request > 0:
            pages = block(0, request).pages
            for page, frame in zip(pages, arena.take(pages) or (), strict=False):
                page.frame = frame
                page.memory.fill_(number)
                live.append((page, number))
        elif live:
            arena.free(live.pop(request % len(live))[0].frame)
    for page, _ in sorted(live, key=lambda entry: entry[0].frame.offset):
        if page.frame.before is not None and page.frame.before.page is None:
            arena.slide(page)
    assert all((page.memory == number).all() for page, number in live)
    assert len(live) == 64 or arena.take(block(0, 64 - len(live)).pages) is not None


def test_victims_are_never_taken_across_a_protected_page():
    arena, pages = Arena(5 * PAGE, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8)), block(0, 5).pages
    for page, frame in zip(pages, arena.take(pages), strict=True):
        page.frame = frame
    assert choose_victims(pages, 3 * PAGE, 0, lambda page: page is not pages[2]) is None
    assert set(choose_victims(pages, 3 * PAGE, 0, lambda page: page is not pages[1])) == set(pages[2:])


@quick
@given(st.lists(st.integers(0, 100)), st.integers(0, 100))
def test_the_furthest_from_now_goes_first(ticks, now):
    order = EvictionOrder()
    for item, tick in enumerate(ticks):
        order.file(item, tick)
    distances = [abs(ticks[item] - now) for item in order.furthest_first(now)]
    assert distances == sorted((abs(tick - now) for tick in ticks), reverse=True)


def replay(order, blocks, names):
    return [order.record("op", [Span(blocks[name], 0, PAGE, Access.READ)]) for name in names]


def test_a_tensor_just_over_a_page_is_not_split():
    def pages(rows):
        return -(-rows * 1280 * 4 // choose_page_bytes((rows, 1280), 4, 512 << 20))

    assert [pages(rows) for rows in (3000, 3456, 4200, 32000)] == [1, 1, 2, 10]


def test_the_next_use_is_forecast_from_the_last_cycle():
    order, blocks = Trace(), {name: block(name) for name in "abc"}
    replay(order, blocks, "abcabc")
    assert [blocks[name].pages[0].next_use_tick for name in "abc"] == [7, 8, 9]


def test_a_page_that_two_tiles_share_is_expected_by_the_second():
    order, tiled = Trace(), block(0, pages=3)
    middle = 3 * PAGE // 2
    for start, stop in [(0, middle), (middle, 3 * PAGE)] * 2 + [(0, middle)]:
        order.record("op", [Span(tiled, start, stop, Access.UPDATE)])
    assert [page.next_use_tick - order.tick for page in tiled.pages] == [2, 1, 1]


def test_an_optional_use_is_expected_and_a_toss_up_among_many_is_not():
    order, blocks = Trace(), {name: block(name) for name in "abcwxyz"}
    a, b, *_ = replay(order, blocks, "abcac" * 3)
    assert a.likely_successor(True) is b
    c, *_ = replay(order, blocks, "cwcxcycz" * 5)
    assert c.likely_successor(True) is None


def test_uses_that_never_recur_are_forgotten(monkeypatch):
    monkeypatch.setattr("offload_core._paging.trace._MAX_USES", 64)
    order = Trace()
    for serial in range(5000):
        steady = order.record("steady")
        following = order.record("following")
        order.record(serial)
    assert len(order._uses) <= 64 and steady.likely_successor(True) is following
