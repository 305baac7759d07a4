"""Finds the stable draft and its policy. Pure."""

import json
from contextlib import suppress
from dataclasses import replace

from specdecode_control import wire
from specdecode_control.drafts import Algorithm, Draft, Drafts
from specdecode_control.policy import Policy
from specdecode_operator._api.resource import Drafting, Resource
from specdecode_operator._api.schema import Json
from specdecode_operator._manifests.children import stored_drafting


def last_good(resource: Resource, config_map: Json | None) -> Drafting:
    """A new resource, or a new model, starts with the spec's."""
    stored = stored_drafting(config_map) or _from_status(resource) or resource.drafting
    return replace(stored, drafts=Drafts(stable=_amended(stored.drafts.stable, resource.draft)))


def _from_status(resource: Resource) -> Drafting | None:
    """So that neither a lost ConfigMap nor a new type or layout promotes a candidate."""
    rollout, tuning = resource.status.rollout, resource.status.tuning
    if rollout and tuning and rollout.model == resource.spec.model.source:
        with suppress(ValueError):
            drafts = wire.decode(Drafts, json.dumps(rollout.drafts))
            if rollout.target_revision != resource.target_revision:
                return resource.drafting_with(drafts.stable)
            policy = wire.decode(Policy, json.dumps(tuning.policy))
            return Drafting(drafts, policy, resource.drafting_with(drafts.stable).limits)
    return None


def _amended(stable: Draft, wanted: Draft) -> Draft:
    """N-gram settings alone make no new draft. The scope keeps users' text apart, so it holds
    at once even beside a candidate that may be rolled back."""
    if stable.algorithm is wanted.algorithm and replace(stable, ngram=wanted.ngram) == wanted:
        return wanted
    if stable.source and not wanted.ngram.enabled:
        return replace(stable, ngram=wanted.ngram)
    if all(
        each.algorithm is not Algorithm.NONE and each.ngram.enabled for each in (stable, wanted)
    ):
        scope = wanted.ngram.scope
        # Only the shared scope may have a capacity other than the default.
        capacity = (stable if scope == "shared" else wanted).ngram.capacity
        return replace(stable, ngram=replace(stable.ngram, scope=scope, capacity=capacity))
    return stable
