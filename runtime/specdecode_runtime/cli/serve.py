"""`specdecode serve`."""

import logging
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from specdecode_control.failures import LoadError, Reason
from specdecode_runtime.cli.api_process import run_and_exit
from specdecode_runtime.cli.model_flags import ModelFlags
from specdecode_runtime.cli.parallel_flags import ParallelFlags
from specdecode_runtime.cli.speculation_flags import SpeculationFlags
from specdecode_runtime.logs import LEVEL_VARIABLE, configure_logging
from specdecode_runtime.server.settings import (
    ModelSettings,
    ServerSettings,
    SignedAccess,
    Speculation,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    served_model_name: Annotated[
        str | None, Option(help="The name that requests use.  [default: the model path]")
    ] = None
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000
    api_key: Annotated[
        str | None, Option(envvar="SPECDECODE_API_KEY", help="Required on /v1, if set.")
    ] = None
    max_queued_requests: Annotated[
        int, Option(min=0, help="Sequences that may wait. More get a 429.")
    ] = 1024
    allow_auto_truncate: Annotated[
        bool, Option("--allow-auto-truncate", help="Keeps the end of a prompt that is too long.")
    ] = False
    skip_tokenizer_init: Annotated[
        bool, Option("--skip-tokenizer-init", help="Takes and gives token ids only.")
    ] = False
    client_timeout: Annotated[
        float, Option(min=0.1, help="Seconds for which a client may send or read nothing.")
    ] = 60
    watchdog_timeout: Annotated[
        float, Option(min=0.1, help="Seconds after which a step counts as stuck.")
    ] = ModelSettings.watchdog_timeout
    admin_port: Annotated[
        int | None, Option(min=0, max=65535, help="[default: the port plus 1000]")
    ] = None
    admin_api_key: Annotated[
        str | None,
        Option(envvar="SPECDECODE_ADMIN_API_KEY", help="For the admin port.  [default: --api-key]"),
    ] = None
    admin_public_key: Annotated[
        Path | None,
        Option(help="Opens the admin port on --host, to tokens signed with this Ed25519 key."),
    ] = None
    admin_audience: Annotated[str | None, Option(help="The name that those tokens carry.")] = None
    config_dir: Annotated[
        Path | None,
        Option(help="An operator's ConfigMap, in place of the speculation flags."),
    ] = None


def serve(
    *,
    model: ModelFlags,
    speculation: SpeculationFlags,
    parallel: ParallelFlags,
    server: ServerFlags,
    termination_log: Annotated[
        Path | None, Option(help="Gets the cause when the server fails.")
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(envvar=LEVEL_VARIABLE, case_sensitive=False),
    ] = "info",
) -> None:
    """Serve a model over the OpenAI API."""
    # A container's first process ignores a signal without a handler, and imports take seconds.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    from specdecode_runtime.server import follower, run

    async def work() -> None:
        settings = _settings(model, speculation, server)
        settings = replace(settings, model=parallel.applied_to(settings.model))
        await (follower.follow if parallel.node_rank else run.serve)(settings)

    def report(failure: str) -> None:
        _log.error("%s", failure)
        if termination_log:
            try:
                termination_log.write_text(failure, "utf-8", "replace")
            except OSError as error:
                _log.error("cannot write the termination log: %s", error)

    configure_logging(log_level)
    run_and_exit(work(), report)


def _settings(
    model: ModelFlags, speculation: SpeculationFlags, server: ServerFlags
) -> ServerSettings:
    for flag, key in (("--api-key", server.api_key), ("--admin-api-key", server.admin_api_key)):
        if key is not None and not key.strip():
            raise _invalid(f"{flag} is empty")
    # A key that comes from a file or a Secret often ends in a newline, which no header can hold.
    api_key = server.api_key and server.api_key.strip()
    return ServerSettings(
        model=ModelSettings(
            source=model.model_path,
            served_name=server.served_model_name or model.model_path,
            engine=model.engine_config(),
            speculation=_speculation(speculation, server.config_dir),
            skip_tokenizer=server.skip_tokenizer_init,
            auto_truncate=server.allow_auto_truncate,
            watchdog_timeout=server.watchdog_timeout,
        ),
        host=server.host,
        port=server.port,
        api_key=api_key,
        admin_port=server.admin_port,
        admin_access=_signed_access(server) or (server.admin_api_key or "").strip() or api_key,
        max_queued_requests=server.max_queued_requests,
        client_timeout=server.client_timeout,
    )


def _speculation(flags: SpeculationFlags, config_dir: Path | None) -> Speculation:
    if config_dir is None:
        return flags.speculation()
    if flags != SpeculationFlags():
        raise _invalid("--config-dir takes the place of the speculation flags; give only one")
    return Speculation.from_folder(config_dir)


def _signed_access(server: ServerFlags) -> SignedAccess | None:
    key_file, audience = server.admin_public_key, server.admin_audience
    if key_file is None and audience is None:
        return None
    if key_file is None or not audience:
        raise _invalid("--admin-public-key and --admin-audience need each other")
    if server.admin_api_key:
        raise _invalid("--admin-public-key takes the place of --admin-api-key; give only one")
    if not key_file.is_file():
        raise _invalid(f"--admin-public-key: {key_file} is not a file")
    return SignedAccess(public_key_file=key_file, audience=audience)


def _invalid(problem: str) -> LoadError:
    return LoadError(Reason.INVALID_SETTINGS, problem)
