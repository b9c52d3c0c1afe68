"""Whole models at real sizes, against closed forms and a synchronised stopwatch, as `/metrics` shows them live."""

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from mfu_meter import lookup_peak
from tests.card.state import simulated_card
from tests.gpu.comparison import assert_counted, open_meter
from tests.gpu.test_cuda_graphs import captured, side_stream
from tests.gpu.test_precision import require_capability
from tests.support.counting import step_of
from tests.support.full_size import ResNet50
from tests.support.programs import scrape, value

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive, pytest.mark.filterwarnings("ignore")]

# Llama 3.2 1B.
WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS, VOCABULARY = 2048, 8192, 16, 32, 8, 128256
ROWS, LENGTH = 2, 2048
IN_LAYERS = LAYERS * (2 * WIDTH**2 + 2 * WIDTH**2 * KV_HEADS // HEADS + 3 * WIDTH * HIDDEN)  # weights
IN_HEAD = WIDTH * VOCABULARY
ATTENTION = 12 * LAYERS * WIDTH * LENGTH  # FLOPs a token
WARM_UPS, TIMED = 4, 12


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    with torch.device("cuda"):
        return LlamaForCausalLM(
            LlamaConfig(**sizes, **heads, num_hidden_layers=LAYERS, tie_word_embeddings=True)
        )


class Stopwatch:
    """Reads the host's clock, the simulated card and the meter's server, each time that the card has finished."""

    def __init__(self, host):
        self.host, self.readings = host, []

    def read(self, meter):
        card = simulated_card()
        tallies = (card.cublas_flops, card.synchronisations) if card else (0, 0)
        torch.cuda.synchronize()
        now = self.host.monotonic()
        self.readings.append((now, *tallies, meter and (meter.state_dict(), scrape(meter.port))[1]))

    @property
    def between(self):
        """Seconds, cuBLAS's FLOPs, and synchronisations."""
        first, last = self.readings
        return [after - before for before, after in zip(first[:3], last[:3], strict=True)]

    def rise(self, name):
        first, last = (value(each[-1], name) for each in self.readings)
        return last - first


def fit_llama(host, variant, is_metered):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import trainer

    callback, stopwatch = MFUCallback(port=0) if is_metered else None, Stopwatch(host)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.graph, self.ids = llama(), None, None
            self.automatic_optimization = variant != "captured"
            if variant == "fp8":
                from torchao.float8 import convert_to_float8_training

                convert_to_float8_training(self.model.model)

        def loss(self, ids):
            return self.model(ids, labels=ids).loss

        def whole_step(self):
            self.optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = self.loss(self.ids)
            loss.backward()
            self.optimizer.step()

        def training_step(self, ids, number):
            if variant != "captured":
                return self.loss(ids)
            self.ids = ids.clone() if self.ids is None else self.ids.copy_(ids)
            if number < 2:
                with side_stream():
                    return self.whole_step()
            self.graph = self.graph or captured(self.whole_step)
            return self.graph.replay()

        def on_train_batch_start(self, ids, number):
            if number in (WARM_UPS, WARM_UPS + TIMED):
                stopwatch.read(callback and callback.meter)

        def configure_optimizers(self):
            self.optimizer = torch.optim.AdamW(self.parameters(), 1e-5, fused=True, capturable=True)
            return self.optimizer

    loader = DataLoader(
        torch.randint(VOCABULARY, ((WARM_UPS + TIMED + 1) * ROWS, LENGTH)), ROWS, pin_memory=True
    )
    settings = {
        "accelerator": "cuda",
        "devices": 1,
        "precision": "bf16-mixed",
        "plugins": [LightningEnvironment()],
    }
    trainer(*filter(None, [callback]), **settings).fit(Module(), loader)
    return stopwatch, callback and callback.meter.snapshot()


def require_memory(gib):
    if torch.cuda.get_device_properties(0).total_memory < gib * 2**30:
        pytest.skip(f"needs {gib} GiB")


@pytest.mark.parametrize("variant", ["eager", "captured", "fp8"])
def test_a_llama_of_1b_under_lightning_in_mixed_precision(host, variant, record_property):
    for library in ("lightning", "transformers", *["torchao"] * (variant == "fp8")):
        pytest.importorskip(library)
    require_capability("cuda", (8, 9) if variant == "fp8" else (8, 0)), require_memory(64)
    stopwatch, snapshot = fit_llama(host, variant, is_metered=True)
    (seconds, asked_of_cublas, synchronisations), tokens = stopwatch.between, TIMED * ROWS * LENGTH
    in_fp8 = tokens * 6 * IN_LAYERS * (variant == "fp8")
    flops = tokens * (6 * (IN_LAYERS + IN_HEAD) + ATTENTION)
    name = torch.cuda.get_device_name()
    true_mfu = (
        in_fp8 / lookup_peak(name, "fp8" if in_fp8 else "bf16") + (flops - in_fp8) / lookup_peak(name)
    ) / seconds
    live_mfu = stopwatch.rise("timed_ideal_seconds_total") / stopwatch.rise("timed_seconds_total")
    record_property("MFU", f"{live_mfu:.1%}, and {true_mfu:.1%} by the stopwatch")
    assert stopwatch.rise("model_flops_total") == approx(flops, rel=0.005)
    assert live_mfu == approx(true_mfu, abs=0.01)
    assert (snapshot.flops_exact, snapshot.errors, snapshot.optimizer_steps) == (
        True,
        0,
        WARM_UPS + TIMED + 1,
    )
    if simulated_card():
        assert asked_of_cublas == approx(flops - tokens * ATTENTION, rel=1e-4)  # the rest is the rotary table
        assert synchronisations == fit_llama(host, variant, is_metered=False)[0].between[2]


@pytest.mark.parametrize("way", ["meter", "attach"])
def test_resnet_50_as_published(host, way):
    """Torchvision gives 4.089 G multiply-adds an image. The first layer's 118 M have no input's gradient."""
    with torch.device("cuda"):
        model, batch = ResNet50(), (torch.randn(4, 3, 224, 224), torch.zeros(4, dtype=torch.long))
    optimizer, card = torch.optim.SGD(model.parameters(), lr=0.01), simulated_card()
    with open_meter(way, model, optimizer) as meter:
        for _ in range(4):
            with step_of(way == "meter" and meter, batch):
                with torch.autocast("cuda", torch.float16):
                    loss = model(*batch)
                loss.backward()
                optimizer.step()
    snapshot, first_layer = meter.snapshot(), 112 * 112 * 64 * 3 * 7 * 7
    assert snapshot.model_flops == approx(4 * 4 * 2 * (3 * 4.089e9 - first_layer), rel=1e-4)
    assert_counted(snapshot, (card.cublas_flops if card else snapshot.model_flops) / 4)
    assert snapshot.samples == 16 and 0 < snapshot.mfu < 1
