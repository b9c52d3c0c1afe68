"""The answer of `explain`, as text of at most 80 columns."""

import re
from collections.abc import Mapping
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from mfu_meter.base.breakdown import Profile
from mfu_meter.base.quantities import format_percent, format_seconds, format_si
from mfu_meter.base.text import printable
from mfu_meter.explain.traces.analysis import Analysis
from mfu_meter.explain.traces.matmuls import Matmul
from mfu_meter.explain.traces.names import short_name
from mfu_meter.explain.traces.ranks import slowest_of
from mfu_meter.report.text import wrapped

# So that one trace takes about a screen. The JSON has more.
_SHOWN_KERNELS = _SHOWN_MATMULS = 5
_SHOWN_RANKS = 16
_RANK_COLUMNS = 17
_LABEL_COLUMNS = 24
_BAR_COLUMNS = 30
_KERNEL_COLUMNS = 46
_SHAPE_COLUMNS = 31


def explanation_text(analyses: Mapping[Path, Analysis]) -> str:
    """Of several traces, a row for each, and then one in full: the slowest rank's, or else the first."""
    path = next(iter(analyses))
    sections = []
    if len(analyses) > 1:
        rank, reason = slowest_of(list(analyses.values()))
        if rank is not None:
            path = next(each for each, analysis in analyses.items() if analysis.rank == rank)
        claim = "No rank is named the slowest" if rank is None else f"Rank {rank} is the slowest"
        sections += [_ranks(analyses, path), wrapped("", f"{claim}: {reason}.")]
    analysis = analyses[path]
    sections += [
        _heading(path, analysis),
        *(wrapped("Note: ", note) for note in analysis.notes),
        _times(analysis.profile),
        _kinds(analysis.profile),
        _top_kernels(analysis),
        _matmuls(analysis),
        wrapped("Verdict: ", f"{analysis.verdict.name}. {analysis.verdict.evidence}")
        + wrapped("   Next: ", analysis.verdict.action),
    ]
    return "\n\n".join("\n".join(line.rstrip() for line in lines) for lines in sections if lines)


def _ranks(analyses: Mapping[Path, Analysis], chosen: Path) -> list[str]:
    lines = [
        f"{'':{_RANK_COLUMNS + 18}}{'exposed':>8}{'exposed':>8}",
        f"{'Rank':<{_RANK_COLUMNS}}{'length':>10}{'compute':>8}{'comm':>8}{'copies':>8}{'idle':>8}  verdict",
    ]
    shown = dict.fromkeys([*list(analyses)[:_SHOWN_RANKS], chosen])
    are_ranks = len({each.rank for each in analyses.values()} - {None}) == len(analyses)
    for path in shown:
        profile = analyses[path].profile
        label = _fitted(str(analyses[path].rank) if are_ranks else _stem(path), _RANK_COLUMNS)
        shares = (format_percent(part / profile.total_seconds) for part in _parts(profile).values())
        figures = f"{_time(profile.total_seconds):>10}{''.join(f'{share:>8}' for share in shares)}"
        lines.append(f"{label}{figures}  {profile.verdict}")
    return lines + _more(len(analyses) - len(shown))


def _stem(path: Path) -> str:
    """The end of the name, which is where the files of one job differ."""
    stem = re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?$", "", path.name)
    return stem if len(stem) <= _RANK_COLUMNS else f"...{stem[3 - _RANK_COLUMNS :]}"


def _heading(path: Path, analysis: Analysis) -> list[str]:
    steps = analysis.profile.steps
    facts = [analysis.device_name or "an unnamed device"]
    if analysis.rank is not None:
        facts.append(f"rank {analysis.rank}" + (f" of {analysis.world_size}" if analysis.world_size else ""))
    if steps:
        facts.append(f"{steps} step{'s' * (steps > 1)}")
    return wrapped("", path.name) + wrapped(
        "", f"{_time(analysis.profile.total_seconds)} on {', '.join(facts)}"
    )


def _parts(profile: Profile) -> dict[str, float]:
    return {
        "compute": profile.compute_seconds,
        "exposed communication": profile.exposed_communication_seconds,
        "exposed copies": profile.exposed_copy_seconds,
        "idle": profile.idle_seconds,
    }


def _times(profile: Profile) -> list[str]:
    lines = _bars("Where the time went", _parts(profile))
    if profile.communication_seconds:
        hidden = max(1 - profile.exposed_communication_seconds / profile.communication_seconds, 0)
        lines.append(
            f"  Compute hides {hidden:.0%} of {_time(profile.communication_seconds)} of communication."
        )
    return lines


def _kinds(profile: Profile) -> list[str]:
    if not any(profile.kernel_seconds.values()):
        return []
    return _bars("Kernels by kind" if profile.has_device else "Ops by kind", profile.kernel_seconds)


def _bars(title: str, parts: Mapping[str, float]) -> list[str]:
    lines = [f"{title:<{_LABEL_COLUMNS}}{'share':>8}{'time':>10}"]
    for label, seconds in parts.items():
        share = seconds / sum(parts.values())
        bar = "█" * round(share * _BAR_COLUMNS)
        lines.append(f"  {label:<{_LABEL_COLUMNS - 2}}{format_percent(share):>8}{_time(seconds):>10}  {bar}")
    return lines


def _top_kernels(analysis: Analysis) -> list[str]:
    title = "Top kernels" if analysis.profile.has_device else "Top ops, by self time"
    lines = [f"{title:<{_KERNEL_COLUMNS + 2}}{'kind':>14}{'calls':>8}{'time':>10}"]
    for name, kind, calls, seconds, op in analysis.top_kernels[:_SHOWN_KERNELS]:
        # Most of torch's own kernels are called `elementwise_kernel`, and only the op tells them apart.
        lead = f"{op.removeprefix('aten::')}: " if op and op.startswith("aten::") else ""
        label = _fitted(lead + short_name(name), _KERNEL_COLUMNS)
        lines.append(f"  {label}{kind:>14}{calls:>8}{_time(seconds):>10}")
    return lines


def _matmuls(analysis: Analysis) -> list[str]:
    matmuls, shown = analysis.matmuls, analysis.matmuls[:_SHOWN_MATMULS]
    all_seconds = analysis.profile.kernel_seconds["matmul"]
    why_unknown = "Shapes need record_shapes=True, and convolutions and replayed graphs have none."
    if not matmuls:
        return (
            wrapped("", f"No matmul has a shape to set against the roofline. {why_unknown}")
            if all_seconds
            else []
        )
    title = f"{'Matmuls, m x k x n':<{_SHAPE_COLUMNS + 2}}{'':5}{'calls':>7}{'time':>10}{'FLOP/s':>9}"
    has_roofline = any(matmul.bound_by for matmul in shown)
    lines = [
        title + f"{'of roofline':>16}" * has_roofline,
        *map(_matmul, shown),
        *_more(len(matmuls) - len(shown)),
    ]
    seconds = sum(matmul.seconds for matmul in matmuls)
    if seconds < 0.995 * all_seconds:  # more would print as 100%
        lines += wrapped(
            "  ", f"Shapes are known for {format_percent(seconds / all_seconds)} of the matmul time."
        )
    if any(matmul.is_above_roofline for matmul in shown):
        lines += wrapped(
            "  ", "Above the roofline: the data was in a cache, or these are not the device's limits."
        )
    if unknown := sorted({matmul.precision for matmul in shown if not matmul.bound_by}):
        flags = "--device, or " * analysis.profile.has_device + "--peak-flops and --memory-bandwidth"
        lines += wrapped("  ", f"The roofline in {' and '.join(unknown)} is unknown: give {flags}.")
    return lines


def _matmul(matmul: Matmul) -> str:
    shape = matmul.shape
    sizes = f"{shape.batch} of " * (shape.batch > 1) + f"{shape.m}x{shape.k}x{shape.n}"
    label = _fitted(f"{shape.op.removeprefix('aten::')} {sizes}", _SHAPE_COLUMNS)
    row = f"  {label}{matmul.precision:>5}{matmul.calls:>7}{_time(matmul.seconds):>10}"
    row += f"{format_si(matmul.flops_per_second):>9}"
    if matmul.bound_by is None:
        return row
    share = "above" if matmul.is_above_roofline else format_percent(matmul.share_of_roofline)
    return f"{row}{share:>8} {matmul.bound_by}"


def _more(count: int) -> list[str]:
    return [f"  and {count} more, which --json lists"] if count else []


def _time(seconds: float) -> str:
    """Finer than the report's times, because kernels are short and ranks differ by little."""
    if not 0 < seconds < 10:
        return format_seconds(seconds)
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _fitted(text: str, columns: int) -> str:
    text = printable(text)
    return (
        set_cell_size(text, columns - 3) + "..." if cell_len(text) > columns else set_cell_size(text, columns)
    )
