from dataclasses import replace

from operator_objects import LATER, NOW, fleet, pod, resource, standalone, stats
from specdecode_control.policy import Overlap
from specdecode_operator._pods import Finding
from specdecode_operator._rollout import plan

OLD = resource(speculation=standalone("hf://org/old")).drafting
NEW_SPEC = standalone("hf://org/new", steps=4)
EDITED = resource(speculation=NEW_SPEC)
NEW = EDITED.drafting
FAILED = stats(OLD, failed=NEW.drafts, error="ModelNotFound: no such model")


def after(rollout, **spec):
    """The resource as the next pass reads it."""
    return resource({"rollout": rollout.status.to_json()}, **{"speculation": NEW_SPEC} | spec)


def test_the_first_pods_start_with_the_specs_draft():
    assert plan(EDITED, None, fleet(), NOW).stable == NEW


def test_pods_that_match_the_spec_are_left_alone():
    rollout = plan(EDITED, NEW, fleet(a=stats(NEW)), NOW)
    assert (rollout.pushes, rollout.settled, rollout.status.phase) == ({}, True, "Stable")


def test_a_new_policy_is_stored_and_pushed_at_once():
    edited = resource(speculation=standalone("hf://org/old", steps=6))
    rollout = plan(edited, OLD, fleet(a=stats(OLD)), NOW)
    assert (rollout.stable, rollout.pushes) == (edited.drafting, {"a": edited.drafting.policy})


def test_a_new_draft_is_stored_only_once_every_pod_runs_it():
    loaded = stats(replace(OLD, drafts=NEW.drafts))
    halfway = plan(EDITED, OLD, fleet(a=loaded, b=stats(OLD)), NOW)
    assert (halfway.stable, halfway.status.phase) == (OLD, "Progressing")
    assert halfway.pushes == {"a": NEW.policy, "b": NEW.drafts}
    done = plan(after(halfway), OLD, fleet(a=stats(NEW), b=stats(NEW)), LATER)
    assert (done.stable, done.status.phase, done.settled) == (NEW, "Stable", True)


def test_a_pod_that_does_not_answer_is_not_taken_to_run_the_new_draft():
    assert plan(EDITED, OLD, fleet([pod("a"), pod("b")], a=stats(NEW)), NOW).stable == OLD


def test_a_follower_is_not_waited_for():
    pods = [pod("a"), pod("follower", leads=False)]
    assert plan(EDITED, OLD, fleet(pods, a=stats(NEW)), NOW).stable == NEW


def test_an_edit_to_overlap_takes_effect_beside_a_failed_draft():
    edited = resource(speculation=NEW_SPEC, parallelism={"expert": 2}, overlap={"mode": "Always"})
    rollout = plan(edited, OLD, fleet(a=FAILED, b=stats(OLD)), NOW)
    policy = replace(OLD.policy, overlap=Overlap())
    assert (rollout.stable, rollout.pushes["b"]) == (replace(OLD, policy=policy), policy)


def test_a_loading_pod_is_not_asked_again():
    rollout = plan(EDITED, OLD, fleet(a=stats(OLD, loading=NEW.drafts)), NOW)
    assert (rollout.pushes, rollout.settled) == ({}, False)


def test_a_pod_of_an_older_template_is_not_asked():
    pods = [pod("a", template_revision="old")]
    assert plan(EDITED, OLD, fleet(pods, a=stats(OLD)), NOW).pushes == {}


def test_a_draft_that_fails_on_one_pod_is_taken_back_from_all():
    rollout = plan(EDITED, OLD, fleet(a=FAILED, b=stats(NEW)), NOW)
    assert (rollout.stable, rollout.pushes["b"]) == (OLD, OLD.drafts)
    assert (rollout.status.phase, rollout.status.message) == ("RolledBack", FAILED.drafts.error)


def test_a_failed_draft_is_retried_after_an_edit_but_not_after_scaling():
    failed = plan(EDITED, OLD, fleet(a=FAILED), NOW)
    fresh = fleet(a=stats(OLD))
    assert plan(after(failed, replicas=3), OLD, fresh, LATER).pushes == {}
    edited = after(failed, speculation=NEW_SPEC | {"steps": 5})
    assert plan(edited, OLD, fresh, LATER).pushes == {"a": NEW.drafts}


def test_a_draft_that_kills_its_pod_is_rolled_back():
    asked = after(plan(EDITED, OLD, fleet(a=stats(OLD)), NOW))
    crashed = plan(asked, OLD, fleet([pod(ready=False, last_exit_time=LATER)]), LATER)
    assert (crashed.stable, crashed.status.phase) == (OLD, "RolledBack")


def test_an_earlier_crash_is_not_blamed_on_the_draft():
    pods = fleet([pod(last_exit_time=NOW)], a=stats(OLD))
    asked = after(plan(EDITED, OLD, pods, LATER))
    assert plan(asked, OLD, pods, LATER).status.phase == "Progressing"


def test_an_edit_frees_pods_that_the_stored_draft_keeps_from_starting():
    stuck = pod(ready=False, problem=Finding("OutOfMemory", ""))
    assert plan(EDITED, OLD, fleet([stuck]), NOW).stable == NEW


def test_a_revert_in_mid_rollout_restores_the_pods_that_had_moved():
    moving = plan(EDITED, OLD, fleet(a=stats(OLD), b=stats(OLD)), NOW)
    reverted = after(moving, speculation=standalone("hf://org/old"))
    rollout = plan(reverted, OLD, fleet(a=stats(NEW), b=stats(OLD)), LATER)
    assert (rollout.pushes, rollout.status.phase) == ({"a": OLD.drafts}, "Stable")


def test_a_lost_config_map_is_refilled_from_the_pods_not_from_an_untried_spec():
    assert plan(EDITED, None, fleet(a=stats(OLD)), NOW).stable == OLD
