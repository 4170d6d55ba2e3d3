"""Work that is spread over forked processes gives what one process would."""

import multiprocessing
import os
import signal
import warnings

import pytest
import torch
from generated import embeddings, loans

import infocensor
from infocensor.auditing.inputs import Options
from infocensor.fitting import search
from infocensor.fitting.choice import choose
from infocensor.fitting.loading import table_dataset
from infocensor.models.methods import METHODS
from infocensor.models.search import Goal
from infocensor.support import processes
from infocensor.support.processes import parallel_map
from infocensor.tables.selection import load_selection


@pytest.fixture
def two_cores(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("Nothing is forked beside a GPU.")
    for module in (processes, search):
        monkeypatch.setattr(module, "usable_cores", lambda: 2)


def in_a_fork(piece):
    """The first task waits until another process has begun the second."""
    begun = multiprocessing.get_context("fork").Event()
    return parallel_map([lambda: begun.wait(60), lambda: begun.set() or piece()])[1]


def test_results_warnings_and_errors_come_back_from_a_fork(two_cores):
    pid, tensor = in_a_fork(lambda: (os.getpid(), torch.arange(3)))
    assert pid != os.getpid() and tensor.tolist() == [0, 1, 2]
    with pytest.warns(UserWarning, match="careful"):
        in_a_fork(lambda: warnings.warn("careful", stacklevel=1))
    with pytest.raises(ZeroDivisionError):
        in_a_fork(lambda: 1 / 0)
    assert not multiprocessing.active_children()


def test_the_task_of_a_fork_that_dies_is_done_again(two_cores):
    here = os.getpid()
    assert in_a_fork(lambda: here == os.getpid() or os.kill(os.getpid(), signal.SIGKILL)) is True


def test_a_failure_here_ends_the_forks(two_cores):
    with pytest.raises(ZeroDivisionError):
        parallel_map([lambda: 1 / 0, signal.pause])
    assert not multiprocessing.active_children()


def test_one_thread_means_no_fork():
    assert parallel_map([os.getpid] * 3) == [os.getpid()] * 3


@pytest.mark.usefixtures("narrow_attackers")
def test_a_fit_and_its_audit_are_the_same_on_two_cores(request):
    def report():
        asked = {"target": "repaid", "sensitive": "sex", "drop": "id", "epochs": 3, "strength": 1}
        return infocensor.fit(loans(300), **asked).report

    alone = report()
    request.getfixturevalue("two_cores")
    assert report() == alone


@pytest.mark.usefixtures("narrow_attackers")
def test_maps_that_are_trained_ahead_change_no_search(request):
    def searched():
        data, _ = table_dataset(load_selection(table, "s", **unset), 0)
        tuned = search.SearchContext.tuned(data, Options(), None, 2)
        candidates = search.HyperparameterSearch(
            tuned, "geometry", METHODS["geometry"], Goal(0.999, None)
        )
        choice = choose([candidates], None)
        return choice.trials, choice.method.censor.mean.bias.tolist(), len(tuned._trained)

    table = embeddings(300)[["s", "e"]]
    unset = dict.fromkeys(["target", "group", "bins", "decimal"]) | {"drop": ()}
    *alone, models = searched()
    request.getfixturevalue("two_cores")
    # No map keeps so many neighbours, so the stronger one that a fork trains is never asked for.
    assert searched() == (*alone, models + 1)
