"""One tree from the n-gram drafter and a draft model, ranked by calibrated probabilities."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from specdecode_control.policy import Band
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.speculative.calibration import Calibration, Estimate
from specdecode_runtime.speculative.drafter import Drafter, Kept
from specdecode_runtime.speculative.tree import NO_TREE, Tree

# The model rests when the n-gram tree alone promises this share of a step's possible tokens.
_CONFIDENT_SHARE = 0.9
_TINY = 1e-12


class _Union:
    """Every path of some trees, once."""

    def __init__(self, work: Work, trees: Sequence[Tree], calibration: Calibration) -> None:
        self._start = work.end
        self._children: list[dict[int, int]] = [{}]
        tokens: list[int] = []
        parents: list[int] = []
        claims = [[0.0] * len(trees)]
        for source, tree in enumerate(trees):
            ours, reach = [0], [1.0, *tree.probabilities]
            for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True), 1):
                child = self._children[ours[parent]].setdefault(token, len(claims))
                if child == len(claims):
                    self._children.append({})
                    tokens.append(token)
                    parents.append(ours[parent])
                    claims.append([0.0] * len(trees))
                claims[child][source] = max(reach[node] / max(reach[parent], _TINY), _TINY)
                ours.append(child)

        sampled = work.request.job.sampling.temperature > 0
        self._estimates: dict[int, Estimate] = {}
        reach = [1.0] * len(claims)
        for node, children in enumerate(self._children):
            if children:
                siblings = [claims[child] for child in children.values()]
                estimate = self._estimates[node] = calibration.estimate(siblings, sampled)
                for child, share in zip(children.values(), estimate.probabilities, strict=True):
                    reach[child] = reach[node] * share
        self.tree = Tree(tokens, parents, reach[1:])

    def learn(self, text: Sequence[int]) -> None:
        """The text judges every child along its path, also those that were not verified."""
        node = 0
        for token in text[self._start :]:
            if not (children := self._children[node]):
                return
            self._estimates[node].learn(list(children).index(token) if token in children else None)
            if token not in children:
                return
            node = children[token]


class MergedDrafter(Drafter):
    def __init__(self, ngram: Drafter, model: Drafter) -> None:
        self.taps = model.taps
        self._ngram = ngram
        self._model = model
        self._calibration = Calibration(sources=2)
        self._unions: list[tuple[Request, _Union]] = []

    def propose(self, plan: Sequence[Work], band: Band) -> list[Tree]:
        matches = dict(zip(plan, self._ngram.propose(plan, band), strict=True))
        unions = {work: self._unite(work, matches[work], NO_TREE) for work in plan}
        unsure = [work for work in plan if not _is_confident(unions[work].tree, work)]
        for work, guesses in zip(unsure, self._model.propose(unsure, band), strict=True):
            if len(guesses):
                unions[work] = self._unite(work, matches[work], guesses)
        return [unions[work].tree.best(band.draft_tokens - 1) for work in plan]

    def replays(self, plan: Sequence[Work]) -> list[Work]:
        return self._model.replays(plan)

    def observe(self, kept: Sequence[Kept], taps: Mapping[int, Tensor]) -> None:
        for request, union in self._unions:
            union.learn(request.tokens)
        self._unions = []
        self._ngram.observe(kept, taps)
        self._model.observe(kept, taps)

    def release(self, request: Request, *, finished: bool) -> None:
        self._ngram.release(request, finished=finished)
        self._model.release(request, finished=finished)

    def flush(self) -> None:
        self._ngram.flush()
        self._model.flush()

    def _unite(self, work: Work, matches: Tree, guesses: Tree) -> _Union:
        union = _Union(work, [matches, guesses], self._calibration)
        self._unions.append((work.request, union))
        return union


def _is_confident(tree: Tree, work: Work) -> bool:
    expected_tokens = 1 + sum(tree.probabilities)
    return work.depth > 0 and expected_tokens >= _CONFIDENT_SHARE * (1 + work.depth)
