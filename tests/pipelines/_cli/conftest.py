import pytest

from beam_tfrecord.pipelines._cli import main


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, which is quicker. Gives its code, output and errors."""

    def run(line, *more):
        capsys.readouterr()
        return main([*line.split(), *map(str, more)]), *capsys.readouterr()

    return run
