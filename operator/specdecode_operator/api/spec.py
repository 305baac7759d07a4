"""What a user asks for."""

from typing import Annotated, Literal

from pydantic import Field

from specdecode_operator.api import names
from specdecode_operator.api.operations import (
    CheckedDisruptionBudget,
    CheckedRollout,
    DisruptionBudget,
    RolloutSpec,
    Tuning,
)
from specdecode_operator.api.parallelism import (
    DISPATCHER_FITS_DEVICE,
    EACH_RANK_HAS_A_GPU,
    OVERLAP_NEEDS_EXPERTS,
    CheckedOverlap,
    CheckedParallelism,
    Overlap,
    Parallelism,
)
from specdecode_operator.api.schema import (
    MAX_INT32,
    ApiModel,
    CountOrPercent,
    FreeForm,
    ObjectName,
    Quantity,
    Rule,
    matching,
)
from specdecode_operator.api.server import Server, Service
from specdecode_operator.api.sources import Source
from specdecode_operator.api.speculation import CheckedSpeculation, Speculation


class SecretKey(ApiModel):
    name: ObjectName
    """A Secret in the resource's namespace."""
    key: Annotated[
        str, Field(max_length=253), matching(r"[\w.-]+", "key must be a Secret's key, like token")
    ]
    """The key within that Secret."""


class ConfigMapKey(ApiModel):
    name: ObjectName
    """A ConfigMap in the resource's namespace."""
    key: Annotated[
        str,
        Field(max_length=253),
        matching(r"[\w.-]+", "key must be a ConfigMap's key, like chat.jinja"),
    ]
    """The key within that ConfigMap's data."""


class Model(ApiModel):
    source: Source
    """hf://org/name[@revision], pvc://claim/path (mounted read-only) or
    file:///path/in/container."""
    served_name: (
        Annotated[
            str,
            Field(max_length=253),
            matching(r"\w[\w./:@+-]*", "servedName may hold letters, digits and _ . / : @ + -"),
        ]
        | None
    ) = None
    """The name that requests give as model. By default, the resource's name."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Of the weights. auto follows the checkpoint."""
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    """Of the KV cache. auto follows dtype. fp8_e4m3 halves its size, and changes the output."""
    quantization: Literal["none", "int8", "w8a8_int8"] = "none"
    """How the weights are held. Unlike the draft's, this changes the output. w8a8_int8 also rounds
    their inputs, and needs the device cpu."""
    context_length: int | None = Field(None, ge=2, le=MAX_INT32)
    """The most tokens of a prompt and its output. By default, the model's limit."""
    token_secret_ref: SecretKey | None = None
    """The hub token, for a gated or private model or draft."""
    chat_template_ref: ConfigMapKey | None = None
    """A Jinja chat template in place of the checkpoint's. A pod reads it as it starts, so an edit
    of the ConfigMap needs the pods to roll."""


class Resources(ApiModel):
    requests: dict[str, Quantity] | None = None
    """What the scheduler reserves."""
    limits: dict[str, Quantity] | None = None
    """The runtime sizes its threads and KV cache to fit these."""


class Cache(ApiModel):
    claim_name: ObjectName
    """A PersistentVolumeClaim, laid out like the hub's cache folder. Pods on several nodes need
    ReadWriteMany."""


class PodMetadata(ApiModel):
    labels: dict[str, str] | None = None
    """Added to each pod."""
    annotations: dict[str, str] | None = None
    """Added to each pod."""


def _reserved(field: str, *keys: str) -> Rule:
    is_set = " || ".join(f"{key!r} in self.{field}" for key in keys)
    return Rule(
        f"!has(self.{field}) || !({is_set})",
        f"only the operator may set {', '.join(keys)}",
        f".{field}",
    )


CheckedPodMetadata = Annotated[
    PodMetadata,
    _reserved(
        "labels",
        names.OWNER_LABEL,
        names.GROUP_LABEL,
        names.INDEX_LABEL,
        names.ROUTER_LABEL,
        names.TRAINER_LABEL,
    ),
    _reserved("annotations", names.TARGET_ANNOTATION, names.TEMPLATE_ANNOTATION),
]


class PodTemplate(ApiModel):
    metadata: CheckedPodMetadata | None = None
    """Labels and annotations."""
    spec: FreeForm | None = None
    """Part of a pod's spec. The server's container is named runtime."""

    @property
    def replaced_flags(self) -> Literal["args", "command"] | None:
        """The field of the runtime's container that would override the operator's flags.

        A command that only wraps `specdecode serve`, as a profiler's does, still gets them all.
        """
        containers = (self.spec or {}).get("containers")
        for container in containers if isinstance(containers, list) else []:
            match container:
                case {"name": names.CONTAINER, "args": _}:
                    return "args"
                case {"name": names.CONTAINER, "command": [*_, "serve"]}:
                    continue
                case {"name": names.CONTAINER, "command": _}:
                    return "command"
        return None


class RouterResources(ApiModel):
    requests: dict[str, Quantity] | None = None
    """What the scheduler reserves."""
    limits: dict[str, Quantity] | None = None
    """A router uses one core at most, and up to about 700 MiB."""


class RouterPodTemplate(ApiModel):
    metadata: CheckedPodMetadata | None = None
    """Labels and annotations."""
    spec: FreeForm | None = None
    """Part of a pod's spec. The container is named router, and its args are further flags."""


class Router(ApiModel):
    replicas: int = Field(2, ge=1, le=100)
    """How many router pods run. They stay while the model sleeps."""
    idle_seconds: int | None = Field(None, ge=1, le=MAX_INT32)
    """After this long with no request the model gives up its pods, until the next request. By
    default it never sleeps."""
    wait_seconds: int = Field(600, ge=1, le=2 * 60 * 60)
    """How long a request is held while no pod is ready, before it gets a 503. Leave the model
    time to load."""
    resources: RouterResources | None = None
    """Of the router's container. By default it requests 100m of CPU and 128Mi, and is limited to
    1Gi."""
    pod_template: RouterPodTemplate | None = None
    """Merged last into the routers' pod template, as spec.podTemplate is into the runtime's."""


class TrainerPodTemplate(ApiModel):
    metadata: CheckedPodMetadata | None = None
    """Labels and annotations."""
    spec: FreeForm | None = None
    """Part of a pod's spec. The container is named trainer, and its args are further flags for
    specdecode train-draft."""


class Learning(ApiModel):
    claim_name: ObjectName
    """A PersistentVolumeClaim for the captured traffic and the trained drafts. It needs
    ReadWriteMany, unless the pods and the Jobs all run on one node."""
    sample_rate: Annotated[
        float, Field(ge=0, le=1), Rule("self > 0.0", "sampleRate must be above 0")
    ] = 0.1
    """The share of finished requests that is kept, with their answers."""
    retention_hours: int = Field(168, ge=1, le=10 * 365 * 24)
    """Older traffic is deleted."""
    max_traffic_mib: int = Field(1024, ge=1, le=MAX_INT32, alias="maxTrafficMiB")
    """The most traffic that is stored. The oldest goes first."""
    across_keys: bool = False
    """Accepts that a draft trained on one API key's text can reveal it to another key, through
    timing and usage. Without it, pods that have several keys capture nothing."""
    min_tokens: int = Field(1_000_000, ge=1, le=MAX_INT32)
    """The newly captured output tokens that start a cycle. A quarter of them is enough once a
    learnt draft's acceptance has fallen."""
    algorithm: Literal["EAGLE3", "DSPARK", "DFLASH"] = "EAGLE3"
    """Of the drafts that are trained."""
    train_minutes: int = Field(60, ge=1, le=7 * 24 * 60)
    """The longest that a Job trains and measures, without its wait for a node."""
    resources: Resources | None = None
    """Of the training container. By default, spec.resources. With the device cuda it gets one
    GPU, on which the target must fit."""
    pod_template: TrainerPodTemplate | None = None
    """Merged last into the training pod's template, as spec.podTemplate is into the runtime's."""


class Spec(ApiModel):
    replicas: int = Field(1, ge=0, le=MAX_INT32)
    """How many copies of the model serve, each in parallelism.nodes pods. Leave it out of the
    manifest when an autoscaler sets it."""
    device: Literal["cuda", "cpu"] = "cuda"
    """cuda requests one nvidia.com/gpu for each rank."""
    deterministic: bool = True
    """With false, a GPU uses its vendor's faster matmuls and collectives. A near-tie may then
    depend on the batch, the draft and the tuning."""
    model: Model
    """The target model. Changing it is a rolling update."""
    speculation: CheckedSpeculation = Speculation()
    """How tokens are drafted. It never changes the output, and edits restart no pod unless the
    draft is on a claim that is not mounted yet."""
    tuning: Tuning = Tuning()
    """How the draft tree's size is chosen."""
    rollout: CheckedRollout = RolloutSpec()
    """How a new draft or algorithm is compared with the running one before it takes over."""
    parallelism: CheckedParallelism = Parallelism()
    """How a replica is spread over GPUs and pods. Changing it is a rolling update."""
    overlap: CheckedOverlap = Overlap()
    """Runs a step as two halves, so that one computes while the other's tokens travel to their
    experts. It never changes the output, and edits restart no pod."""
    # These four have no default, which the API server would also show to an older operator.
    server: Server | None = None
    """The sizes of the batch, the queue and the KV cache, who shares a cache, and further flags.
    Changing it is a rolling update."""
    service: Service | None = None
    """The Service's type and annotations. Edits restart no pod."""
    router: Router | None = None
    """Puts routers behind the Service. They send a conversation to the pod that has its prefix,
    and move a stream whose pod dies. Edits restart no runtime pod and drop no request."""
    learning: Learning | None = None
    """Stores a sample of users' requests and answers, trains drafts on it, and rolls out those
    that are faster. Adding or removing it is a rolling update, and so is an edit of what is
    captured. A new draft restarts no pod."""
    image: (
        Annotated[str, Field(max_length=512), matching(r"\S+", "image must be an image's name")]
        | None
    ) = None
    """The runtime's image. By default, the one that the chart names for the device."""
    resources: Resources | None = None
    """Of the runtime's container, in each pod."""
    api_key_secret_ref: SecretKey | None = None
    """The keys, one a line, of which clients must send one as a Bearer token. Pods follow edits
    of the Secret without a restart. Without it, the API is open."""
    cache: Cache | None = None
    """Where downloads are kept. By default, the chart's claim for this namespace, or else each
    pod's own disk."""
    max_surge: CountOrPercent = 1
    """Extra replicas during an update, as a count or a percentage. Use 0 when no GPU is spare."""
    max_unavailable: CountOrPercent = 0
    """Replicas that may be missing during an update, as a count or a percentage."""
    disruption_budget: CheckedDisruptionBudget = DisruptionBudget()
    """Limits evictions, as when a node is drained."""
    pod_template: PodTemplate | None = None
    """Merged last into the pod template. Containers, env, ports and volumes merge by name, and
    volumeMounts by mountPath. Tolerations and dropped capabilities are added to the operator's.
    The runtime's flags belong in server.extraArgs, not in args or command."""


CheckedSpec = Annotated[
    Spec,
    Rule(
        " || ".join(
            f"(type(self.{field}) == int ? self.{field} != 0 : self.{field} != '0%')"
            for field in ("maxSurge", "maxUnavailable")
        ),
        "maxUnavailable must be above 0 when maxSurge is 0",
        ".maxUnavailable",
    ),
    Rule(
        "self.deterministic || self.device == 'cuda'",
        "deterministic: false needs the device cuda; a CPU is always deterministic",
        ".deterministic",
    ),
    Rule(
        "self.model.quantization != 'w8a8_int8' || self.device == 'cpu'",
        "w8a8_int8 needs the device cpu; on a GPU, use int8 or an FP8 checkpoint",
        ".model.quantization",
    ),
    Rule(
        "!has(self.learning) || !self.learning.acrossKeys || has(self.apiKeySecretRef)",
        "acrossKeys has no effect without apiKeySecretRef",
        ".learning.acrossKeys",
    ),
    OVERLAP_NEEDS_EXPERTS,
    DISPATCHER_FITS_DEVICE,
    EACH_RANK_HAS_A_GPU,
]
