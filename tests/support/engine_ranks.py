"""Runs a function on real Gloo ranks, which may then drive engines of their own in lockstep."""

import multiprocessing
import threading
import traceback
from dataclasses import replace

from device_doubles import StandInRecorder
from engines import TREE, use
from specdecode_control.policy import Overlap, Policy
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.parallel.rendezvous import join

_processes = multiprocessing.get_context("forkserver")


def on_all_ranks(config, drafts, jobs, meeting_file):
    """For each rank, the answers of a plain engine, then those of one that runs ahead on graphs
    with each draft, and that engine's stats and replays."""
    _processes.set_forkserver_preload([Engine.__module__, "pytest"])
    ranks = []
    try:
        for rank in range(config.parallelism.ranks):
            ours, theirs = _processes.Pipe()
            arguments = config, drafts, jobs, str(meeting_file), rank, theirs
            ranks.append((process := _processes.Process(target=_rank, args=arguments), ours))
            process.start()
            theirs.close()
        results = []
        for _, pipe in ranks:
            results.append(result := pipe.recv())
            assert not isinstance(result, str), result
        return results
    finally:
        for process, _ in ranks:
            process.kill()
        for process, _ in ranks:
            process.join()


def _rank(config, drafts, jobs, meeting_file, rank, pipe):
    try:
        ranks, recorder = join(config.parallelism, rank, "cpu", meeting_file), StandInRecorder(2)
        own = jobs[ranks.expert.rank :: ranks.expert.size]
        answers = [_answers(Engine(config, ranks), own)]
        engine = Engine(replace(config, overlap_schedule=True), ranks, recorder)
        for draft in drafts:
            use(engine, draft)
            engine.speculator.policy = Policy(bands=(TREE,), overlap=Overlap(min_tokens=2))
            answers.append(_answers(engine, own))
        pipe.send((answers, engine.stats(), recorder.replays))
    except Exception:
        pipe.send(traceback.format_exc())
        raise
    threading.Event().wait()  # Leaving would end the other ranks.


def _answers(engine, jobs):
    answers = {each.id: [] for each in jobs}
    for each in jobs:
        engine.add(each)
    while max(engine.target.ranks.everyone.numbers(engine.busy)) == [1]:
        for output in engine.step():
            answers[output.id] += zip(output.tokens, output.logprobs, strict=True)
    return answers
