"""Other libraries' training loops, as their authors write them, against torch's own count of an unmetered run."""

import random
from contextlib import contextmanager, nullcontext

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from mfu_meter import attach

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
aten = torch.ops.aten
ATTENTION = {  # torch has no formula for the CPU's kernel: two matmuls forward, and four backward
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * q.numel() * k[-2],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda g, q, k, *_, **__: (
        8 * q.numel() * k[-2]
    ),
}


def compare(loop):
    """`loop` is given what opens a meter, and a context for its evaluation. Returns its result and the snapshot."""

    def run(*arguments):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        return loop(*arguments)

    @contextmanager
    def uncounted():
        before = truth.get_total_flops()
        yield
        evaluated.append(truth.get_total_flops() - before)

    def open_meter(*trained):
        meters.append(attach(*trained, peak_flops=1e11, memory_bandwidth=1e10))
        return meters[0]

    truth, evaluated, meters = FlopCounterMode(display=False, custom_mapping=ATTENTION), [], []
    run(lambda *trained: truth, uncounted)  # whose own counter changes some results
    plain = run(lambda *trained: nullcontext(), nullcontext)
    steps, weights = run(open_meter, nullcontext)
    figures = meters[0].snapshot()
    assert figures.model_flops == pytest.approx(truth.get_total_flops() - sum(evaluated), rel=0.01)
    assert (figures.steps, figures.errors) == (steps, 0) and all(map(torch.equal, weights, plain[1]))
    return figures


@pytest.mark.parametrize(
    ("name", "settings", "steps"),
    [
        ("PPO", {"n_steps": 64, "batch_size": 32, "n_epochs": 4}, 4 * 4 * 2),
        ("A2C", {"n_steps": 8}, 256 // 8),
        ("DQN", {"learning_starts": 64, "train_freq": 4}, (256 - 64) // 4),
        ("SAC", {"learning_starts": 200, "batch_size": 16}, 256 - 200),
        ("TD3", {"learning_starts": 200, "batch_size": 16}, 256 - 200),
    ],
)
def test_stable_baselines3(name, settings, steps):
    algorithm = getattr(pytest.importorskip("stable_baselines3"), name)

    def loop(open_meter, evaluating):
        task = "Pendulum-v1" if name in ("SAC", "TD3") else "CartPole-v1"
        agent = algorithm(
            "MlpPolicy", task, seed=0, device="cpu", policy_kwargs={"net_arch": [32]}, **settings
        )
        optimizers = [getattr(each, "optimizer", None) for each in agent.policy.modules()]
        optimizers.append(getattr(agent, "ent_coef_optimizer", None))
        with open_meter(agent.policy, list(filter(None, optimizers))):
            agent.learn(256)
        return steps, list(agent.policy.parameters())

    figures = compare(loop)
    assert figures.seconds["eval"] < 0.05 * figures.seconds["step"]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_with_mixup_accumulation_and_a_validated_average(name):
    timm = pytest.importorskip("timm")
    from timm import data, loss, optim, utils

    def loop(open_meter, evaluating):
        sizes = {"img_size": 32} if name == "test_vit" else {}
        model = timm.create_model(name, num_classes=10, drop_path_rate=0.1, **sizes)
        optimizer, average = optim.create_optimizer_v2(model, "adamw", lr=1e-3), utils.ModelEmaV3(model)
        mixup, criterion = data.Mixup(num_classes=10), loss.SoftTargetCrossEntropy()
        scaler = utils.NativeScaler(device="cpu")
        training, validation = (
            DataLoader(TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(10, (count,))), 4)
            for count in (32, 12)
        )
        with open_meter(model, optimizer):
            for _ in range(2):
                model.train()
                for index, (images, labels) in enumerate(training):
                    images, targets = mixup(images, labels)
                    updates = index % 2 == 1
                    scaler(criterion(model(images), targets), optimizer, need_update=updates)
                    if updates:
                        optimizer.zero_grad()
                        average.update(model)
                with evaluating(), torch.no_grad():
                    for each in (model, average):
                        each.eval()
                        for images, _ in validation:
                            each(images)
        return 2 * 8, list(model.parameters())

    assert compare(loop).flops_exact


def test_diffusers_text_to_image():
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")

    def loop(open_meter, evaluating):
        small = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small
        )
        unet = diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            **small,
        )
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=50, **sizes))
        vae.requires_grad_(False), text.requires_grad_(False)
        scheduler, optimizer = diffusers.DDPMScheduler(), torch.optim.AdamW(unet.parameters())
        loader = DataLoader(TensorDataset(torch.randn(12, 3, 16, 16), torch.randint(50, (12, 7))), 2)
        with open_meter(unet, optimizer):
            for _ in range(2):
                unet.train()
                for images, ids in loader:
                    latents = vae.encode(images).latent_dist.sample()
                    noise, times = torch.randn_like(latents), torch.randint(1000, (2,))
                    noisy, prompt = scheduler.add_noise(latents, noise, times), text(ids)[0]
                    torch.nn.functional.mse_loss(unet(noisy, times, prompt).sample, noise).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                with (
                    evaluating(),
                    torch.no_grad(),
                ):  # as a pipeline does, which leaves the model in train mode
                    prompt, latents = text(ids[:1])[0].expand(2, -1, -1), torch.randn(1, 4, 8, 8)
                    for time in range(999, 0, -100):
                        latents = latents - unet(latents.expand(2, -1, -1, -1), time, prompt).sample[:1]
                    vae.decode(latents)
        return 2 * 6, list(unet.parameters())

    assert compare(loop).seconds["eval"] > 0
