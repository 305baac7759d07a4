"""Stands in for Mooncake 0.3.14's `Buffer`, in the ways of calling it that are used here."""

from types import SimpleNamespace

import torch
from wire_rules import LowLatency, block_bytes, exchange, require


class Buffer:
    has_fast_path = True
    _made = False

    def __init__(self, group, num_ep_buffer_bytes):
        assert not Buffer._made, "a process may have only one"
        Buffer._made = True
        self._ranks, self._handles = group.size(), []
        hidden_sizes = range(256, 8193, 256)
        self._low_latency = LowLatency(group, num_ep_buffer_bytes, hidden_sizes, max_fan=11)
        self.runtime = SimpleNamespace(use_fast_path=lambda: self.has_fast_path)
        exchange(group, "connect", None)

    get_ep_buffer_size_hint = staticmethod(block_bytes)

    def dispatch(
        self,
        x,
        topk_idx,
        active_ranks,
        num_max_dispatch_tokens_per_rank,
        num_experts,
        timeout_us,
        *,
        use_fp8=True,
        return_recv_hook=False,
    ):
        self._require_all_ranks(active_ranks, timeout_us)
        assert (use_fp8, return_recv_hook) == (False, True)
        limit = num_max_dispatch_tokens_per_rank
        results = self._low_latency.dispatch(x, topk_idx, limit, num_experts)
        self._handles = [*self._handles[-7:], results[2]]
        return results

    def combine(
        self, x, topk_idx, topk_weights, active_ranks, timeout_us, handle, *, return_recv_hook=False
    ):
        self._require_all_ranks(active_ranks, timeout_us)
        assert return_recv_hook
        assert any(handle is each for each in self._handles), "only the last 8 handles are kept"
        return self._low_latency.combine(x, topk_idx, topk_weights, handle)

    def _require_all_ranks(self, active_ranks, timeout_us):
        require(active_ranks, torch.int32, self._ranks)
        assert active_ranks.all()
        assert timeout_us == -1, "a slow rank's experts would be left out of the sums"
