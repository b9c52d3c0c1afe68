"""Lends a Python the packages that it lacks, from the wheels that `make gpu-wheels` has gathered."""

import zipfile
from importlib import metadata


def unpack_missing(wheels, target):
    """Into `target`, which belongs on `PYTHONPATH`. A package that is installed keeps its own version."""
    for wheel in sorted(wheels.glob("*.whl")):
        if not any(metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
