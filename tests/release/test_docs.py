"""The API reference names the whole public surface, and its examples and the guide's script run."""

import dataclasses
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import mfu_meter
from mfu_meter.cli.arguments import read_job
from mfu_meter.huggingface import MFUTrainerCallback
from mfu_meter.lightning import MFUCallback
from tests.support.programs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")

API, GUIDE = ((ROOT / f"docs/{name}.md").read_text() for name in ("api", "start"))
PUBLIC = {
    **{name: getattr(mfu_meter, name) for name in mfu_meter.__all__},
    "MFUCallback": MFUCallback,
    "MFUTrainerCallback": MFUTrainerCallback,
}
GUIDE_STEP = 3 * 2 * 512 * (512 * 1024 + 1024 * 256)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


def section(page, title):
    """The prose under a heading, without its examples."""
    found = re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", page, re.M | re.S)
    assert found, f"no section for {title}"
    return re.sub(r"```.*?```", "", found[1], flags=re.S)


def as_documented(name, value):
    """In backticks: a callable's signature without its types, or the name of anything else."""
    if not callable(value):
        return f"`{name}`"
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()
    ]
    return f"`{name}{inspect.Signature(parameters)}`".replace("'", '"')


def undocumented_members(instance, text):
    inherited = {name for base in type(instance).__bases__ for name in dir(base)}
    names = [name for name in dir(instance) if not name.startswith("_") and name not in inherited]
    assert names
    return [each for name in names if (each := as_documented(name, getattr(instance, name))) not in text]


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_each_public_name_has_a_section_with_its_signature(name):
    text = section(API, name)
    assert name == "Snapshot" or as_documented(name, PUBLIC[name]) in text


@pytest.mark.parametrize("name", ["Meter", "MFUCallback", "MFUTrainerCallback"])
def test_each_member_of_a_public_class_is_in_its_section(name):
    assert undocumented_members(PUBLIC[name](), section(API, name)) == []


def test_each_member_of_a_trace_is_in_its_section():
    trace, text = mfu_meter.trace_flops(torch.nn.Linear(2, 2), torch.ones(1, 2)), section(API, "trace_flops")
    assert undocumented_members(trace, text) + undocumented_members(trace.by_module[""], text) == []


def test_each_field_of_a_snapshot_has_its_meaning_given():
    text = section(API, "Snapshot")
    assert [f.name for f in dataclasses.fields(mfu_meter.Snapshot) if f"`{f.name}`" not in text] == []


def test_the_reference_and_the_guide_name_no_internal_module():
    assert set(re.findall(r"\bmfu_meter\.(\w+)", API + GUIDE)) <= {*PUBLIC, "lightning", "huggingface"}


def run(script, monkeypatch, *arguments):
    """Returns its globals."""
    Path("script.py").write_text(script)
    monkeypatch.setattr(sys, "argv", ["script.py", *arguments])
    return runpy.run_path("script.py", run_name="__main__")


def test_the_references_examples_run_and_their_assertions_hold(monkeypatch):
    assert "trace" in run("\n".join(blocks(API, "python")), monkeypatch)


def test_the_guides_script_counts_what_the_guide_says(monkeypatch):
    (script,) = blocks(GUIDE, "python")
    with run(script, monkeypatch, "1")["meter"] as meter:
        pass
    got = meter.snapshot()
    assert (got.steps, got.model_flops, got.flops_exact) == (32, 32 * GUIDE_STEP, True)
    assert got.seconds["eval"] > 0 and got.seconds["data_wait"] > 0
    assert f"Count   {GUIDE_STEP / 1e9:.3f} GFLOP a step" in GUIDE


def patched(script, diff):
    for hunk in diff.split("@@\n"):
        before, after = (
            "".join(f"{line[1:]}\n" for line in hunk.splitlines() if not line.startswith(other))
            for other in "+-"
        )
        assert script.count(before) == 1, before
        script = script.replace(before, after)
    return script


def test_the_guides_change_carries_a_run_through_a_crash(monkeypatch):
    (script,), (diff,) = blocks(GUIDE, "python"), blocks(GUIDE, "diff")
    # To be quick: an epoch has 4 steps, and every second one is saved.
    script = patched(script, diff).replace("512 * 33", "512 * 5").replace("% 10 == 9", "% 2 == 1")
    run(script, monkeypatch, "3")["meter"].close(failed=True)
    (meter := run(script, monkeypatch, "4")["meter"]).close()
    got = meter.snapshot()
    assert (got.restarts, got.steps) == (1, (4 - 2) * 4)
    assert got.seconds["lost"] > 0 and got.seconds["checkpoint"] > 0
    assert read_job("runs/guide").totals.kept.flops == 4 * 4 * GUIDE_STEP


@pytest.mark.parametrize("name", ["generation", "internals/attention"])
def test_a_pages_first_example_prints_what_the_page_says(name, capsys):
    page = (ROOT / f"docs/{name}.md").read_text()
    exec(blocks(page, "python")[0], {})
    assert capsys.readouterr().out == blocks(page, "text")[0]


def test_each_link_leads_to_a_file_and_a_heading():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)

    def anchors(page):
        names = [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-")
            for each in re.findall(r"^#+ (.*)", prose(page), re.M)
        ]
        return {*names, *(f"{name}-1" for name in names if names.count(name) > 1)}

    links = [
        (page.name, page.parent / path if path else page, anchor)
        for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert (
        links
        and [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
        == []
    )
