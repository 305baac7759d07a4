"""What a long prompt does to a stream that is decoding, and to short requests that follow it."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise

import typer

from common import DRAFT, LONG_WORKLOAD, TARGET, WORKLOAD, running_server
from specdecode_runtime.bench import read_prompts
from streams import Stream

_USUAL_STEPS = 40
_STEPS_BETWEEN_SHORT_REQUESTS = 9


def _measure(flags: list[str]) -> None:
    short_prompts = cycle(each.text for each in read_prompts(WORKLOAD) if each.category == "chat")
    with running_server(flags) as server, ThreadPoolExecutor() as threads:
        stream = Stream(server.url, "Tell a very long story about a lighthouse.", 4000)
        streaming = threads.submit(stream.run, ignore_eos=True)

        def wait(steps: int) -> None:
            count = len(stream.arrivals) + steps
            while len(stream.arrivals) < count:
                if streaming.done():
                    raise SystemExit(f"the stream ended too soon: {streaming.exception()}")
                time.sleep(0.01)

        wait(_USUAL_STEPS)
        long, shorts = Stream(server.url, read_prompts(LONG_WORKLOAD)[0].text, 1), []
        reading = threads.submit(long.run)
        wait(_STEPS_BETWEEN_SHORT_REQUESTS)
        while not reading.done():
            shorts.append(Stream(server.url, next(short_prompts), 2).run())
            wait(_STEPS_BETWEEN_SHORT_REQUESTS)
        stream.is_wanted = False

    [ended], steps = reading.result().arrivals, list(pairwise(stream.arrivals))
    usual = statistics.median(after - before for before, after in steps if after < long.sent)
    gaps = [after - before for before, after in steps if long.sent < after and before < ended]
    # A step counts if it began after the request was sent, and before its first token came.
    waits = [
        sum(each.sent < before and before + usual / 2 < each.arrivals[0] for before, _ in steps)
        for each in shorts
        if each.arrivals[0] < ended
    ]
    print(
        f"{flags[0]}: {long.prompt_tokens} tokens took {long.seconds:.1f} s. The usual gap "
        f"is {1000 * usual:.0f} ms; meanwhile its median was {statistics.median(gaps) / usual:.1f} "
        f"times that, and its longest {max(gaps) / usual:.1f}. Requests of "
        f"{statistics.median(each.prompt_tokens for each in shorts):.0f} tokens got their first "
        f"token in their step {sorted(waits)}, after a median of "
        f"{statistics.median(each.first_token_seconds for each in shorts):.2f} s."
    )


def main(model: str = TARGET, draft: str = DRAFT) -> None:
    _measure([f"--model-path={draft}"])
    _measure([f"--model-path={model}", f"--speculative-draft-model-path={draft}"])


if __name__ == "__main__":
    typer.run(main)
