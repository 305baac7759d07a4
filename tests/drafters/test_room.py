import pytest
import torch

from engines import model_draft, start
from specdecode_control.failures import LoadError, Reason, as_load_error
from specdecode_runtime.speculative import room
from tiny_drafts import TARGET


def test_a_draft_that_cannot_fit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(room, "spare_memory", lambda: 1000)
    with pytest.raises(LoadError, match=r"OutOfMemory: .* MiB are spare"):
        start(TARGET, model_draft("STANDALONE", TARGET))


def test_a_gpus_own_refusal_has_the_same_reason():
    assert (
        as_load_error(torch.OutOfMemoryError("CUDA out of memory")).reason is Reason.OUT_OF_MEMORY
    )
