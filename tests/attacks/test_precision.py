"""bfloat16 quickens training, and must change neither an attack's strength nor a release."""

import pytest
import torch
from generated import planted

from infocensor.attacks.attacker import AttackSchedule, Setting
from infocensor.attacks.grid import accuracy, attack_grid
from infocensor.models.networks import Cnn, Lstm
from infocensor.models.release import Release
from infocensor.support.runtime import FLOAT32_VARIABLE, matmul_dtype

CPU = torch.device("cpu")


@pytest.mark.parametrize("whiten", [True, False])
def test_an_attack_in_bfloat16_finds_a_small_leak_on_a_large_mean(monkeypatch, whiten):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    data = planted(2400)
    rows, secret = data.attack_rows("whole"), data.sensitive["s"]
    releases = Release(data.inputs + 4096)
    schedule = AttackSchedule(hidden=(32, 32), epochs=10, whiten=whiten)
    settings = [Setting(lr=1e-2, dropout=0.1, weight_decay=0)]
    (quick,) = attack_grid(releases, secret, rows, settings, schedule, seed=0).attacks
    monkeypatch.setenv(FLOAT32_VARIABLE, "1")
    (exact,) = attack_grid(releases, secret, rows, settings, schedule, seed=0).attacks
    assert not torch.equal(quick.test, exact.test)
    found = [accuracy(logits.test, secret.codes[rows.test]) for logits in (quick, exact)]
    assert found[0] > max(0.9, found[1] - 0.01)


@pytest.mark.parametrize(
    ("network", "size", "shape"),
    [(Cnn(dropout=0), 24, (8, 24, 24, 3)), (Lstm(recurrent=16, dropout=0), 24, (8, 5))],
)
def test_only_training_is_in_bfloat16(monkeypatch, network, size, shape):
    if matmul_dtype(CPU) != torch.bfloat16:
        pytest.skip("This processor has no bfloat16.")
    censor, inputs = network.censor(size, "mean"), torch.randint(2, size, shape)
    trained, sent = censor.train()(inputs), censor.eval()(inputs)
    assert not torch.equal(trained, sent)
    torch.testing.assert_close(trained, sent, atol=0.02, rtol=0)
    monkeypatch.setenv(FLOAT32_VARIABLE, "1")
    assert torch.equal(censor.eval()(inputs), sent)
    assert torch.equal(censor.train()(inputs), sent)
