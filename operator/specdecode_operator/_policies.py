"""The policy that a draft gets from the spec and the ConfigMap alone, before any tuning. Pure."""

from dataclasses import replace

from specdecode_control.drafts import Draft
from specdecode_control.policy import Limits, Policy
from specdecode_control.tuning.tuner import suits
from specdecode_operator._api.resource import Drafting, Resource


def standing_policy(resource: Resource, stored: Drafting, draft: Draft) -> Policy:
    """For the stored draft or the spec's. Keeps of the stored policy all that the spec allows."""
    asked = resource.drafting_with(draft)
    policy, limits = asked.policy, asked.limits
    if draft == stored.drafts.stable:
        # Fixed sizes were chosen for the spec's draft, so they share its fate.
        keeps_bands = suits(stored.policy, limits) if limits else draft != resource.draft
        if keeps_bands:
            policy = replace(policy, bands=stored.policy.bands)
    if limits and limits.tunes_overlap and _same_overlap_limits(stored.limits, limits):
        policy = replace(stored.policy, bands=policy.bands)
    return policy


def _same_overlap_limits(earlier: Limits | None, limits: Limits) -> bool:
    return earlier is not None and replace(earlier, ceiling=limits.ceiling) == limits
