import shutil

import pytest
import torch

from engines import job, model_draft, prompt_of, run, start, use
from specdecode_control.drafts import NO_DRAFTS, Drafts
from tiny_drafts import TARGET, VOCAB
from tiny_models import edit_weights

POISON = 1


def poisoned(folder, name, row):
    shutil.copytree(TARGET, folder, dirs_exist_ok=True)
    edit_weights(folder, lambda tensors: tensors[name][row].fill_(torch.nan))
    return folder


@pytest.fixture(scope="module")
def batch():
    return [job(prompt_of(20, seed, VOCAB)) for seed in range(2)]


@pytest.fixture(scope="module")
def answers(batch):
    return [result.tokens for result in run(start(TARGET), batch)]


@pytest.mark.parametrize("name", ["merged standalone", "eagle3"])
def test_nan_logits_fail_one_request(tmp_path, drafts, name, batch, answers):
    engine = start(poisoned(tmp_path, "model.embed_tokens.weight", POISON), drafts[name])
    for _ in range(2):  # The second round gets the pages that hold NaN.
        bad, *good = run(engine, [job([*batch[0].prompt, POISON]), *batch])
        assert (bad.finish, bad.tokens) == ("error", [])
        assert "not finite" in bad.error
        assert [result.tokens for result in good] == answers


def test_a_draft_with_nan_weights_costs_only_speed(tmp_path, batch, answers):
    draft = model_draft("STANDALONE", poisoned(tmp_path, "model.norm.weight", 0), merged=True)
    assert [result.tokens for result in run(start(TARGET, draft), batch)] == answers


@pytest.mark.parametrize("method", ["propose", "observe", "release"])
@pytest.mark.parametrize("beside_another", [False, True])
def test_a_drafter_that_raises_is_dropped(drafts, method, beside_another, batch, answers):
    def explode(*_, **__):
        raise RuntimeError("broken")

    engine, stable = start(TARGET), drafts["ngram"]
    faulty = drafts["eagle3"]
    use(engine, stable, candidate=faulty) if beside_another else use(engine, faulty)
    setattr(engine.speculator.resident[faulty], method, explode)
    for _ in range(2):  # Long enough for either to get a turn.
        assert [result.tokens for result in run(engine, batch, may_crash=True)] == answers
    state = engine.stats().drafts
    assert state.active == (Drafts(stable=stable) if beside_another else NO_DRAFTS)
    assert faulty in state.failed.all
    assert "broken" in state.error


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (job([]), "needs a prompt"),
        (job([VOCAB]), "outside the vocabulary"),
        (job([1], prediction=[-1]), "outside the vocabulary"),
        (job([1] * 1000, 25), "1025 tokens exceed the context of 1024"),
    ],
)
def test_a_bad_job_never_reaches_a_batch(bad, message):
    engine = start(TARGET)
    with pytest.raises(ValueError, match=message):
        engine.add(bad)
    assert not engine.busy


def test_a_job_may_fill_the_whole_cache(drafts):
    engine = start(TARGET, drafts["standalone"], max_total_tokens=64)
    assert len(run(engine, [job([5] * 30, 34)])[0].tokens) == 34
