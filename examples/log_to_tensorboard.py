"""`meter.metrics()` feeds an experiment tracker. This one needs `pip install tensorboard`.

For W&B write `wandb.log(meter.metrics(), step=step)`, and for MLflow `mlflow.log_metrics(meter.metrics(), step=step)`.
"""

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from mfu_meter import Meter

STEPS = 200
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())

with SummaryWriter("runs/tensorboard") as writer, Meter(model, total_steps=STEPS) as meter:
    for step in range(1, STEPS + 1):
        x = torch.randn(256, 256)
        with meter.step(x):
            nn.functional.cross_entropy(model(x), x[:, :10].argmax(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % 20 == 0:
            for name, figure in meter.metrics().items():
                writer.add_scalar(f"meter/{name}", figure, step)
print("To see it: tensorboard --logdir runs/tensorboard")
