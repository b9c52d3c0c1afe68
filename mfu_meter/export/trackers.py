"""The figures that go to a Trainer's loggers, and from there to experiment trackers."""

from mfu_meter.timing.sums import Sums, ratio


def tracker_figures(recent: Sums, goodput: float | None) -> dict[str, float]:
    """Rates are one device's, over the recent window. What is unknown is left out."""
    generated = recent.generated_tokens
    # Calls that were counted generate tokens too, so this is the time of all calls, and of the gaps between them.
    seconds = recent.booked_seconds + recent.timed_seconds - recent.timed_step_seconds
    figures = {
        "mfu": recent.mfu,
        "tflops_per_second": recent.flops_per_second and recent.flops_per_second / 1e12,
        "tokens_per_second": recent.tokens_per_second,
        "samples_per_second": recent.samples_per_second,
        "generated_tokens_per_second": generated and ratio(generated, seconds),
        "goodput": goodput,
    }
    return {name: figure for name, figure in figures.items() if figure is not None}
