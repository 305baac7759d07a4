"""A SpecDecodeDeployment as the operator reads it."""

from dataclasses import dataclass, replace
from typing import Self

from specdecode_control.drafts import Drafts
from specdecode_control.policy import Policy, fixed_policy
from specdecode_operator._api.names import INDEX_LABEL, LEADER_INDEX, OWNER_LABEL
from specdecode_operator._api.schema import Json, digest
from specdecode_operator._api.spec import Spec
from specdecode_operator._api.status import Status

_NAME_STEM_LENGTH = 30
"""Leaves room for a digest and an index: a StatefulSet with a name above 52 makes no pods."""


@dataclass(frozen=True)
class Drafting:
    """What a running pod can change. A policy suits its drafts, so the two move together."""

    drafts: Drafts
    policy: Policy


@dataclass(frozen=True, kw_only=True)
class Resource:
    namespace: str
    name: str
    uid: str
    generation: int
    spec: Spec
    status: Status
    drafting: Drafting
    """As the spec asks."""

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Raises a ValueError if the CRD let through what this operator cannot run."""
        spec = Spec.model_validate(body["spec"])
        speculation = spec.speculation
        draft = speculation.to_draft()
        policy = fixed_policy(
            draft,
            spec.device,
            steps=speculation.steps,
            top_k=speculation.top_k,
            draft_tokens=speculation.draft_tokens,
        )
        policy = replace(policy, overlap=spec.overlap.to_policy())
        metadata = body["metadata"]
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            spec=spec,
            status=Status.model_validate(body.get("status", {})),
            drafting=Drafting(Drafts(stable=draft), policy),
        )

    @property
    def selector(self) -> str:
        return f"{OWNER_LABEL}={self.name}"

    @property
    def leader_labels(self) -> dict[str, str]:
        return {OWNER_LABEL: self.name, INDEX_LABEL: LEADER_INDEX}

    @property
    def audience(self) -> str:
        """Whom admin tokens are addressed to."""
        return f"{self.namespace}/{self.name}"

    @property
    def target_revision(self) -> str:
        """A draft that loaded beside one target revision says nothing about another, and a policy
        that suits one layout may be refused by another."""
        model = self.spec.model
        layout = self.spec.parallelism.model_dump(exclude={"network_policy"}, exclude_defaults=True)
        return digest(model.source, model.dtype, model.quantization, self.spec.device, layout)

    @property
    def spec_revision(self) -> str:
        """Changes with every edit but scaling."""
        return digest(self.spec.model_dump(exclude={"replicas"}, exclude_defaults=True))

    @property
    def config_map_name(self) -> str:
        return f"{self.name}-{self.target_revision}"

    @property
    def ranks_name(self) -> str:
        """Of the groups' Service and NetworkPolicy. The uid makes it no one else's."""
        return f"{self.name[:_NAME_STEM_LENGTH]}-ranks-{digest(self.uid)}"

    def group_name(self, template_revision: str, index: int) -> str:
        return f"{self.name[:_NAME_STEM_LENGTH]}-{digest(self.uid, template_revision)}-{index}"
