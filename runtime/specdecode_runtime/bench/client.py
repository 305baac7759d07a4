"""Times one streamed request against any OpenAI-compatible server."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

Json = dict[str, Any]

_TEXT_KEYS = ("content", "reasoning_content", "reasoning")
_LONGEST_ERROR = 400


class BenchError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    """With or without the closing `/v1`."""
    model: str | None = None
    """By default, the only one that the server lists."""
    api_key: str | None = field(default=None, repr=False)
    flush_path: str | None = None
    """Gets a POST before each run, for a server that drafts from earlier requests of any salt."""
    extra_body: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Joins every request, for a server whose defaults differ from the others'."""
    prepare: Callable[[], Awaitable[object]] | None = None
    """Awaited before each run, so that targets can be settings of one server."""

    @property
    def root(self) -> str:
        url = self.url if "://" in self.url else f"http://{self.url}"
        return url.rstrip("/").removesuffix("/v1")


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    prefill_seconds: float
    """From sending the request to its first token."""
    decode_seconds: float
    """From its first token to its last."""
    tokens: int
    prompt_tokens: int | None
    """None when the server gave no usage. Each chunk then counts as one token."""
    cached_tokens: int | None
    accepted_tokens: int | None


class Client:
    def __init__(self, http: httpx.AsyncClient, target: Target) -> None:
        self.target = target
        self._http = http
        self._headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        self._model = target.model

    async def find_model(self) -> str:
        if self._model is None:
            with self._naming_failures():
                response = await self._http.get(
                    f"{self.target.root}/v1/models", headers=self._headers
                )
                await self._require_success(response)
                names = [str(model["id"]) for model in response.json()["data"]]
            if len(names) != 1:
                raise self._error(f"lists the models {names[:10]}; choose one with --model")
            self._model = names[0]
        return self._model

    async def prepare(self) -> None:
        if self.target.prepare:
            await self.target.prepare()
        if path := self.target.flush_path:
            with self._naming_failures():
                url = f"{self.target.root}/{path.lstrip('/')}"
                await self._require_success(await self._http.post(url, headers=self._headers))

    async def complete(self, fields: Json) -> Reply:
        route = "chat/completions" if "messages" in fields else "completions"
        body = fields | {
            **self.target.extra_body,
            "model": self._model,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        with self._naming_failures():
            async with self._http.stream(
                "POST", f"{self.target.root}/v1/{route}", json=body, headers=self._headers
            ) as response:
                await self._require_success(response)
                return await self._read(response, sent)

    async def _read(self, response: httpx.Response, sent: float) -> Reply:
        texts: list[str] = []
        times: list[float] = []
        usage: Json = {}
        finished = False
        async for event in _events(response):
            if error := event.get("error"):
                raise self._error(f"failed in mid-stream: {str(error)[:_LONGEST_ERROR]}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                finished = finished or bool(choice.get("finish_reason"))
                if text := _text_of(choice):
                    texts.append(text)
                # Some servers send the role alone, before they have read the prompt.
                if text or finished or choice.get("token_ids"):
                    times.append(time.perf_counter())
        if not finished:
            raise self._error("ended a stream without a finish_reason")
        return Reply(
            text="".join(texts),
            prefill_seconds=times[0] - sent,
            decode_seconds=times[-1] - times[0],
            tokens=usage.get("completion_tokens", len(texts)),
            prompt_tokens=usage.get("prompt_tokens"),
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            accepted_tokens=(usage.get("completion_tokens_details") or {}).get(
                "accepted_prediction_tokens"
            ),
        )

    async def _require_success(self, response: httpx.Response) -> None:
        if not response.is_success:
            text = (await response.aread()).decode(errors="replace")[:_LONGEST_ERROR]
            status = response.status_code
            raise self._error(f"answered {response.url.path} with {status}: {text}", status)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._error(f"did not answer: {error!r}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._error(f"gave an answer that is not OpenAI's: {error!r}") from None

    def _error(self, problem: str, status: int | None = None) -> BenchError:
        return BenchError(f"{self.target.root} {problem}", status)


def _text_of(choice: Json) -> str:
    delta = choice.get("delta") or {}
    return choice.get("text") or next((delta[key] for key in _TEXT_KEYS if delta.get(key)), "")


async def _events(response: httpx.Response) -> AsyncIterator[Json]:
    """Splits bytes, since `aiter_lines` also breaks at the U+2028 that a model may write."""
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data" and value.strip() != b"[DONE]":
                yield json.loads(value)
