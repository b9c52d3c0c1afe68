"""What `explain --json` prints."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mfu_meter.base.text import as_text
from mfu_meter.explain.traces.analysis import Analysis
from mfu_meter.explain.traces.matmuls import Matmul
from mfu_meter.explain.traces.ranks import slowest_of

_VERSION = 1  # a new key keeps it; a changed name or meaning raises it


def explanation_data(analyses: Mapping[Path, Analysis]) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "ranks": [_rank(path, analysis) for path, analysis in analyses.items()],
        "slowest_rank": slowest_of(list(analyses.values())).rank,
    }


def _rank(path: Path, analysis: Analysis) -> dict[str, Any]:
    return {
        "file": as_text(path),
        "rank": analysis.rank,
        "world_size": analysis.world_size,
        "device": analysis.device_name,
        **asdict(analysis.profile),
        "evidence": analysis.verdict.evidence,
        "next_action": analysis.verdict.action,
        "top_kernels": [kernel._asdict() for kernel in analysis.top_kernels],
        "matmuls": [_matmul(matmul) for matmul in analysis.matmuls],
        "notes": analysis.notes,
    }


def _matmul(matmul: Matmul) -> dict[str, Any]:
    shape = matmul.shape
    return {
        "op": shape.op,
        "precision": matmul.precision,
        "batch": shape.batch,
        "m": shape.m,
        "k": shape.k,
        "n": shape.n,
        "flops": shape.flops,
        "bytes_moved": shape.bytes_moved,
        "calls": matmul.calls,
        "seconds": matmul.seconds,
        "flops_per_second": matmul.flops_per_second,
        "share_of_roofline": None if matmul.is_above_roofline else matmul.share_of_roofline,
        "above_roofline": matmul.is_above_roofline,
        "bound_by": matmul.bound_by,
    }
