"""STANDALONE: drafts with a small language model that has the target's tokenizer.

It has its own embedding and head, and needs only the tokens, so it reads each prompt itself.
"""

from functools import partial

from torch import Tensor

from specdecode_control.drafts import Draft
from specdecode_runtime.checkpoint.vocabulary import require_same_tokenizer
from specdecode_runtime.core.batch import Batch
from specdecode_runtime.core.span import slot_of
from specdecode_runtime.core.tree import Tree
from specdecode_runtime.kv_cache.sizing import CacheSize
from specdecode_runtime.kv_cache.storage import KvStorage
from specdecode_runtime.models.decoder import Decoder
from specdecode_runtime.models.drafts.config import read_standalone_config
from specdecode_runtime.runner.graphs.replay import DraftPass, GraphCapture
from specdecode_runtime.runner.target import Target
from specdecode_runtime.speculative.base import Drafter, VerifiedStep
from specdecode_runtime.speculative.drafters.autoregressive import AutoregressiveDrafter
from specdecode_runtime.speculative.drafters.checkpoint import open_checkpoint
from specdecode_runtime.speculative.drafters.head import DraftHead
from specdecode_runtime.speculative.drafters.tree_builder import TreeBuilder

# The target takes a small model's favourite more often than that model's own softmax says.
_SHARPNESS = 1.5


def load(draft: Draft, target: Target, capture: GraphCapture | None) -> Drafter:
    with open_checkpoint(draft, target, capture) as checkpoint:
        config = read_standalone_config(checkpoint.folder)
        require_same_tokenizer(
            checkpoint.folder, config.vocab_size, target.folder, target.model.config.vocab_size
        )
        loader = checkpoint.loader(config)
        model = Decoder(loader, checkpoint.positions)
        head = DraftHead(loader.kernels, model.head, model.norm, sharpness=_SHARPNESS)
        cache = checkpoint.cache(config, model.attention)
        return StandaloneDrafter(model, checkpoint.cut(head, loader), cache, target, capture)


def _forward(model: Decoder, cache: KvStorage, batch: Batch) -> Tensor:
    return model.forward(batch, cache).last


class StandaloneDrafter(AutoregressiveDrafter):
    def __init__(
        self,
        model: Decoder,
        head: DraftHead,
        cache: KvStorage,
        target: Target,
        capture: GraphCapture | None,
    ) -> None:
        super().__init__(head, target.pool, model.attention.positions)
        self._model = model
        self._cache = cache
        self._record(target, capture)
        self._lacks_padding = model.config.vocab_size < target.model.config.vocab_size

    def observe(self, step: VerifiedStep) -> None:
        """Where the host may read, the draft KV of accepted nodes is kept. Elsewhere the next
        step reads those tokens again."""
        builder = self._builder
        super().observe(step)
        if not (builder and builder.frontiers and step.may_read):
            return
        size, moves = self._page_size, []
        rows = zip(*(field.tolist() for field in builder.expanded.fields), strict=True)
        for frontier, row in zip(builder.frontiers, rows, strict=True):
            request, start, pages = frontier.item.request, frontier.text_end, frontier.pages
            if request not in step.rows:  # The builder is of a step that was thrown away.
                continue
            expanded = Tree.from_row(*(field[: frontier.column] for field in row))
            _, *nodes = expanded.path_of(step.new_tokens(request)[:-1])
            for depth, node in enumerate(nodes):
                if (column := expanded.columns[node - 1]) != depth:
                    source, destination = start + column, start + depth
                    moves.append((slot_of(pages, size, source), slot_of(pages, size, destination)))
            self._excerpts.mark_read(self._excerpts[request], start + len(nodes))
        self._cache.move(moves)

    def resize(self, target: Target, capture: GraphCapture | None) -> None:
        self._cache.allocate(CacheSize(target.cache.size.tokens))
        self._record(target, capture)

    def _record(self, target: Target, capture: GraphCapture | None) -> None:
        forward, width = partial(_forward, self._model, self._cache), self._model.config.hidden_size
        self._run = DraftPass(forward, width, target, capture)

    def _pass(self, level: int, builder: TreeBuilder) -> Tensor:
        spans = [each.span() for each in builder.growing] if level else [*builder.chains.values()]
        batch = builder.build(spans)
        if self._lacks_padding:
            batch.token_ids.masked_fill_(batch.token_ids >= self._model.config.vocab_size, 0)
        return self._run(batch)
