"""Judges the trials of `steptime try`: the speed-up, its interval, and whether results agree."""

from __future__ import annotations

import itertools
import math
from statistics import NormalDist, fmean, pstdev

from otel_steptime.cli.try_messages import DataCheck, Result
from otel_steptime.report.speedup import PROCESS_SPREAD, Speedup

# We look at the intervals again after each trial, so each must be surer than the usual 95%.
_CONFIDENCE = 0.99
_PRIOR_WEIGHT = 3  # the usual spread of processes counts as this many trials, beside the real ones
_CLOSE = 0.02  # of the mean loss
_MORE_REPEATS = 0.1  # of the samples


def seconds_per_step(result: Result) -> float:
    """Return the loop's time per step, with a share of an epoch's start if the trial had none."""
    step_s, loader = result.seconds / result.steps, result.loader
    if loader and loader.batches and not result.epoch_starts and not loader.persistent:
        step_s += loader.first_wait_s / loader.batches
    return step_s


def log_cost(result: Result, baseline: Result) -> float:
    """Return the logarithm of the time for the work of one of the baseline's steps."""
    samples = [each.work.get("samples") for each in (result, baseline)]
    scale = samples[1] / samples[0] if samples[0] and samples[1] else 1
    return math.log(max(1e-9, seconds_per_step(result) * (1 if _is_near(scale, 1) else scale)))


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=0.1)


def speedup(own: list[float], baseline: list[float], all_arms: list[list[float]]) -> Speedup:
    """Return a t interval from the log costs of whole processes, pooling the spread of all arms.

    One process can be steadily slower than its twin, so the steps within one tell nothing of this.
    """
    squares = sum(len(arm) * pstdev(arm) ** 2 for arm in all_arms if arm)
    freedom = sum(len(arm) - 1 for arm in all_arms if arm) + _PRIOR_WEIGHT
    variance = (squares + _PRIOR_WEIGHT * PROCESS_SPREAD**2) / freedom
    margin = _t_quantile(freedom) * math.sqrt(variance * (1 / len(own) + 1 / len(baseline)))
    return Speedup.around(fmean(baseline) - fmean(own), margin)


def _t_quantile(freedom: int) -> float:
    """Return Student's t by the Cornish-Fisher series, good to 3% from three degrees of freedom."""
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def compare_losses(result: Result, baselines: list[Result]) -> str:
    """Returns "identical", "close", "different" or "unknown".

    Close means that the mean losses are within 2%, or within three times what either the baseline's
    own trials or the noise from batch to batch would explain.
    """
    count = min(len(each.losses) for each in (result, *baselines))
    samples = [each.work.get("samples", 0) for each in (result, baselines[0])]
    if count < 3 or not _is_near(*samples):
        return "unknown"
    if any(result.losses[:count] == each.losses[:count] for each in baselines):
        return "identical"
    own, *usual = ([float(x) for x in each.losses[:count]] for each in (result, *baselines))
    if not all(math.isfinite(loss) for losses in usual for loss in losses):
        return "unknown"
    if not all(map(math.isfinite, own)):
        return "different"
    means = list(map(fmean, usual))
    # A median, since a loss that falls fast in its first steps is no noise.
    jumps = sorted(abs(b - a) for a, b in itertools.pairwise(usual[0]))
    noise = 1.5 * jumps[len(jumps) // 2] / math.sqrt(count)
    allowed = max(_CLOSE * abs(fmean(means)), 3 * noise, 3 * (max(means) - min(means)))
    return "close" if abs(fmean(own) - fmean(means)) <= allowed else "different"


def change_in_data(result: Result, baseline: Result) -> str | None:
    """Say how the samples differ in a way that another random order does not explain, if at all."""
    sizes = [each.loader.samples if each.loader else None for each in (result, baseline)]
    if sizes[0] and sizes[1] and sizes[0] != sizes[1]:
        return f"an epoch has {sizes[0]:,} samples, and not {sizes[1]:,}"
    if result.data is None or baseline.data is None:
        return None
    return _change_in_samples(result.data, baseline.data)


def _change_in_samples(own: DataCheck, usual: DataCheck) -> str | None:
    if own.repeated_share > usual.repeated_share + _MORE_REPEATS:
        return f"{own.repeated_share:.0%} of an epoch's samples are repeats"
    if own.repeats_epochs and usual.repeats_epochs is False:
        return "the second epoch repeats the first"
    if usual.is_random and own.is_random is False:
        return "its random augmentation no longer varies between epochs"
    if own.has_stale_workers and not usual.has_stale_workers:
        return "the workers miss a change of the dataset between epochs"
    return None
