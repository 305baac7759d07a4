"""Shares a GPU's free memory between the target's cache and the drafts that are loaded.

A draft takes a fixed amount, for its weights and graphs, and an amount for each of the cache's
slots, since its KV and features use the target's slot numbers. So, for a model with one kind of KV:

    tokens = (free - the drafts' fixed bytes) / (the target's and the drafts' bytes a token)

A draft's amounts come from its config, so they are known before any of its weights are read.
"""

import logging
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

from specdecode_control.drafts import Draft
from specdecode_control.failures import as_load_error
from specdecode_runtime.checkpoint.draft_layout import Kind
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.distributed.groups import Ranks
from specdecode_runtime.kv_cache.sizing import CacheCosts, CacheSize
from specdecode_runtime.layers.config import ModelConfig
from specdecode_runtime.models.footprint import ITEM_BYTES, draft_footprint
from specdecode_runtime.models.preflight import check_configs
from specdecode_runtime.runner.memory import free_on_a_gpu, graph_bytes

_log = logging.getLogger(__name__)


class DraftMemory(NamedTuple):
    """In bytes, on one rank."""

    fixed: int = 0
    token: int = 0


@dataclass(frozen=True)
class CacheBudget:
    config: EngineConfig
    costs: CacheCosts
    context: int
    free: int

    @classmethod
    def measure(
        cls, config: EngineConfig, model: ModelConfig, ranks: Ranks, context: int, costs: CacheCosts
    ) -> Self | None:
        """None where the cache keeps one size: on a CPU, and where the user has chosen it."""
        free = None if config.max_total_tokens else free_on_a_gpu(config, model, ranks)
        return (
            None
            if free is None
            else cls(config, costs, context, int(free * config.gpu_memory_share))
        )

    def size_beside(self, drafts: Collection[DraftMemory]) -> CacheSize:
        """What this rank can afford."""
        config, most = self.config, sys.maxsize
        if not self.costs.token:  # No layer keeps every token, so memory does not bound them.
            most = config.max_running_requests * (self.context + config.page_size)
        left = self.free - sum(each.fixed for each in drafts)
        return self.costs.size_within(config, left, most, sum(each.token for each in drafts))

    def first_size(self) -> CacheSize:
        """With room for the first drafts, so that loading them does not resize the cache.

        A draft that cannot be read or cannot fit gets none. Its load will fail with the cause.
        """
        try:
            size = self.size_beside([self.memory_of(each) for each in self.config.first_drafts])
        except Exception as error:
            _log.warning(
                "the KV cache leaves no room for the first draft: %s", as_load_error(error)
            )
            return self.size_beside(())
        least = (self.config.context_length or 2) + self.config.page_size
        return size if size.tokens >= least else self.size_beside(())

    def longest_context(self, tokens_without_drafts: int) -> int:
        """The cache never shrinks below the context, which clients have been told. So one that the
        user did not choose leaves half of the memory within a later draft's reach."""
        if self.config.context_length or not self.costs.token:
            return self.context
        return min(self.context, max(tokens_without_drafts // 2, self.config.page_size))

    def memory_of(self, draft: Draft) -> DraftMemory:
        """It downloads the draft's configs if they are not local. Raises LoadError."""
        if not draft.algorithm.needs_model:
            return DraftMemory()
        target, configs = check_configs(self.config.folder, self.config, [draft])
        if not (found := configs.get(draft)):  # A drafter with a layout of its own.
            return DraftMemory()
        footprint = draft_footprint(self.config, target, draft, found)
        width = found.config.hidden_size
        itemsize = ITEM_BYTES[target.float_type(self.config.dtype)]
        fixed = footprint.weights.total() + graph_bytes(self.config, found.config)
        is_head = found.kind is not Kind.STANDALONE
        # Only its tensors tell whether a head can borrow the target's embedding, and a token map
        # makes a second output matrix.
        if draft.token_map or (is_head and found.kind is not Kind.MTP):
            fixed += target.vocab_size * width * itemsize
        features = width * itemsize * is_head
        return DraftMemory(fixed, footprint.cache.token + features)
