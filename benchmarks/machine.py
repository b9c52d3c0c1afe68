import logging
import platform
import warnings

import torch

from mfu_meter.hardware.devices import default_device, describe_device


def describe_machine():
    return f"{describe_device(default_device()).name}, torch {torch.__version__}, Python {platform.python_version()}"


def quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
