"""A SpecDecodeDeployment as the operator reads it."""

from dataclasses import dataclass
from typing import Self

from specdecode_control.drafts import Drafts
from specdecode_control.policy import Policy, fixed_policy
from specdecode_operator._api.names import OWNER_LABEL
from specdecode_operator._api.schema import Json, digest
from specdecode_operator._api.spec import Spec
from specdecode_operator._api.status import Status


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
    def audience(self) -> str:
        """Whom admin tokens are addressed to."""
        return f"{self.namespace}/{self.name}"

    @property
    def target_revision(self) -> str:
        """A draft that loaded beside one target revision says nothing about another."""
        model = self.spec.model
        return digest(model.source, model.dtype, model.quantization, self.spec.device)

    @property
    def spec_revision(self) -> str:
        """Changes with every edit but scaling."""
        return digest(self.spec.model_dump(exclude={"replicas"}, exclude_defaults=True))

    @property
    def config_map_name(self) -> str:
        return f"{self.name}-{self.target_revision}"
