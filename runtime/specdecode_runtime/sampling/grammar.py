"""Structured output: llguidance masks that follow the draft tree."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from specdecode_runtime.speculative.tree import NO_TREE, Tree

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class GrammarError(Exception):
    pass


class Grammars:
    """Reads the tokenizer when the first grammar arrives, which many servers never see."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._file = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._eos = list(eos_token_ids)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._file.read_text("utf-8"), self._vocab_size, self._eos or None)
        except (OSError, ValueError) as error:
            raise GrammarError(f"structured output needs a tokenizer.json: {error}") from error

    def compile(self, source: str) -> "Grammar":
        return Grammar(self._tokenizer, source)


class Grammar:
    def __init__(self, tokenizer: "LLTokenizer", source: str) -> None:
        from specdecode_runtime.sampling.matchers import new_matcher

        self.end_tokens = frozenset(tokenizer.eos_tokens)
        self._new_matcher = partial(new_matcher, tokenizer, source)
        self._matcher = self._new_matcher()
        self._committed: list[int] = []
        self._masks: list[bytes] = []
        if self._matcher.is_error():
            raise GrammarError(self.error)

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        # The later lines quote the output so far, which must stay out of logs.
        return "the grammar failed: " + self._matcher.get_error().partition("\n")[0]

    def commit(self, tokens: Sequence[int]) -> None:
        self._committed += tokens
        self._matcher.consume_tokens(list(tokens))

    def prune(self, tree: Tree) -> Tree:
        """Drops the nodes that the grammar forbids, and keeps a mask for each of the rest."""
        masks: dict[int, bytes] = {}
        self._visit(tree, 0, masks)
        if len(tree) and self._matcher.is_error():
            # A guess can run into llguidance's work limits. That must not fail the request.
            self._matcher = self._new_matcher()
            self._matcher.consume_tokens(self._committed)
            return self.prune(NO_TREE)
        nodes = sorted(masks)
        self._masks = [masks[node] for node in nodes]
        return tree.only(nodes[1:])

    def apply(self, logits: Tensor) -> None:
        """`logits` has a row for each node of the tree that `prune` last returned."""
        words = np.frombuffer(b"".join(self._masks), np.uint8).reshape(len(logits), -1)
        forbidden = np.unpackbits(~words, axis=1, count=logits.shape[1], bitorder="little")
        logits.masked_fill_(torch.from_numpy(forbidden.view(bool)).to(logits.device), -torch.inf)

    def _visit(self, tree: Tree, node: int, masks: dict[int, bytes]) -> None:
        mask = masks[node] = self._matcher.compute_bitmask()
        for child in tree.children(node):
            token = tree.tokens[child - 1]
            if mask[token // 8] >> token % 8 & 1 and token not in self.end_tokens:
                self._matcher.consume_token(token)
                self._visit(tree, child, masks)
                self._matcher.rollback(1)
