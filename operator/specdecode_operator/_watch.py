"""The operator's process: kopf's watches feed the queue, which runs the reconciler."""

import asyncio
from typing import Any

import kopf

from specdecode_operator import _admin, _kube
from specdecode_operator._api.names import OWNER_LABEL
from specdecode_operator._queue import WorkQueue
from specdecode_operator._reconcile import Reconciler
from specdecode_operator._settings import Settings

_WORKERS = 16
_STALL_SECONDS = 180
_CHILD_KINDS = (
    _kube.CONFIG_MAPS,
    _kube.DEPLOYMENTS,
    _kube.DISRUPTION_BUDGETS,
    _kube.NETWORK_POLICIES,
    _kube.PODS,
    _kube.SERVICES,
    _kube.STATEFUL_SETS,
)


async def run(settings: Settings) -> None:
    async with await _kube.connect() as client, _admin.http_client() as http:
        admin = _admin.Admin(http, settings.signing_key)
        queue = WorkQueue(Reconciler(_kube.Kube(client), admin, settings).reconcile)
        workers = asyncio.create_task(queue.run(_WORKERS))
        try:
            await kopf.operator(
                registry=_registry(queue),
                settings=_kopf_settings(),
                clusterwide=True,
                standalone=True,
                liveness_endpoint=f"http://0.0.0.0:{settings.health_port}/healthz",
            )
        finally:
            workers.cancel()


def _registry(queue: WorkQueue) -> kopf.OperatorRegistry:
    """Only event handlers: kopf's other kinds write annotations or finalizers."""
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    def login(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(**context)

    @kopf.on.probe(registry=registry, errors=kopf.ErrorsMode.PERMANENT)
    async def progress(**_: Any) -> None:
        if (seconds := queue.seconds_stalled()) > _STALL_SECONDS:
            raise kopf.PermanentError(f"reconciling has been stalled for {seconds:.0f} s")

    @kopf.on.event(*_kube.RESOURCES, registry=registry)
    async def resource_changed(*, event: kopf.RawEvent, body: kopf.Body, **_: Any) -> None:
        # Our own status writes come back as events, and under traffic each pass would cause one.
        is_new = body.meta["generation"] != body.status.get("observedGeneration")
        if is_new or event["type"] != "MODIFIED":
            queue.add((body.meta["namespace"], body.meta["name"]))

    async def child_changed(*, body: kopf.Body, **_: Any) -> None:
        queue.add((body.meta["namespace"], body.meta.labels[OWNER_LABEL]))

    for kind in _CHILD_KINDS:
        kopf.on.event(*kind, labels={OWNER_LABEL: kopf.PRESENT}, registry=registry)(child_changed)
    return registry


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It would need to read all CRDs and namespaces.
    settings.networking.request_timeout = _kube.REQUEST_TIMEOUT_SECONDS
    for kind in _CHILD_KINDS:
        settings.watching.label_selectors[kind.api_version, kind.plural] = OWNER_LABEL
    return settings
