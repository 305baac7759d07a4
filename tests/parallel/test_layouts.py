import pickle
from dataclasses import replace

import pytest
import torch

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.reference.kernels import ReferenceKernels
from specdecode_runtime.checkpoint.weights import Weights
from specdecode_runtime.core.messages import EngineRequest
from specdecode_runtime.core.parallelism import Parallelism
from specdecode_runtime.distributed.groups import Group
from specdecode_runtime.distributed.objects import decode
from specdecode_runtime.executor.messages import Assignment, Loaded, StepInput
from specdecode_runtime.layers.config import why_not_split
from specdecode_runtime.layers.loader import WeightLoader
from specdecode_runtime.models.decoder import Decoder
from specdecode_runtime.models.registry import read_config
from tiny_drafts import TARGET
from tiny_models import write_model


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (
            {"tensor": 3, "nodes": 2, "address": "a:1"},
            r"3 ranks \(tensor 3 x expert 1 x pipeline 1\) .* among 2 nodes",
        ),
        ({"tensor": 2, "nodes": 2}, "--dist-init-addr is needed"),
        ({"tensor": 2, "nodes": 2, "address": "host"}, "host:port"),
        ({"node_rank": 1}, "node rank 1 is not below 1"),
        ({"dispatcher": "deepep"}, "expert size above 1"),
        ({"expert": 2, "deepep_mode": "normal"}, "needs --moe-a2a-backend deepep"),
    ],
)
def test_an_impossible_layout_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        Parallelism(**layout)


def test_a_model_that_cannot_be_split_says_why():
    config = read_config(TARGET)
    assert why_not_split(config, 4) is None
    assert "4 attention heads cannot be split among a tensor size of 3" in why_not_split(config, 3)
    last = replace(config.attention[0], heads=6, kv_heads=3)
    assert "3 KV heads" in why_not_split(replace(config, attention=(*config.attention, last)), 2)
    assert "no experts" in why_not_split(config, 1, 2)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_a_rank_packs_only_its_own_experts(tmp_path, family):
    class Counting(ReferenceKernels):
        packed = 0

        def pack_group(self, weights, dtype, **options):
            weights = list(weights)
            self.packed += sum(weight.numel() for weight in weights)
            return super().pack_group(weights, dtype, **options)

    def packed(**groups):
        kernels = Counting(torch.device("cpu"))
        with Weights(tmp_path) as weights:
            Decoder(
                WeightLoader.on(kernels, weights, read_config(tmp_path), torch.float32, **groups), 8
            )
        return kernels.packed

    write_model(tmp_path, family)
    assert (
        packed()
        == 2 * packed(expert=Group(1, 2))
        == 6 * packed(expert=Group(1, 3), tensor=Group(0, 2))
    )


def test_ranks_rebuild_only_their_own_messages():
    one = EngineRequest(id="a", prompt=[1], max_tokens=2, stop_token_ids=frozenset([3]))
    round = StepInput([Assignment(one, 1)], step=True, wants_stats=False)
    assert decode(pickle.dumps(round, 5)) == round
    failure = decode(pickle.dumps(Loaded(LoadError(Reason.MODEL_NOT_FOUND, "x")), 5)).failure
    assert str(failure) == "ModelNotFound: x"
    for other in (print, Group(), ValueError()):
        with pytest.raises(pickle.UnpicklingError, match="not a message"):
            decode(pickle.dumps(other))
