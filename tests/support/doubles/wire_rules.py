"""What DeepEP's and Mooncake's kernels have in common, over Gloo.

Where the real ones would hang or give garbage, these raise or give NaN.
"""

import torch
import torch.distributed as dist

calls = []
"""The name of each collective so far."""


def exchange(group, name, message):
    calls.append(name)
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, (name, message), group)
    assert {theirs for theirs, _ in everyone} == {name}, "the ranks are in different calls"
    return [message for _, message in everyone]


def require(tensor, dtype, *shape):
    assert (tensor.dtype, tensor.shape) == (dtype, shape), (tensor.dtype, tensor.shape, shape)
    assert tensor.is_contiguous()


def not_yet(*shape):
    return torch.full(shape, torch.nan, dtype=torch.bfloat16)


def block_bytes(limit, hidden, ranks, experts):
    assert experts % ranks == 0
    return 4 * experts * limit * (2 * hidden + 128)


class LowLatency:
    def __init__(self, group, size, hidden_sizes, max_fan):
        self._group, self._size = group, size
        self._hidden_sizes, self._max_fan = hidden_sizes, max_fan
        self.unreceived = None
        self.dirty = False

    def dispatch(self, x, experts, limit, count):
        ranks, (tokens, hidden), fan = self._group.size(), x.shape, experts.shape[1]
        require(x, torch.bfloat16, tokens, hidden)
        require(experts, torch.int64, tokens, fan)
        assert hidden in self._hidden_sizes
        assert fan <= self._max_fan
        assert tokens <= limit <= 511
        assert limit * ranks % 4 == 0
        assert block_bytes(limit, hidden, ranks, count) <= self._size
        held = count // ranks
        blocks = not_yet(held, limit * ranks, hidden)
        counts = torch.full((held,), limit * ranks, dtype=torch.int32)
        handle = {"shape": blocks.shape, "experts": experts.clone(), "sources": []}

        def receive(messages):
            counts.zero_()
            # No order of arrival is promised.
            for rank, (rows, chosen) in reversed(list(enumerate(messages))):
                local = chosen - self._group.rank() * held
                for expert in range(held):
                    tokens, places = (local == expert).nonzero().flip(0).T
                    slots = counts[expert] + torch.arange(len(tokens))
                    blocks[expert, slots] = rows[tokens]
                    counts[expert] += len(tokens)
                    handle["sources"].append((rank, expert, slots, tokens, places))

        name = f"low-latency dispatch of {limit}"
        return blocks, counts, handle, None, self._send(name, (x.clone(), experts.clone()), receive)

    def combine(self, blocks, experts, weights, handle):
        require(blocks, torch.bfloat16, *handle["shape"])
        require(experts, torch.int64, *handle["experts"].shape)
        require(weights, torch.float32, *experts.shape)
        assert torch.equal(experts, handle["experts"]), "this handle is another dispatch's"
        assert handle["sources"], "the dispatch was not received"
        sums = not_yet(len(experts), blocks.shape[2])
        parcels = [[] for _ in range(self._group.size())]
        for rank, expert, slots, tokens, places in handle["sources"]:
            parcels[rank].append((tokens.tolist(), places.tolist(), blocks[expert, slots]))

        def receive(messages):
            results = not_yet(*experts.shape, blocks.shape[2])
            for message in messages:
                for tokens, places, rows in message[self._group.rank()]:
                    results[tokens, places] = rows
            total = torch.zeros(sums.shape)
            for product in (results * weights.double()[..., None]).unbind(1):
                total = (total + product).float()  # A fused multiply-add rounds once.
            sums.copy_(total)

        return sums, None, self._send("low-latency combine", parcels, receive)

    def _send(self, name, message, receive):
        assert not self.unreceived, "this send wipes the flags of one that was not received"
        assert not self.dirty, "the buffer was not cleaned after the normal mode"

        def hook():
            assert self.unreceived is hook, "this hook was called before"
            self.unreceived = None
            receive(exchange(self._group, name, message))

        self.unreceived = hook
        return hook
