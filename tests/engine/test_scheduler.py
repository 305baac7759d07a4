import itertools
from collections import Counter, defaultdict

import pytest

from engines import CHAIN, job, start
from specdecode_control.policy import NO_SPECULATION
from specdecode_runtime.core.messages import SamplingParams
from specdecode_runtime.core.request import Request
from specdecode_runtime.kv_cache.manager import KvCacheManager
from specdecode_runtime.kv_cache.pages import PagePool
from specdecode_runtime.scheduler.scheduler import Scheduler
from tiny_drafts import TARGET

PLAIN = NO_SPECULATION.bands[0]


def scheduler_of(pages=100, max_running=8, chunk_size=16, **prompts):
    scheduler = Scheduler(
        KvCacheManager(PagePool(pages, 4), chunk_size=chunk_size, prefix_cache=True),
        lambda request, ended: None,
        max_running=max_running,
        chunk_size=chunk_size,
    )
    for name, prompt in prompts.items():
        scheduler.add(Request(job(prompt, 50, id=name)))
    return scheduler


def step(scheduler, band=PLAIN, **pace):
    scheduled = scheduler.schedule(lambda batch_size: band, **pace)
    scheduler.mark_computed(scheduled)
    for item in scheduled:
        if item.samples:
            scheduler.update(item, [0], accepted=0)
    return [(item.request.spec.id, item.start, item.end, item.depth) for item in scheduled]


def test_decodes_and_prompt_chunks_share_a_step():
    scheduler = scheduler_of(short=[1] * 6, long=[2] * 30)
    assert step(scheduler, CHAIN) == [("short", 0, 6, 0), ("long", 0, 10, 0)]
    assert step(scheduler, CHAIN) == [("short", 6, 7, 3), ("long", 10, 26, 0)]


def test_short_prompts_pass_a_long_one_but_never_stop_it():
    scheduler = scheduler_of(long=[1] * 100)
    step(scheduler)
    for name in "abc":
        scheduler.add(Request(job([ord(name)] * 6, 1, id=name)))
    assert step(scheduler) == [("long", 16, 18, 0), ("a", 0, 6, 0), ("b", 0, 6, 0)]
    assert step(scheduler) == [("long", 18, 20, 0), ("c", 0, 6, 0)]
    assert step(scheduler) == [("long", 20, 36, 0)]


def test_a_paced_step_is_shared_and_goes_first_to_a_short_prompt():
    scheduler = scheduler_of(long=[1] * 100)
    assert step(scheduler, prompt_tokens=8.9) == [("long", 0, 8, 0)]
    scheduler.add(Request(job([2] * 13, 5, id="short")))
    assert step(scheduler, prompt_tokens=8) == [("long", 8, 9, 0), ("short", 0, 10, 0)]
    assert step(scheduler, prompt_tokens=8) == [("long", 9, 14, 0), ("short", 10, 13, 0)]
    assert step(scheduler, prompt_tokens=0) == [("short", 13, 14, 0)]
    assert step(scheduler, prompt_tokens=99) == [("long", 14, 30, 0), ("short", 14, 15, 0)]


def test_a_second_long_prompt_waits_unless_most_of_it_is_cached():
    scheduler = scheduler_of(long=[1] * 100)
    step(scheduler)
    scheduler.add(Request(job([1] * 16 + [2] * 4, 1, id="cached")))
    scheduler.add(Request(job([3] * 20, 1, id="other")))
    assert step(scheduler) == [("long", 16, 18, 0), ("cached", 16, 20, 0)]
    assert list(scheduler.waiting) == ["other"]


def test_no_more_than_the_limit_run():
    assert len(step(scheduler_of(max_running=2, a=[1], b=[2], c=[3]))) == 2


def test_the_newest_is_preempted_and_returns_before_later_arrivals():
    scheduler = scheduler_of(pages=4, old=[1] * 4, new=[2] * 4, later=[3] * 12)
    while len(step(scheduler)) == 2:
        pass
    assert (list(scheduler.running), list(scheduler.waiting)) == (["old"], ["new", "later"])
    scheduler.remove("old")
    assert step(scheduler)[0][0] == "new"


def test_a_tree_never_preempts():
    scheduler = scheduler_of(pages=3, a=[1] * 3, b=[2] * 3)
    step(scheduler)
    assert step(scheduler, CHAIN) == [("a", 3, 4, 3), ("b", 3, 4, 0)]


def test_pages_that_a_tree_took_are_given_up_before_a_request_is():
    scheduler = scheduler_of(pages=3, a=[1], b=[2] * 3)
    step(scheduler)
    assert step(scheduler, CHAIN) == [("a", 1, 2, 3), ("b", 3, 4, 0)]
    assert step(scheduler) == [("a", 2, 3, 0), ("b", 4, 5, 0)]


def test_equal_prompts_share_one_prefill():
    scheduler = scheduler_of(chunk_size=64, a=range(10), b=range(10))
    assert step(scheduler) == [("a", 0, 10, 0)]
    assert step(scheduler) == [("a", 10, 11, 0), ("b", 8, 10, 0)]


def with_choices(scheduler, name, count):
    for index in range(count):
        scheduler.add(Request(job([index], 50, id=f"{name}{index}", parent_id=name)))
    return scheduler


def groups(scheduler):
    return Counter(request.group for request in scheduler.running.values())


@pytest.mark.parametrize("limit", [{"max_running": 20}, {"max_running": 99, "pages": 40}])
def test_many_choices_fill_an_idle_batch_and_make_way_for_another_client(limit):
    scheduler = with_choices(scheduler_of(chunk_size=99, **limit), "many", 40)
    step(scheduler)
    assert groups(scheduler) == {"many": 20}
    assert scheduler.has_room()
    with_choices(scheduler, "other", 1)
    assert not scheduler.has_room()
    assert ("other0", 0, 1, 0) in step(scheduler)
    assert groups(scheduler) == {"many": 19, "other": 1}


@pytest.mark.parametrize("max_running", [2, 4, 8])
def test_many_choices_make_way_in_a_small_batch_too(max_running):
    scheduler = with_choices(scheduler_of(max_running=max_running), "many", 40)
    step(scheduler)
    step(with_choices(scheduler, "other", 1))
    assert groups(scheduler) == {"many": max_running - 1, "other": 1}


def test_no_client_is_pushed_below_its_fair_share():
    scheduler = with_choices(scheduler_of(max_running=20, chunk_size=99), "a", 40)
    step(scheduler)
    with_choices(with_choices(scheduler, "b", 40), "c", 40)
    for _ in range(3):
        step(scheduler)
        assert groups(scheduler) == {"a": 8, "b": 8, "c": 4}


@pytest.mark.parametrize("overlap", [False, True])
def test_choices_that_make_way_give_the_same_tokens(drafts, overlap):
    def tokens(**config):
        engine = start(TARGET, drafts["merged eagle3"], CHAIN, overlap_schedule=overlap, **config)
        samplings = (SamplingParams(temperature=1, choice=choice) for choice in range(12))
        many = [job([5, 6, 7], 12, parent_id="many", sampling=each) for each in samplings]
        other = job([8, 9], 40)

        def interrupt(step):
            if step == 3:
                engine.add(other)
            elif step == 5:
                assert other.id in engine.scheduler.running
                engine.end(other.id)

        outputs = defaultdict(list)
        for each in many:
            engine.add(each)
        for number in itertools.takewhile(lambda _: engine.busy, itertools.count()):
            interrupt(number)
            for output in engine.step():
                outputs[output.id] += output.tokens
        return [outputs[each.id] for each in many]

    assert tokens(max_running_requests=12) == tokens(max_running_requests=13)
