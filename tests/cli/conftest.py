import pytest

from mfu_meter.cli import main


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(list(arguments)) == status
        return " ".join(capsys.readouterr().out.split())

    return call
