import json
from importlib.util import find_spec

import pytest

from armalloc.cli import main

# The interpreter, whose schema also builds the models, has wheels for few platforms.
collect_ignore_glob = [] if find_spec("tflite_micro") else ["test_*.py"]


@pytest.fixture
def command(tmp_path, capsys):
    """Run `armalloc plan` on a model's bytes. Gives the report, and the saved model if any."""

    def command(data, *options, status=0, as_text=False):
        source, planned = tmp_path / "model.tflite", tmp_path / "planned.tflite"
        source.write_bytes(data)
        planned.unlink(missing_ok=True)
        capsys.readouterr()
        arguments = ["plan", source, "-o", planned, *options, *["--json"] * (not as_text)]
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        report = out + err if as_text else json.loads(out)
        return report, planned.read_bytes() if planned.exists() else None

    return command
