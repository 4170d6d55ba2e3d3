import re
import shlex

import pytest
from generated import loans
from harness import ROOT, cli

from infocensor.pipelines.sweep import read_spec


@pytest.mark.usefixtures("narrow_attackers")
def test_the_readmes_own_data_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loans(1000).to_csv("loans.csv", index=False)
    loans(400, seed=1).to_csv("new.csv", index=False)
    block = re.search(
        r"```sh\n(infocensor fit loans.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    )
    commands = [shlex.split(line, comments=True) for line in block[1].splitlines()]
    assert [command[1] for command in commands] == ["fit", "encode", "predict", "audit", "export"]
    for command in commands:
        result = cli(*command[1:])
        assert result.exit_code == 0, result.output
    assert (tmp_path / "release/client.onnx").is_file()


def test_the_example_sweep_is_valid():
    assert read_spec(ROOT / "examples/sweep.yaml").grid == {"methods.infocensor.lambda": [0.1, 0.5]}
