import pytest
from typer.testing import CliRunner

from tokenyard_cli.main import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process. With `file`, that content is in `file.yaml`, the first argument."""
    monkeypatch.chdir(tmp_path)
    # Importing vLLM takes seconds.
    monkeypatch.setenv("TOKENYARD_CHECK_FLAGS", "0")

    def cli(command, *arguments, file=None, **options):
        if file is not None:
            (tmp_path / "file.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments = ("file.yaml", *arguments)
        return CliRunner().invoke(app, [command, *map(str, arguments)], catch_exceptions=False, **options)

    return cli
