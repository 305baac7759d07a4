"""`spec.speculation`. Its rules refuse whatever `specdecode_control` would."""

from typing import Annotated, Literal

from pydantic import Field

from specdecode_control import drafts, policy
from specdecode_control.drafts import Algorithm, Draft, NgramSettings
from specdecode_operator._api import sources
from specdecode_operator._api.schema import ApiModel, Rule

_NGRAM = NgramSettings()


class DraftModel(ApiModel):
    source: sources.Source
    """hf://org/name[@revision], pvc://claim/path or file:///path/in/container. The model must
    have the target's tokenizer."""
    quantization: Literal["auto", "none", "int8"] = "auto"
    """How the draft's weights are held. auto is int8 on a CPU and none on a GPU."""


class Ngram(ApiModel):
    min_match_window: int = Field(_NGRAM.min_match_window, ge=1, le=drafts.MAX_MATCH_WINDOW)
    """The fewest recent tokens that must match earlier text."""
    max_match_window: int = Field(_NGRAM.max_match_window, ge=1, le=drafts.MAX_MATCH_WINDOW)
    """The most recent tokens that are matched."""
    min_breadth: int = Field(_NGRAM.min_breadth, ge=1, le=drafts.MAX_BREADTH)
    """Children that a node may have after the longest match."""
    max_breadth: int = Field(_NGRAM.max_breadth, ge=1, le=drafts.MAX_BREADTH)
    """Children that a node may have after the shortest match."""
    branch_length: int = Field(_NGRAM.branch_length, ge=1, le=drafts.MAX_BRANCH_LENGTH)
    """The most tokens drafted along one branch."""
    capacity: int = Field(
        _NGRAM.capacity, ge=drafts.MIN_NGRAM_CAPACITY, le=drafts.MAX_NGRAM_CAPACITY
    )
    """Tokens of earlier outputs that are kept. The oldest go first."""
    scope: Literal["shared", "request"] = _NGRAM.scope
    """With request, a request drafts from its own text alone."""


def _at_most(low: str, high: str) -> Rule:
    return Rule(f"self.{low} <= self.{high}", f"{low} must not exceed {high}", f".{low}")


def _one_of(value: str, algorithms: list[Algorithm]) -> str:
    return f"{value}.upperAscii() in {[algorithm.value for algorithm in algorithms]}"


class Speculation(ApiModel):
    algorithm: Annotated[
        str,
        Field(max_length=32),
        Rule(_one_of("self", list(Algorithm)), f"algorithm must be one of {', '.join(Algorithm)}"),
    ] = Algorithm.NGRAM.value
    """NONE, NGRAM (drafts from earlier text) or STANDALONE (drafts with a small model), in any
    letter case."""
    draft: DraftModel | None = None
    """The draft model of STANDALONE."""
    ngram: (
        Annotated[
            Ngram,
            _at_most("minMatchWindow", "maxMatchWindow"),
            _at_most("minBreadth", "maxBreadth"),
        ]
        | None
    ) = None
    """The settings of NGRAM."""
    steps: int | None = Field(None, ge=0, le=policy.MAX_STEPS)
    """The draft tree's depth; 0 pauses drafting. With none of steps, topK and draftTokens, the
    tree is a chain of 2 steps on a CPU and 3 on a GPU."""
    top_k: int | None = Field(None, ge=1, le=policy.MAX_TOP_K)
    """The most children of a node."""
    draft_tokens: int | None = Field(None, ge=1, le=policy.MAX_TREE_NODES)
    """The most nodes of the tree, counting the root."""

    def to_draft(self) -> Draft:
        return Draft(
            algorithm=Algorithm(self.algorithm.upper()),
            source=sources.in_pod(self.draft.source) if self.draft else None,
            quantization=self.draft.quantization if self.draft else "auto",
            ngram=NgramSettings(**self.ngram.model_dump()) if self.ngram else _NGRAM,
        )


_WITH_MODEL = [algorithm for algorithm in Algorithm if algorithm.needs_model]
_WITHOUT_MODEL = [algorithm for algorithm in Algorithm if not algorithm.needs_model]

CheckedSpeculation = Annotated[
    Speculation,
    Rule(
        f"has(self.draft) || !({_one_of('self.algorithm', _WITH_MODEL)})",
        f"draft.source is required when algorithm is {' or '.join(_WITH_MODEL)}",
        ".draft",
    ),
    Rule(
        f"!has(self.draft) || !({_one_of('self.algorithm', _WITHOUT_MODEL)})",
        f"draft has no effect unless algorithm is {' or '.join(_WITH_MODEL)}",
        ".draft",
    ),
    Rule(
        f"!has(self.ngram) || {_one_of('self.algorithm', [Algorithm.NGRAM])}",
        "ngram has no effect unless algorithm is NGRAM",
        ".ngram",
    ),
    Rule(
        "!(has(self.steps) || has(self.topK) || has(self.draftTokens))"
        f" || !({_one_of('self.algorithm', [Algorithm.NONE])})",
        "steps, topK and draftTokens have no effect when algorithm is NONE",
    ),
]
