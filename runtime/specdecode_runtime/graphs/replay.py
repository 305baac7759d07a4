"""One model's pass, as a graph for each bucket."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specdecode_runtime.engine.batch import Batch
from specdecode_runtime.engine.target import Target
from specdecode_runtime.graphs.buckets import Bucket, buckets
from specdecode_runtime.graphs.buffers import Buffers
from specdecode_runtime.graphs.recorder import Recorder, Work

Forward = Callable[[Sequence[Batch]], Sequence[Sequence[Tensor]]]
"""Gives each micro-batch's states, as a fixed number of [tokens, width] planes."""


@dataclass(frozen=True)
class Recording:
    """How an engine records its passes."""

    recorder: Recorder
    max_sequences: int


class Graphs:
    """All are recorded at once, so that no step waits for one."""

    def __init__(
        self,
        recording: Recording,
        target: Target,
        forward: Forward,
        shape: tuple[int, int],
        most_halves: int = 1,
    ) -> None:
        """`shape` is the count of planes and their width."""
        self._shape = planes, width = shape
        self._buckets = [
            bucket
            for halves in range(1, most_halves + 1)
            for bucket in buckets(recording.max_sequences, halves)
        ]
        tokens = max(bucket.halves * bucket.tokens for bucket in self._buckets)
        sequences = max(bucket.sequences for bucket in self._buckets)
        self._inputs = [Buffers(target, tokens, sequences) for _ in range(most_halves)]
        self._outputs = torch.empty(planes * tokens * width, device=target.ranks.device)

        largest_first = sorted(self._buckets, key=lambda b: b.halves * b.tokens, reverse=True)

        def works() -> Iterator[Work]:
            for bucket in largest_first:
                self._fill([None] * bucket.halves, bucket)
                batches = [buffers.view(bucket) for buffers in self._inputs[: bucket.halves]]
                yield partial(_run, forward, batches, self._results(bucket))

        replays = recording.recorder(works())
        self._replays = dict(zip(largest_first, replays, strict=True))

    def bucket_for(self, halves: int, tokens: int, sequences: int) -> Bucket | None:
        """The smallest that holds a pass, if any does."""
        first = bisect_left(self._buckets, (halves, tokens, 0))
        larger = self._buckets[first:]
        return next((b for b in larger if b.halves == halves and b.sequences >= sequences), None)

    def replay(self, batches: Sequence[Batch], bucket: Bucket) -> list[Tensor]:
        """For each batch, [planes, tokens, width]. They are good until the next replay."""
        self._fill(batches, bucket)
        self._replays[bucket]()
        results = zip(batches, self._results(bucket), strict=True)
        return [planes[:, : len(batch.token_ids)] for batch, planes in results]

    def _fill(self, batches: Sequence[Batch | None], bucket: Bucket) -> None:
        for buffers, batch in zip(self._inputs[: bucket.halves], batches, strict=True):
            buffers.fill(batch, bucket)

    def _results(self, bucket: Bucket) -> Tensor:
        shape = torch.Size([bucket.halves, self._shape[0], bucket.tokens, self._shape[1]])
        return self._outputs[: shape.numel()].view(shape)


def _run(forward: Forward, batches: Sequence[Batch], results: Tensor) -> None:
    for planes, result in zip(forward(batches), results, strict=True):
        torch.stack(list(planes), out=result)


class DraftPass:
    """A draft network's pass: from a graph where there is one that fits, and else as it is."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        width: int,
        target: Target,
        recording: Recording | None,
    ) -> None:
        self._forward = forward
        self._graphs = None
        if recording:
            self._graphs = Graphs(recording, target, lambda b: [[forward(b[0])]], (1, width))
        elif target.ranks.device.type == "cuda" and target.ranks.tensor.size == 1:
            # Compiles the draft's kernels here, and not in its first step.
            buffers, bucket = Buffers(target, 1, 1), Bucket(1, 1, 1)
            buffers.fill(None, bucket)
            forward(buffers.view(bucket))

    def __call__(self, batch: Batch) -> Tensor:
        """The states of the batch's output rows."""
        graphs, layout = self._graphs, batch.layout
        if graphs and (bucket := graphs.bucket_for(1, len(layout.slots), len(layout.kv_lengths))):
            states = graphs.replay([batch], bucket)[0][0]
        else:
            states = self._forward(batch)
        return states.index_select(0, batch.output_rows)
