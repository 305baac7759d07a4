"""Replicas of two pods, serving a tiny random mixture of experts."""

import os
import shutil
import signal

import httpx
import openai
import pytest

from cluster import (
    CHILD_KINDS,
    MODEL_CACHE,
    NEVER_SCHEDULED,
    Deployed,
    eventually,
    get,
    kubectl,
    manifest,
    names,
    on_claim,
    operator_down,
)
from engines import job, run, start
from processes import rank_process
from specdecode_control.policy import Overlap
from tiny_models import write_model

TWO_NODES = {"expert": 2, "nodes": 2}
CONTEXT = 32768


@pytest.fixture(scope="module")
def tiny():
    """The spec's fields that all tests share."""
    folder = MODEL_CACHE / "tiny-experts"
    write_model(folder, "qwen3_moe", max_position_embeddings=CONTEXT)
    for file in folder.iterdir():
        file.chmod(0o644)
    # One thread each, since all pods share the machine's cores.
    resources = {"requests": {"cpu": "10m"}, "limits": {"cpu": 1}}
    yield {"model": {"source": on_claim(folder)}, "resources": resources}
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shared(tiny):
    at_once = {"rollout": {"steps": []}}
    kubectl("apply", "-f-", stdin=manifest("experts", parallelism=TWO_NODES, **tiny, **at_once))
    yield Deployed("experts")
    Deployed("experts").delete()


@pytest.fixture
def group(shared):
    shared.wait_for("Ready", "Serving")
    eventually(shared.answers)
    return shared


def complete(deployed, max_tokens=12, prompt="Once upon a time there were two pods", **options):
    return deployed.client().completions.create(
        model=deployed.name,
        prompt=prompt,
        temperature=0,
        max_tokens=max_tokens,
        extra_body={"ignore_eos": True, "return_token_ids": True},
        **options,
    )


def answer(deployed):
    return complete(deployed).choices[0].token_ids


def kinds(deployed):
    return sorted(child["kind"] for child in deployed.children())


def test_two_pods_serve_as_one_replica_behind_their_leader(group):
    leader, _ = names(group.pods())
    assert len(answer(group)) == 12
    assert (group.status["replicas"], group.status["readyReplicas"]) == (1, 1)
    assert names(group.leaders()) == [leader]
    assert group.endpoints() == [leader]
    metrics = httpx.get(f"http://{group.name}:8000/metrics").text
    assert 'specdecode_expert_tokens_total{expert="5",rank="1"}' in metrics


def test_overlap_and_the_draft_change_with_no_restart_and_change_no_token(group):
    processes, expected = group.processes(), answer(group)
    group.edit(overlap={"mode": "Always", "minTokens": 4}, speculation={"algorithm": "NONE"})
    group.wait_for("Ready", "Serving")
    assert group.stats().policy.overlap == Overlap(min_tokens=4)
    assert complete(group, n=4).choices[3].token_ids == expected

    group.edit(overlap={"mode": "Auto"}, speculation=None, tuning={"intervalSeconds": 1})
    group.wait_for("Ready", "Serving")

    def tries_overlap_both_ways():
        assert complete(group, n=4).choices[3].token_ids == expected
        return any(cost.overlap_trial for cost in group.stats().step_costs)

    eventually(tries_overlap_both_ways)
    group.edit(overlap={"mode": "Never", "minTokens": None})
    group.wait_for("Ready", "Serving")
    policy = group.stats().policy
    assert (policy.overlap, policy.overlap_trial_every) == (None, None)
    assert group.processes() == processes


def test_a_killed_rank_fails_open_requests_and_the_group_comes_back_by_itself(group):
    processes, expected = group.processes(), answer(group)
    _, follower = group.pods()
    with operator_down():
        chunks = complete(group, max_tokens=CONTEXT - 100, stream=True)
        next(chunks)
        os.kill(rank_process(follower), signal.SIGKILL)
        with pytest.raises(openai.APIError, match="engine process"):
            list(chunks)
        eventually(lambda: group.processes().isdisjoint(processes) and group.answers())
        assert answer(group) == expected


def test_deleting_a_follower_replaces_the_group_once_its_streams_are_done(group):
    before = names(group.pods())
    chunks = complete(group, max_tokens=2000, stream=True)
    first = next(chunks)
    kubectl("delete", "pod", before[1], "--wait=false")
    assert sum(len(chunk.choices[0].token_ids) for chunk in (first, *chunks)) == 2000
    kubectl("wait", "--for=delete", *(f"pod/{name}" for name in before), "--timeout=2m")
    group.wait_until_ready()
    assert len(group.pods()) == 2


def test_changing_nodes_to_one_and_back_drops_no_request(group):
    expected = answer(group)

    def has_only(*wanted):
        assert answer(group) == expected
        return kinds(group) == list(wanted)

    group.edit(parallelism={"nodes": 1})
    eventually(lambda: has_only("ConfigMap", "Deployment", "Service"))
    assert len(group.pods()) == 1

    group.edit(parallelism={"nodes": 2})
    eventually(lambda: has_only("ConfigMap", "NetworkPolicy", "Service", "Service", "StatefulSet"))
    assert len(group.pods()) == 2


def test_two_pods_serve_as_a_pipeline_and_heal_after_a_killed_stage(deploy, tiny):
    deployed = deploy(parallelism={"pipeline": 2, "nodes": 2}, **tiny)
    (alone,) = run(start(MODEL_CACHE / "tiny-experts"), [job(range(10, 26), 12)])

    def tokens():
        choices = complete(deployed, prompt=list(range(10, 26)), n=4).choices
        return [choice.token_ids for choice in choices]

    deployed.wait_until_ready()
    assert tokens() == [alone.tokens] * 4
    processes, (_, first_stage) = deployed.processes(), deployed.pods()
    os.kill(rank_process(first_stage), signal.SIGKILL)
    eventually(lambda: deployed.processes().isdisjoint(processes) and deployed.answers())
    assert tokens() == [alone.tokens] * 4


def test_a_layout_that_does_not_fit_the_model_is_named(deploy):
    degraded = deploy(parallelism={"tensor": 2, "nodes": 2}).wait_for("Degraded", "InvalidSettings")
    assert "9 attention heads cannot be split among a tensor size of 2" in degraded["message"]


def test_the_one_pod_that_fits_no_node_is_named(name, deploy, tiny):
    siblings = {"matchLabels": {"specdecode.dev/deployment": name}}
    apart = [{"labelSelector": siblings, "topologyKey": "kubernetes.io/hostname"}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
    deployed = deploy(parallelism=TWO_NODES, podTemplate={"spec": {"affinity": affinity}}, **tiny)
    message = deployed.wait_for("Degraded", "Unschedulable")["message"]
    (left_over,) = names(pod for pod in deployed.pods() if "nodeName" not in pod["spec"])
    assert message.startswith(f"{left_over}: A pod fits no node")
    assert "anti-affinity rules. Add what it lacks" in message


def test_groups_scale_and_their_children_come_back(deploy):
    deployed = deploy(parallelism=TWO_NODES, podTemplate=NEVER_SCHEDULED)
    kubectl("scale", f"sdd/{deployed.name}", "--replicas=3")
    eventually(lambda: len(deployed.pods()) == 6 and deployed.status["replicas"] == 3)
    assert len(deployed.leaders()) == 3

    before = kinds(deployed)
    kubectl("delete", CHILD_KINDS, deployed.selector, "--wait=false")
    eventually(lambda: kinds(deployed) == before and len(deployed.pods()) == 6)

    deployed.edit(replicas=0, parallelism={"networkPolicy": False})
    eventually(lambda: kinds(deployed) == ["ConfigMap", "Service", "Service"])
    eventually(lambda: not deployed.pods())


def test_single_pods_give_way_to_groups_within_the_limits(deploy):
    deployed = deploy(replicas=3, podTemplate=NEVER_SCHEDULED, maxSurge=1, maxUnavailable=1)
    deployed.wait_for("Ready", "Unschedulable")
    deployed.edit(parallelism=TWO_NODES)
    eventually(lambda: get("deployment", deployed.name)["spec"]["replicas"] == 2)
    assert kinds(deployed).count("StatefulSet") == 2


def test_a_group_whose_pods_are_refused_says_why(deploy):
    deployed = deploy(parallelism=TWO_NODES, podTemplate={"spec": {"serviceAccountName": "absent"}})
    assert '"absent" not found' in deployed.wait_for("Degraded", "PodsRefused")["message"]
