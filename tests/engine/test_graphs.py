"""All of the CUDA graphs but the capture: buckets, padding, fixed buffers, and when they record."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from device_doubles import StandInRecorder
from engines import CHAIN, NGRAM, TREE, job, model_draft, prompt_of, run, run_one, set_band, start
from schedules import NARROW, SEEDED, plain
from specdecode_control.drafts import Drafts
from specdecode_control.policy import Band
from specdecode_runtime.cli.flag_groups import expand_groups
from specdecode_runtime.cli.model_flags import ModelFlags
from specdecode_runtime.core.config import MAX_GRAPH_TOKENS, EngineConfig
from specdecode_runtime.core.messages import SamplingParams
from specdecode_runtime.models.decoder import Decoder
from specdecode_runtime.runner.graphs.buckets import buckets
from specdecode_runtime.runner.graphs.selection import select_capture
from tiny_drafts import TARGET, VOCAB, add_next_token_layer
from tiny_models import write_model

BATCH = [
    job(prompt_of(length, length, VOCAB), tokens, sampling=sampling, logprobs=1)
    for length, tokens, sampling in [
        (3, 14, SEEDED),
        (30, 8, NARROW),
        (9, 5, SamplingParams(frequency_penalty=0.5)),
    ]
]


def answers(results):
    return [(result.tokens, result.logprobs) for result in results]


@given(most=st.integers(1, 300), data=st.data())
def test_every_batch_of_trees_has_a_bucket_that_is_little_larger(most, data):
    sequences = data.draw(st.integers(1, most))
    tokens = data.draw(st.integers(sequences, min(64 * sequences, MAX_GRAPH_TOKENS)))
    fitting = [b for b in buckets(most) if b.tokens >= tokens and b.sequences >= sequences]
    assert fitting[0].tokens <= max(32, 1.5 * tokens)
    assert fitting[0].sequences < 2 * sequences


@pytest.mark.parametrize("name", ["ngram", "merged standalone", "merged eagle3", "multi-layer"])
def test_every_pass_of_a_step_that_the_host_drives_is_a_replay(drafts, name, monkeypatch):
    expected, recorder = answers(map(plain, BATCH)), StandInRecorder(checks=2)
    engine = start(TARGET, drafts[name], recorder=recorder, max_running_requests=3)
    plans, plan = [], type(kernels := engine.target.model.kernels).plan_attention
    monkeypatch.setattr(kernels, "plan_attention", lambda *a: plans.append(1) or plan(kernels, *a))
    assert answers(run(engine, BATCH)) == expected
    assert recorder.replays.total() == len(plans) > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_new_policy_records_nothing_and_a_new_draft_only_while_it_loads(drafts, overlap):
    recorder = StandInRecorder(checks=0)
    engine = start(TARGET, NGRAM, recorder=recorder, overlap_schedule=overlap)
    one, wanted = job(prompt_of(9, 0, VOCAB), 30, sampling=NARROW), Drafts(stable=drafts["eagle3"])
    for_target = recorder.recorded
    with ThreadPoolExecutor(1) as loader:
        loading = loader.submit(engine.load, wanted.all)
        assert run_one(engine, one).tokens == plain(one).tokens
    assert recorder.recorded == 2 * for_target

    bands = {6: CHAIN, 10: Band(steps=5, top_k=12, draft_tokens=64), 14: replace(TREE, steps=0)}

    def change(step):
        if step == 3:
            engine.speculator.install(wanted, loading.result())
        if step in bands:
            set_band(engine, bands[step])

    assert run_one(engine, one, change).tokens == plain(one).tokens
    assert recorder.recorded == 2 * for_target
    assert max(recorder.replays) > for_target


def test_a_pass_beyond_the_largest_bucket_runs_as_it_is():
    recorder, one = StandInRecorder(), job(prompt_of(70, 0, VOCAB), 3)
    engine = start(TARGET, recorder=recorder, max_running_requests=1)
    assert run_one(engine, one).tokens == plain(one).tokens
    assert recorder.replays.total() == 2


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_padding_changes_no_bit_of_an_expert_model_and_is_not_counted(tmp_path, family):
    folder, draft = write_model(tmp_path, family), NGRAM
    if family == "deepseek_v3":
        draft = model_draft("EAGLE", add_next_token_layer(folder))
    batch = [job(prompt_of(length, length), 7, logprobs=1) for length in (3, 11, 21)]
    settings = {"max_running_requests": 4, "overlap_schedule": True}
    eager = start(folder, draft, CHAIN, **settings)
    padded = start(folder, draft, CHAIN, StandInRecorder(checks=2), **settings)
    assert answers(run(padded, batch)) == answers(run(eager, batch))
    assert padded.stats().expert_tokens == eager.stats().expert_tokens


def test_a_step_ahead_may_hold_pages_beyond_the_context(drafts):
    settings = {"context_length": 24, "page_size": 1, "overlap_schedule": True}
    band, recorder = Band(steps=2, top_k=32, draft_tokens=64), StandInRecorder(checks=0)
    engine = start(TARGET, drafts["standalone"], band, recorder, **settings)
    one = job(prompt_of(4, 0, VOCAB), 20)
    assert run_one(engine, one).tokens == plain(one).tokens


def test_graphs_that_are_off_or_impossible_record_nothing(tmp_path):
    def fallbacks(**settings):
        recorder = StandInRecorder()
        stats = start(TARGET, recorder=recorder, **settings).stats()
        assert not recorder.recorded
        return " ".join(stats.fallbacks)

    assert not fallbacks(cuda_graphs=False)
    assert "reference kernels" in fallbacks(kernel_backend="reference")
    assert "timeline" in fallbacks(timeline_folder=tmp_path)


def test_a_dispatcher_that_cannot_be_recorded_leaves_only_the_drafts_their_graphs():
    dispatcher = SimpleNamespace(name="mooncake", padded_channels=None)
    target = replace(start(TARGET).target, dispatcher=dispatcher)
    capture, for_target, [why] = select_capture(EngineConfig(folder=TARGET), target, list)
    assert (bool(capture), for_target) == (True, False)
    assert "mooncake" in why


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (None, True)),
        (["--enable-overlap-schedule"], (True, True)),
        (["--disable-overlap-schedule", "--disable-cuda-graph"], (False, False)),
    ],
)
def test_the_flags_reach_the_engine(flags, expected):
    app, configs = typer.Typer(), []

    @app.command()
    @expand_groups
    def command(*, model: ModelFlags):
        configs.append(model.engine_config())

    CliRunner().invoke(app, ["--model-path=any", *flags], catch_exceptions=False)
    assert [(each.overlap_schedule, each.cuda_graphs) for each in configs] == [expected]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda batch: int(batch.token_ids[0]), "cannot read"),
        (lambda batch, sizes=iter(range(99)): torch.zeros(next(sizes)), "repeats"),  # noqa: B008
    ],
    ids=["a read", "a changing shape"],
)
def test_the_stand_in_refuses_what_a_graph_would_get_wrong(monkeypatch, fault, message):
    engine, stages = start(TARGET, recorder=StandInRecorder()), Decoder.stages

    def faulty(model, batch, *others):
        fault(batch)
        return stages(model, batch, *others)

    monkeypatch.setattr(Decoder, "stages", faulty)
    with pytest.raises(AssertionError, match=message):
        run_one(engine, job([5], 4))
