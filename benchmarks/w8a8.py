"""`--quantization w8a8_int8`: prefill against int8 and OpenVINO, and speculation at 8 streams."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import typer

from common import DRAFT, LONG_WORKLOAD, TARGET, WORKLOAD, measured, running_server, shown
from llama_peer import converted
from openvino_peer import running_openvino
from specdecode_runtime.bench import Target, Workload, read_prompts, summarize
from specdecode_runtime.bench.summary import median_ratio
from streams import Stream, shortened

_PROMPT_TOKENS = 700
_OPENVINO_SETTINGS = {
    "OpenVINO": {},
    "OpenVINO, activations in groups of 128": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128},
}


def _reader(url: str) -> Callable[[str], float]:
    return lambda prompt: Stream(url, prompt, 1).run().prefill_rate


def _report_prefill(readers: dict[str, Callable[[str], float]], model: str) -> None:
    rates, names = {name: [] for name in readers}, list(readers)
    for number, prompt in enumerate(read_prompts(LONG_WORKLOAD)):
        text, first = shortened(prompt.text, _PROMPT_TOKENS, model), number % len(names)
        for name in names[first:] + names[:first]:
            rates[name].append(readers[name](text))
    ours = rates.pop(names[0])
    print(f"Prefill in {names[0]}: {statistics.median(ours):.0f} tokens a second")
    for name, theirs in rates.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(f"  ÷ {name}: {shown(median_ratio(ratios))}", flush=True)


def _report_decoding(targets: list[Target], streams: int, rounds: int) -> None:
    """Each wave has prompts of all categories."""
    prompts = read_prompts(WORKLOAD)
    mixed = [replace(each, category="all") for each in prompts[::2] + prompts[1::2]]
    workload = Workload(prompts=mixed, streams=streams, rounds=rounds, max_tokens=64)
    plain, tuned = summarize(measured(targets, workload)).overall.values()
    print(
        f"At {streams} streams each decodes {plain.decode_tokens_per_second:.1f} tokens a second "
        f"plainly. Self-tuned ÷ plain: decoding {shown(tuned.decode_speedup)}, whole waves "
        f"{shown(tuned.total_speedup)}, with the same text {tuned.same_text} of {tuned.runs} times."
    )


def main(model: str = TARGET, draft: str = DRAFT) -> None:
    def server(quantization: str, speculation: str = "--speculative-algorithm=NONE"):
        flags = [f"--model-path={model}", f"--quantization={quantization}", speculation]
        return running_server(flags)

    with server("w8a8_int8") as plain:
        with ExitStack() as stack:
            int8 = stack.enter_context(server("int8"))
            readers = {"w8a8_int8": _reader(plain.url), "int8": _reader(int8.url)}
            for name, properties in _OPENVINO_SETTINGS.items():
                readers[name] = stack.enter_context(
                    running_openvino(converted(model, 8), properties)
                )
            _report_prefill(readers, model)
        with server("w8a8_int8", f"--speculative-draft-model-path={draft}") as tuned:
            targets = [Target("plain", plain.url), Target("self-tuned", tuned.url)]
            _report_decoding(targets, streams=8, rounds=3)
            _report_decoding(targets, streams=1, rounds=1)


if __name__ == "__main__":
    typer.run(main)
