"""Decides when to change the policy, and says why.

The first policy comes from the calibration alone, with a band for each range of batch sizes. After
that, only the bands that saw traffic are looked at. One is replaced if the search predicts a gain
beyond a margin, or if it is slower than plain decoding. The margin grows with the doubt in the
prediction, which keeps the policy from flapping.

Each band also gets probes, as often as they can run at a cost of under 1% of the time.
"""

import math
from dataclasses import dataclass, replace

from specdecode_control.policy import PROBE_STEPS, Band, Limits, Overlap, Policy, Probes
from specdecode_control.tuning.costs import BAND_STARTS
from specdecode_control.tuning.evidence import Evidence
from specdecode_control.tuning.reasons import describe, of_change
from specdecode_control.tuning.search import Forecast, ThroughputModel

_ENOUGH_STEPS = 12
_ENOUGH_TREES = 12
_CLEAR_GAIN = 0.01
# With few samples the best of many candidates is flattered by chance.
_GAIN_BY_CHANCE = 0.3
# The further two settings' step times lie apart, the more an error in the costs matters.
_COST_DOUBT = 0.06
_PROBE_BUDGET = 0.008
# With no gain to pay for them, probes are all that is lost against plain decoding.
_PAUSED_PROBE_BUDGET = 0.005
_SHORTEST_PROBE_INTERVAL = 6 * PROBE_STEPS
_STALE_FACTOR = 2.0


@dataclass(frozen=True)
class Decision:
    policy: Policy
    reason: str | None
    """What was measured, what changed and what it should gain. None when nothing changed."""


def tune(evidence: Evidence, policy: Policy, limits: Limits, *, ran: bool = True) -> Decision:
    """`ran` is false where the policy is only a recommendation."""
    reasons: list[str] = []
    if not suits(policy, limits):
        bands = [_first_band(evidence, start, limits.ceiling) for start in BAND_STARTS]
        policy = replace(policy, bands=tuple(bands))
        source = "measured" if evidence.steps else "calibrated"
        reasons.append(f"from {source} step times, one stream starts with {describe(bands[0])}")
    else:
        by_start = {band.min_batch_size: band for band in policy.bands}
        for start, size in sorted(evidence.batch_sizes.items()):
            if change := _retune(evidence, by_start[start], size, limits.ceiling, ran):
                by_start[start], reason = change
                reasons.append(reason)
        policy = replace(policy, bands=tuple(by_start.values()))

    overlap, trial_every = limits.overlap, None
    if limits.tunes_overlap:
        overlap = evidence.overlap.choose(policy.overlap)
        trial_every = evidence.overlap.trial_every()
    if overlap != policy.overlap:
        reasons.append(_overlap_reason(evidence, policy.overlap, overlap, limits))
    elif trial_every != policy.overlap_trial_every and not reasons:
        reasons.append(
            f"overlap trials are now one step in {trial_every}"
            if trial_every
            else "overlap trials end"
        )
    policy = replace(policy, overlap=overlap, overlap_trial_every=trial_every)
    return Decision(policy, "; ".join(reasons) or None)


def suits(policy: Policy, limits: Limits) -> bool:
    """Whether this tuner made the policy, under ceilings that still hold."""
    ceiling = limits.ceiling
    return tuple(band.min_batch_size for band in policy.bands) == BAND_STARTS and all(
        band.node_prices
        and bool(band.probes) == bool(ceiling.depth)
        and all(each.fits(ceiling) for each in (band, band.probing()) if each.depth)
        for band in policy.bands
    )


def _first_band(evidence: Evidence, start: int, ceiling: Band) -> Band:
    size = evidence.batch_sizes.get(start, start + start // 2 if start > 2 else start)
    model = ThroughputModel(evidence.costs, evidence.guesses, size, ceiling)
    best = model.best()
    if best.band.depth and size == 1 and not evidence.costs.overlap_schedule:
        # The prior knows of no easy stretches. Prices cut off the levels that are not used.
        more = min(best.band.steps, ceiling.depth - best.band.steps)
        nodes = min(best.band.draft_tokens + more, ceiling.draft_tokens)
        best = model.forecast(
            model.priced(best.band.steps + more, best.band.top_k, nodes, best.rate)
        )
    return _with_probes(best, model, evidence, size, ceiling)


def _retune(
    evidence: Evidence, band: Band, size: int, ceiling: Band, ran: bool
) -> tuple[Band, str] | None:
    """A new band and the reason for it, or None if this one should stay."""
    trees = evidence.guesses.trees
    if evidence.steps[band.min_batch_size] < _ENOUGH_STEPS or (
        band.depth and trees < _ENOUGH_TREES
    ):
        return None
    model = ThroughputModel(evidence.costs, evidence.guesses, size, ceiling)
    now, best = model.forecast(band), model.best()
    margin = _CLEAR_GAIN + _GAIN_BY_CHANCE / math.sqrt(trees + 25)
    margin += _COST_DOUBT * abs(math.log(best.step_seconds / now.step_seconds))
    # Pruning hides what an oversized tree costs, but its nodes still reserve cache.
    if 2 * best.band.draft_tokens <= band.draft_tokens:
        margin = 0
    if best.score > now.score * (1 + margin) or (band.depth and now.rate < model.plain_rate):
        new = _with_probes(best, model, evidence, size, ceiling)
        return new, of_change(size, now, best, model.plain_rate, ran=ran)
    # The size stays. But the step price and the probes' interval follow the draft's cost.
    step_price = model.priced(band.steps, band.top_k, band.draft_tokens, now.rate).step_price or 0
    fresh = _with_probes(
        replace(now, band=replace(band, step_price=step_price)), model, evidence, size, ceiling
    )
    if (
        band.probes
        and fresh.probes
        and (
            _is_stale((band.step_price or 0) + 0.02, step_price + 0.02)
            or _is_stale(band.probes.every, fresh.probes.every)
        )
    ):
        return fresh, (
            f"at batch size {size}, a draft step measured {step_price:.2f} tokens' worth of time, "
            f"so probes run every {fresh.probes.every} steps"
        )
    return None


def _is_stale(old: float, new: float) -> bool:
    return not old / _STALE_FACTOR < new < old * _STALE_FACTOR


def _with_probes(
    chosen: Forecast, model: ThroughputModel, evidence: Evidence, size: int, ceiling: Band
) -> Band:
    """Adds probes of about twice the band's size, as often as their extra time fits the budget."""
    band = chosen.band
    if not ceiling.depth:
        return band
    probes = Probes(
        every=_SHORTEST_PROBE_INTERVAL,
        steps=min(max(2 * band.steps, 2), ceiling.depth),
        top_k=min(band.top_k + 1, ceiling.top_k),
        draft_tokens=min(2 * band.draft_tokens, ceiling.draft_tokens),
    )
    plain, step = model.times[0], chosen.step_seconds
    passes = 1 if evidence.costs.one_pass else probes.steps
    drafting = PROBE_STEPS * passes * evidence.costs.level(size, probes.top_k)
    if measured := evidence.costs.probes.get(band.min_batch_size):
        drafting = measured.value * plain
    usual_drafting = PROBE_STEPS * max(step - model.times[band.draft_tokens - 1], 0)
    # The step that verifies nothing gives one token, and still pays for its drafting.
    plain_step = max(plain + usual_drafting / PROBE_STEPS - 1 / chosen.rate, 0)
    large_step = max(model.times[probes.draft_tokens - 1] - model.times[band.draft_tokens - 1], 0)
    extra = max(drafting - usual_drafting, 0) + plain_step + large_step
    budget = _PROBE_BUDGET if band.depth else _PAUSED_PROBE_BUDGET
    every = max(round(extra / (budget * step)), _SHORTEST_PROBE_INTERVAL)
    return replace(band, probes=replace(probes, every=every))


def _overlap_reason(
    evidence: Evidence, old: Overlap | None, new: Overlap | None, limits: Limits
) -> str:
    setting = f"overlap from {new.min_tokens} tokens" if new else "no overlap"
    if not limits.tunes_overlap:
        return f"{setting}, as asked"
    gain = math.exp(evidence.overlap.saving(new) - evidence.overlap.saving(old))
    return f"in trial steps, {setting} was {gain:.2f} times as fast as the setting before it"
