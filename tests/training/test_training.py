import copy
from itertools import islice, product

import pytest
import torch
from generated import planted, planted_for
from harness import ROOT
from torch import nn

from infocensor import Censor
from infocensor.attacks.attacker import AttackSchedule, Case, Setting
from infocensor.attacks.classical import run_attackers
from infocensor.attacks.grid import accuracy, attack_grid
from infocensor.models.layers import Adam, Dropout
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Batch
from infocensor.models.networks import Cnn, Lstm, Mlp, Residual
from infocensor.models.release import Release, encode_all
from infocensor.models.task import Classification, hit_rate
from infocensor.report.paper_tables import METHOD_KEY
from infocensor.training.trainer import (
    Schedule,
    build_method,
    diverged,
    dump_state,
    finish,
    jitter,
    rate_factor,
    restore_state,
    train_epochs,
)

NETWORKS = {
    "vector": Mlp(dim=4, hidden=(32, 16)),
    "image": Cnn(dim=4, hidden=(16,), channels=(4, 8, 8)),
    "tokens": Lstm(
        dim=4, hidden=(16,), embedding=8, recurrent=16, pooling="mean", decoder_vocabulary=10
    ),
}


def start(name, data, schedule, **config):
    network = Residual(hidden=(16,)) if data.keeps == "geometry" else NETWORKS[data.kind]
    return build_method(name, METHODS[name].Config(**config), network, schedule, data, seed=0)


def epochs(method, data, schedule, first=0):
    return train_epochs(
        method,
        data,
        schedule,
        rows=data.rows("train"),
        validation=data.rows("validation"),
        seed=0,
        start=first,
    )


def trained(name, data, **config):
    schedule = Schedule(epochs=30, batch_size=64, lr=3e-3, weight_decay=0.01)
    method = start(name, data, schedule, **config)
    list(epochs(method, data, schedule))
    return method


def accuracy_and_leak(censor, head, data):
    releases = encode_all(censor, data.inputs)
    rows = data.attack_rows("train")
    secret = data.sensitive["s"]
    (logits,) = attack_grid(
        releases, secret, rows, [Setting()], AttackSchedule(hidden=(64, 64)), seed=0
    ).attacks
    predictions = Classification(()).predict(head, releases, rows.test, 0)
    return hit_rate(predictions, data.target.codes[rows.test]), accuracy(
        logits.test, secret.codes[rows.test]
    )


@pytest.fixture(scope="module")
def leaky():
    """The target is shifted by the attribute, so an undefended encoder has reason to keep it."""
    data = planted(3000)
    data.inputs[:, 0] += 0.5 * data.inputs[:, 1]
    standard = trained("standard", data)
    return data, standard, accuracy_and_leak(standard.censor, standard.head, data)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("adversarial", {"lambda": 2.0, "hidden": (64, 64)}),
        ("tiprdc", {"gamma": 2.0, "hidden": (64, 64), "critic_hidden": (16,)}),
        ("vae", {"beta": 0.05, "lambda": 0.0005}),
        ("infocensor", {}),
        ("infocensor", {"estimator": "exact", "lambda": 0.2}),
        ("infocensor", {"estimator": "sampled", "lambda": 1.0}),
    ],
)
def test_each_trained_defence_lowers_one_mlp_attackers_accuracy_on_a_planted_leak(
    leaky, name, config
):
    data, _, (undefended_accuracy, undefended_leak) = leaky
    method = trained(name, data, **config)
    task, leak = accuracy_and_leak(method.censor, method.head, data)
    assert undefended_leak > 0.75
    assert leak < undefended_leak - 0.08
    assert task > undefended_accuracy - 0.05


def derived(name, data, standard, **config):
    method = start(name, data, Schedule(), **config)
    method.start_from(standard.censor, standard.head)
    finish(method, data, 0)
    return method.censor, method.head


def test_noise_lowers_one_mlp_attackers_accuracy_on_a_planted_leak(leaky):
    data, standard, (_, undefended_leak) = leaky
    task, leak = accuracy_and_leak(*derived("noise", data, standard, scale=1), data)
    assert leak < undefended_leak - 0.08
    assert task > 0.8


def test_infocensor_can_go_on_from_the_standard_model(leaky):
    data, standard, (undefended_accuracy, undefended_leak) = leaky
    config = METHODS["infocensor"].Config(estimator="sampled", lambda_=1.0, from_standard=True)
    schedule, base = Schedule(epochs=10, batch_size=64, lr=3e-3), (standard.censor, standard.head)
    method = build_method("infocensor", config, NETWORKS["vector"], schedule, data, 0, base)
    assert torch.equal(method.censor.mean.weight, standard.censor.mean.weight)
    list(epochs(method, data, schedule))
    task, leak = accuracy_and_leak(method.censor, method.head, data)
    assert (method.censor.stochastic, standard.censor.stochastic) == (True, False)
    assert leak < undefended_leak - 0.08
    assert task > undefended_accuracy - 0.05


def test_leace_defeats_a_linear_probe_which_is_all_that_it_promises():
    data, schedule = planted(3000), Schedule(epochs=1, lr=3e-3)
    standard = start("standard", data, schedule)
    list(epochs(standard, data, schedule))
    rows, secret = data.attack_rows("train"), data.sensitive["s"]

    def probe(censor):
        found = run_attackers(Case(encode_all(censor, data.inputs), secret, rows, 0), ["logistic"])
        return accuracy(found["logistic"].test, secret.codes[rows.test])

    censor, head = derived("leace", data, standard)
    assert probe(censor) < 0.56 < 0.7 < probe(standard.censor)
    assert accuracy_and_leak(censor, head, data)[0] > 0.85


@pytest.mark.usefixtures("quick_readers_everywhere")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (n, k)
        for n, m in METHODS.items()
        for k in NETWORKS
        if k == "vector" or "classes" in m.serves
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(name, kind):
    data, schedule = planted_for(METHODS[name], 100, kind), Schedule(epochs=3, batch_size=32)
    whole, interrupted, resumed = (start(name, data, schedule) for _ in range(3))
    history = list(epochs(whole, data, schedule))
    done = list(islice(epochs(interrupted, data, schedule), 1))
    done = restore_state(
        resumed, resumed.optimisers, dump_state(interrupted, interrupted.optimisers, done)
    )
    assert done + list(epochs(resumed, data, schedule, first=1)) == history
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", NETWORKS)
def test_each_encoder_learns_its_kind_of_input(kind):
    data, schedule = planted(600, kind), Schedule(epochs=12, batch_size=32, lr=5e-3)
    history = list(epochs(start("infocensor", data, schedule, lambda_=0.1), data, schedule))
    assert history[-1]["validation_accuracy"] > 0.8


@pytest.mark.usefixtures("quick_readers_everywhere")
@pytest.mark.parametrize("name", METHODS)
def test_a_batch_may_lack_a_class(name):
    data, only = planted_for(METHODS[name], 100), torch.zeros(8, dtype=torch.long)
    method = start(name, data, Schedule())
    if method.has_steps(method.task):
        method.rows = data.rows("train")[:8]
        losses = method.step(Batch(data.inputs[:8], only, (only,)))
        assert all(loss.isfinite() for loss in losses.values())
    assert encode_all(finish(method, data, 0).censor, data.inputs).once().isfinite().all()


def test_the_registry_lists_every_method_and_the_reports_explain_each():
    modules = {path.stem for path in (ROOT / "models/methods").glob("[!_]*.py")}
    assert {*METHODS} == modules - {"base", "edit", "no_target"} == {*METHOD_KEY}


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_tweet_is_encoded_regardless_of_padding_and_neighbours(pooling):
    censor = Lstm(recurrent=16, pooling=pooling).censor(30, "mean").eval()
    batch = torch.tensor([[5, 6, 7, 0, 0, 0, 0], [9, 8, 7, 6, 5, 4, 3]])
    torch.testing.assert_close(censor(batch)[:1], censor(torch.tensor([[5, 6, 7]])))
    assert not torch.allclose(censor(batch)[:1], censor(torch.tensor([[5, 6, 8]])))


def test_censor_wraps_any_module_and_stays_noisy_in_eval_mode():
    censor, inputs = Censor(nn.Linear(3, 5), features=5, dim=2).eval(), torch.ones(20_000, 3)
    released, gaussian = censor(inputs), censor.distribution(inputs[:1])
    torch.testing.assert_close(released.mean(0), gaussian.mean[0], atol=0.05, rtol=0)
    torch.testing.assert_close(released.std(0), gaussian.scale[0], atol=0, rtol=0.03)
    with pytest.raises(ValueError, match=r"needs one \(rows, 4\) tensor"):
        Censor(nn.Linear(3, 5), features=4)(inputs)


def test_pooled_dropout_drops_each_unit_at_its_rate():
    dropout = Dropout(0.25)
    outputs = torch.stack([dropout(torch.ones(4, 8)) for _ in range(3000)])
    assert outputs.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((outputs == 0).float().mean(0) - 0.25).abs().max() < 0.04
    assert dropout.eval()(torch.ones(3)).tolist() == [1, 1, 1]


def test_the_weights_warm_up_and_a_resumed_run_picks_the_ramp_up():
    data, schedule = planted(200), Schedule(epochs=5, batch_size=64)
    method = start("infocensor", data, schedule, lambda_=2.0, kappa=1.0, warm_up=0.8)
    weights = [
        (method.penalty.lambda_, method.penalty.kappa) for _ in epochs(method, data, schedule, 1)
    ]
    assert weights == [pytest.approx((2 * share, share)) for share in (0.5, 0.75, 1, 1)]


def test_the_rate_is_cut_at_a_half_and_three_quarters():
    factors = [rate_factor(epoch, 8, (0.5, 0.75)) for epoch in range(8)]
    assert factors == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])


def test_training_stops_when_its_loss_turns_nan():
    data, schedule = planted(200), Schedule(epochs=5)
    data.inputs[:] = torch.nan
    history = list(epochs(start("standard", data, schedule), data, schedule))
    assert len(history) == 1
    assert diverged(history)


def test_collapse_is_distinguished_from_a_rare_class():
    releases, target = Release(torch.zeros(1000, 2)), (torch.arange(1000) < 5).long()
    model_status = Classification(()).status
    assert model_status(releases, torch.zeros(1000).long(), target) == "collapsed"
    assert model_status(releases, target, target) == "ok"
    assert model_status(Release(torch.full((1000, 2), torch.nan)), target, target) == "diverged"


def test_jitter_moves_and_mirrors_each_image_by_itself():
    images = torch.zeros(400, 9, 9, 3, dtype=torch.uint8)
    images[:, 4, 2] = 255
    spots = jitter(images, shift=1, flip=True)[..., 0].nonzero()
    assert spots[:, 0].tolist() == list(range(400))
    assert set(map(tuple, spots[:, 1:].tolist())) == set(product((3, 4, 5), (1, 2, 3, 5, 6, 7)))


def test_our_adam_takes_the_steps_of_torchs():
    ours = Cnn(channels=(4,)).censor(8, "mean").eval()
    theirs, images = copy.deepcopy(ours), torch.randint(255, (6, 8, 8, 3), dtype=torch.uint8)
    options = {"lr": 0.01, "betas": (0.5, 0.9), "weight_decay": 0.1}
    quick = Adam(ours.parameters(), **options)
    plain = torch.optim.Adam(theirs.parameters(), **options)
    for _ in range(3):
        quick.descend(ours(images).square().mean())
        plain.zero_grad()
        theirs(images).square().mean().backward()
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
