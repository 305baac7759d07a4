"""How large a tree the engine drafts at each batch size, and when it overlaps."""

from dataclasses import dataclass
from typing import Literal

from specdecode_control._document import Document, require_range
from specdecode_control.drafts import Algorithm, Draft

MAX_TREE_NODES = 64
"""A node's ancestors are one 64-bit mask."""
MAX_STEPS = MAX_TREE_NODES - 1
MAX_TOP_K = 32
MAX_OVERLAP_TOKENS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Band(Document):
    """Bounds on every drafter's tree, from `min_batch_size` running requests up."""

    min_batch_size: int = 1
    steps: int
    """The tree's depth. Zero pauses drafting."""
    top_k: int
    """The most children of a node."""
    draft_tokens: int
    """The most nodes, counting the root."""

    def __post_init__(self) -> None:
        require_range("steps", self.steps, 0, MAX_STEPS)
        require_range("topK", self.top_k, 1, MAX_TOP_K)
        require_range("draftTokens", self.draft_tokens, 1, MAX_TREE_NODES)

    @property
    def depth(self) -> int:
        """The depth that a tree of this size can reach."""
        return min(self.steps, self.draft_tokens - 1)


@dataclass(frozen=True, kw_only=True)
class Overlap(Document):
    """When a step runs as two halves, so that one computes while the other's tokens travel."""

    min_tokens: int = 128
    """A rank with fewer tokens in a step does not split them."""
    token_distribution_threshold: float = 0.48
    """A half with a smaller share of the tokens makes the split fall inside a prompt."""

    def __post_init__(self) -> None:
        require_range("minTokens", self.min_tokens, 2, MAX_OVERLAP_TOKENS)
        require_range("tokenDistributionThreshold", self.token_distribution_threshold, 0, 0.5)


@dataclass(frozen=True, kw_only=True)
class Policy(Document):
    """The body of `PUT /policy`, and the ConfigMap's `policy.json`."""

    version: Literal[1] = 1
    bands: tuple[Band, ...]
    overlap: Overlap | None = None
    """Needs experts on several ranks."""

    def __post_init__(self) -> None:
        starts = [band.min_batch_size for band in self.bands]
        if starts[:1] != [1] or starts != sorted(set(starts)):
            raise ValueError(f"the bands' minBatchSize must start at 1 and rise, not {starts}")

    def band_for(self, batch_size: int) -> Band:
        return next(b for b in reversed(self.bands) if b.min_batch_size <= max(batch_size, 1))


NO_SPECULATION = Policy(bands=(Band(steps=0, top_k=1, draft_tokens=1),))

_DEFAULT_STEPS = {"cpu": 2, "cuda": 3}


def fixed_policy(
    draft: Draft,
    device: Literal["cpu", "cuda"],
    *,
    steps: int | None = None,
    top_k: int | None = None,
    draft_tokens: int | None = None,
) -> Policy:
    """One band for all batch sizes. A value left out is chosen so as not to cap those given."""
    if draft.algorithm is Algorithm.NONE:
        if (steps, top_k, draft_tokens) != (None, None, None):
            raise ValueError("steps, topK and draftTokens have no effect on NONE")
        return NO_SPECULATION
    if top_k is None:
        branching = draft.algorithm is Algorithm.NGRAM and draft_tokens is not None
        top_k = draft.ngram.max_breadth if branching else 1
    if steps is None:
        fills_tree = top_k == 1 or draft.algorithm is Algorithm.NGRAM
        steps = draft_tokens - 1 if draft_tokens and fills_tree else _DEFAULT_STEPS[device]
    if draft_tokens is None:
        draft_tokens = min(steps * top_k + 1, MAX_TREE_NODES)
    require_range("draftTokens", draft_tokens, 1, MAX_TREE_NODES)
    return Policy(bands=(Band(steps=steps, top_k=top_k, draft_tokens=draft_tokens),))
