import platform

import torch

from mfu_meter.hardware.devices import default_device, describe_device


def describe_machine():
    return f"{describe_device(default_device()).name}, torch {torch.__version__}, Python {platform.python_version()}"
