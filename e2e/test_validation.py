"""What the API server accepts and refuses, with no operator involved."""

import json

import pytest

from cluster import REPO, SMALL_MODEL, CommandError, kubectl, manifest
from specdecode_operator.api.resource import Resource

DRAFT = {"source": SMALL_MODEL}


def admit(body):
    return json.loads(kubectl("create", "--dry-run=server", "-o=json", "-f-", stdin=body))


def speculation(**fields):
    return {"speculation": fields}


def eagle3(ngram=None, **draft):
    return speculation(algorithm="EAGLE3", draft=DRAFT | draft, ngram=ngram)


def layout(**fields):
    return {"parallelism": fields}


def on_gpus(limit, **fields):
    return layout(**fields) | {"device": "cuda", "resources": {"limits": {"nvidia.com/gpu": limit}}}


def pods(**metadata):
    return {"podTemplate": {"metadata": metadata}}


def extra_args(*arguments):
    return {"server": {"extraArgs": arguments}}


def overlap(**fields):
    return layout(expert=2) | {"overlap": fields}


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"model": {}}, "spec.model.source: Required"),
        ({"model": {"source": "org/name"}}, "spec.model.source: .*must be hf://"),
        ({"model": {"source": "pvc://claim/../other"}}, "spec.model.source: .*must not contain"),
        ({"model": {"source": "file:///$(HF_TOKEN)"}}, "spec.model.source: .*must be hf://"),
        ({"model": DRAFT | {"dtype": "int3"}}, "spec.model.dtype: Unsupported"),
        ({"model": DRAFT | {"servedName": "a b"}}, "spec.model.servedName: .*may hold"),
        ({"model": DRAFT | {"contextLength": 0}}, "spec.model.contextLength: Invalid"),
        ({"replicas": -1}, "spec.replicas: Invalid"),
        ({"device": "tpu"}, "spec.device: Unsupported"),
        ({"replica": 2}, 'unknown field "spec.replica"'),
        (speculation(algorithm="MEDUSA"), "spec.speculation.algorithm: .*one of NONE, NGRAM"),
        (speculation(algorithm="standalone"), "spec.speculation.draft: .*is required"),
        (speculation(draft=DRAFT), "spec.speculation.draft: .*no effect"),
        (speculation(algorithm="NONE", ngram={}), "spec.speculation.ngram: .*no effect"),
        (speculation(algorithm="NONE", steps=2), "spec.speculation: .*steps.* no effect"),
        (speculation(algorithm="NEXTN", draft=DRAFT), "spec.speculation.draft: .*no effect"),
        (speculation(algorithm="eagle3"), "spec.speculation.draft: .*is required"),
        (speculation(ngram={"enabled": False}), "spec.speculation.ngram.enabled: .*use NONE"),
        (eagle3(ngram={"enabled": False, "scope": "request"}), "ngram.enabled: .*no effect"),
        (eagle3(multiLayer=True), "spec.speculation.draft.multiLayer: .*needs the algorithm EAGLE"),
        (
            speculation(algorithm="eagle", draft=DRAFT | {"auxHiddenStateLayers": [2]}),
            "spec.speculation.draft.auxHiddenStateLayers: .*needs the algorithm EAGLE3",
        ),
        (eagle3(tokenMap="hf://org/name"), "spec.speculation.draft.tokenMap: .*must be hf://"),
        (speculation(draftTokens=65), "spec.speculation.draftTokens: .*64"),
        (speculation(ngram={"minMatchWindow": 13}), "ngram.minMatchWindow: .*must not exceed"),
        (speculation(ngram={"minBreadth": 11}), "ngram.minBreadth: .*must not exceed"),
        (speculation(ngram={"scope": "request", "capacity": 300}), "capacity: .*no effect"),
        ({"tuning": {"mode": "Sometimes"}}, "spec.tuning.mode: Unsupported"),
        (
            layout(tensor=2, expert=3, nodes=4),
            r"6 ranks \(tensor 2 x expert 3 x pipeline 1\) .* among 4 nodes",
        ),
        (
            layout(pipeline=3, nodes=2),
            r"3 ranks \(tensor 1 x expert 1 x pipeline 3\) .* among 2 nodes",
        ),
        (layout(nodes=2), "spec.parallelism.nodes: .*1 ranks .* among 2 nodes"),
        (layout(nodes=0), "spec.parallelism.nodes: Invalid"),
        (layout(tensor=2, dispatcher="Torch"), "dispatcher: .*Torch has no effect while expert"),
        (layout(expert=2, dispatcher="DeepEP"), "dispatcher: .*DeepEP needs the device cuda"),
        (layout(networkPolicy=False), "spec.parallelism.networkPolicy: .*no effect"),
        (on_gpus(2, expert=8, nodes=2), "limits: .*8 ranks .* nodes is 2 .* for a pod is 2"),
        (on_gpus("1", tensor=2), "limits: .*2 ranks .* nodes is 1 .* for a pod is 1"),
        ({"overlap": {"mode": "Always"}}, "spec.overlap.mode: .*parallelism.expert is 1"),
        ({"overlap": {"minTokens": 64}}, "spec.overlap.mode: .*parallelism.expert is 1"),
        (overlap(mode="Never", minTokens=64), "spec.overlap.mode: .*no effect while mode is Never"),
        ({"tuning": {"intervalSeconds": 0}}, "spec.tuning.intervalSeconds: Invalid"),
        ({"rollout": {"steps": [50, 25]}}, "spec.rollout.steps: .*must not fall"),
        ({"rollout": {"steps": [0]}}, r"spec.rollout.steps\[0\]: Invalid"),
        ({"rollout": {"onInconclusive": "Wait"}}, "spec.rollout.onInconclusive: Unsupported"),
        ({"rollout": {"steps": [], "minTokens": 5}}, "spec.rollout.steps: .*minTokens.* no effect"),
        ({"rollout": {"steps": [], "timeoutSeconds": 5}}, "timeoutSeconds: .*no effect"),
        (pods(labels={"specdecode.dev/group": "a"}), "metadata.labels: .*only the operator"),
        (
            {"device": "cuda", "model": {"source": "hf://org/model", "quantization": "w8a8_int8"}},
            "spec.model.quantization: .*needs the device cpu",
        ),
        ({"deterministic": False}, "spec.deterministic: .*needs the device cuda"),
        ({"disruptionBudget": {"enabled": False, "maxUnavailable": "50%"}}, "enabled: .*no effect"),
        (overlap(mode="Always", minTokens=1), "spec.overlap.minTokens: Invalid"),
        (overlap(mode="Always", tokenDistributionThreshold=0.6), "Threshold: Invalid"),
        ({"maxSurge": "0%"}, "spec.maxUnavailable: .*must be above 0"),
        ({"maxSurge": -1}, "spec.maxSurge: Invalid"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "spec.resources.limits.memory: Invalid"),
        ({"apiKeySecretRef": {"name": "keys"}}, "spec.apiKeySecretRef.key: Required"),
        (extra_args("--port", "1"), r"spec.server.extraArgs\[0\]: .*--port is set by the operator"),
        (extra_args("--page-size=8", "--port=1"), r"extraArgs\[1\]: .*--port is set"),
        (extra_args("--model other"), "--model is set by the operator; use spec.model.source"),
        ({"server": {"maxRunningRequests": 0}}, "spec.server.maxRunningRequests: Invalid"),
        ({"service": {"type": "ExternalName"}}, "spec.service.type: Unsupported"),
        ({"router": {"replicas": 0}}, "spec.router.replicas: Invalid"),
        ({"router": {"idleSeconds": 0}}, "spec.router.idleSeconds: Invalid"),
        (pods(labels={"specdecode.dev/router": "a"}), "metadata.labels: .*only the operator"),
        ({"learning": {}}, "spec.learning.claimName: Required"),
        ({"learning": {"claimName": "a", "sampleRate": 0}}, "sampleRate must be above 0"),
        ({"learning": {"claimName": "a", "acrossKeys": True}}, "acrossKeys: .*no effect"),
        (extra_args("--capture-dir=/tmp"), "use spec.learning"),
        ({"cache": {"claimName": "My Claim"}}, "spec.cache.claimName: .*object's name"),
    ],
)
def test_an_invalid_spec_is_refused_and_the_field_is_named(spec, complaint):
    with pytest.raises(CommandError, match=complaint):
        admit(manifest("invalid", **spec))


@pytest.mark.parametrize("name", ["7b", "llama-3.1", "x" * 64])
def test_a_name_that_no_service_can_have_is_refused(name):
    with pytest.raises(CommandError, match=r"metadata\.name also names a Service"):
        admit(manifest(name))


def test_only_the_source_is_required():
    spec = admit(manifest("bare") | {"spec": {"model": {"source": SMALL_MODEL}}})["spec"]
    assert (spec["replicas"], spec["device"]) == (1, "cuda")
    assert spec["speculation"] == {"algorithm": "NGRAM"}
    assert (spec["tuning"]["mode"], spec["overlap"]["mode"]) == ("Auto", "Auto")
    assert spec["rollout"]["steps"] == [25, 100]
    # The CRD is upgraded first, and the older operator refuses fields that it does not know.
    assert {"server", "service", "router", "learning"}.isdisjoint(spec)


@pytest.mark.parametrize(
    "spec",
    [
        speculation(algorithm="Standalone", draft={"source": "pvc://drafts/small"}, steps=0),
        speculation(algorithm="eagle", draft=DRAFT | {"multiLayer": True}, ngram={"capacity": 300}),
        eagle3(ngram={"enabled": False}, tokenMap="hf://org/name@v2/maps/frequent.pt"),
        extra_args("--page-size", "32", "--portal") | {"service": {"annotations": {}}},
        {"router": {"idleSeconds": 1, **pods(labels={"team": "a"})}},
        {"learning": {"claimName": "a", "sampleRate": 1, "maxTrafficMiB": 1, **pods(labels={})}},
        speculation(steps=63, topK=32, draftTokens=64),
        speculation(draftTokens=1, ngram={"maxMatchWindow": 1, "capacity": 256}),
        on_gpus("4", tensor=2, expert=4, nodes=2, dispatcher="Mooncake", networkPolicy=False),
        overlap(mode="Always", minTokens=2, tokenDistributionThreshold=0),
        {"device": "cuda", "deterministic": False, "disruptionBudget": {"maxUnavailable": "50%"}},
        {"rollout": {"steps": [], "timeoutSeconds": 900}, "tuning": {"mode": "Recommend"}},
        {"tuning": {"mode": "Fixed"}, "maxSurge": "25%", "resources": {"limits": {"cpu": "0.5"}}},
    ],
)
def test_the_operator_can_read_what_the_api_server_admits(spec):
    assert Resource.parse(admit(manifest("edge", **spec))).name == "edge"


@pytest.mark.parametrize("example", sorted(REPO.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_the_examples_are_valid(example):
    assert "server dry run" in kubectl("apply", "--dry-run=server", "-f", example)
