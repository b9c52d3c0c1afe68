"""docs/internals/patches.md names everything that the ways in really patch."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mfu_meter import Meter, attach, register_op, trace_flops
from mfu_meter.flops.formulas.extensions import EXTENSIONS
from mfu_meter.torch_glue import patches
from tests.support import lin
from tests.support.towers import Tower, train

PAGE = Path(__file__).parents[2] / "docs/internals/patches.md"

pytestmark = pytest.mark.filterwarnings("ignore")


def name_of(owner, attribute):
    """`sys.exit` for a module's attribute, and `Trainer.log` for a class's or an instance's."""
    named = owner if isinstance(owner, ModuleType | type) else type(owner)
    return f"{named.__name__}.{attribute}"


def is_on_the_page(name):
    """In backticks, with or without a module's path before it."""
    return bool(re.search(rf"`([\w.]+\.)?{re.escape(name)}`", PAGE.read_text(encoding="utf-8")))


@pytest.fixture
def patched(monkeypatch):
    """The names that have gone through `patch`. Its callers import it by name, so this wraps what it makes."""
    names, make = set(), patches._Patch

    def recording(owner, attribute, *rest):
        names.add(name_of(owner, attribute))
        return make(owner, attribute, *rest)

    monkeypatch.setattr(patches, "_Patch", recording)
    return names


def meter():
    with Meter(model := lin.layer(), peak_flops=1e12) as opened, opened.step():
        model(lin.rows()).sum().backward()


def sampled():
    train(Tower(), steps=3)


def triton():
    pytest.importorskip("triton.runtime.jit")
    meter()


def registered_class():
    class YourClass(nn.Identity):
        pass

    register_op(YourClass, lambda *call: 0)
    meter()


def attached():
    optimizer = torch.optim.SGD((model := lin.layer()).parameters())
    with attach(model, optimizer, peak_flops=1e12):
        for batch in DataLoader(torch.ones(16, 64), batch_size=8):
            model(batch).sum().backward()
            optimizer.step()


def lightning():
    from mfu_meter.lightning import MFUCallback
    from tests.support import lit

    lit.trainer(MFUCallback(peak_flops=1e12)).fit(lit.Lit(), lit.batches(2), lit.batches(1))


def hugging_face():
    from transformers import Trainer, TrainingArguments

    from mfu_meter.huggingface import MFUTrainerCallback

    class Model(nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).sum()}

    settings = TrainingArguments("out", use_cpu=True, max_steps=2, report_to="none", save_strategy="no")
    data, callback = [{"rows": torch.ones(4)}] * 16, MFUTrainerCallback(peak_flops=1e12)
    Trainer(Model(4, 4), settings, train_dataset=data, callbacks=[callback]).train()


def generating():
    from tests.support.language import decoder, ids

    model = decoder()
    model.__class__ = type("YourModel", (type(model),), {})
    with Meter(model, peak_flops=1e12) as opened, opened.rollout():
        model.generate(ids(1, 3), max_new_tokens=2)


def predicting():
    from mfu_meter.lightning import MFUCallback
    from tests.support import lit

    model = type("Predicting", (lit.Lit,), {"forward": lambda self, batch: self.layer(batch)})()
    lit.trainer(MFUCallback(no_grad="work", peak_flops=1e12)).predict(model, lit.batches(2))


def pipelining():
    import torch.distributed.pipelining  # noqa: F401

    meter()


def extensions():
    with pytest.MonkeyPatch.context() as patch:
        for name, functions in EXTENSIONS.items():
            patch.setitem(sys.modules, name, module := ModuleType(name))
            vars(module).update(dict.fromkeys(functions, print))
        meter()


def trace():
    trace_flops(lin.layer(), lin.rows())


@pytest.fixture(autouse=True)
def no_formula_stays_registered(monkeypatch):
    monkeypatch.setattr("mfu_meter.flops.formulas.custom.CLASSES", {})


@pytest.mark.parametrize(
    ("use", "one_of_them"),
    [
        (meter, "TorchDispatchMode.__enter__"),  # which only a counted step patches
        (sampled, "torch.nn.modules.module._has_any_global_hook"),
        (triton, "JITFunction.run"),
        (registered_class, "YourClass.forward"),
        (attached, "torch.save"),
        (lightning, "Trainer.save_checkpoint"),
        (hugging_face, "Trainer.training_step"),
        (generating, "GenerationMixin._sample"),
        (predicting, "SingleDeviceStrategy.predict_step"),
        (pipelining, "PipelineScheduleMulti.step"),
        (extensions, "transformer_engine_torch.generic_gemm"),
        (trace, "CheckpointFunction.apply"),
    ],
)
def test_the_page_names_all_that_is_patched(use, one_of_them, patched):
    use()
    assert one_of_them in patched
    assert sorted(name for name in patched if not is_on_the_page(name)) == []


def test_a_name_that_the_page_lacks_is_noticed():
    assert not any(map(is_on_the_page, ("torch.load", "Mode.__enter__", "torch.sav")))
