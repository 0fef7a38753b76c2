"""Stored scores: resumed after a kill, never stale, and shared among ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from toy_studies import NAMES, Closeness, by_hand, inputs, masking, network

import approx_linear as al
from approx_linear.study.store import Store

TESTS = Path(__file__).parent


@pytest.fixture
def store(tmp_path):
    return tmp_path / "scores.jsonl"


def calls(store, model=None, multipliers="drum", **options):
    """How often a sweep calls evaluate: 2 from the store, and 3 without."""
    evaluate = Closeness()
    al.sweep(network() if model is None else model, multipliers, evaluate, store=store, **options)
    return evaluate.calls


def test_a_finished_study_is_used_again_only_under_a_name(store):
    assert [calls(store), calls(store)] == [3, 3]
    assert [calls(store, data=name) for name in ("v1", "v1", "v2", None, "v1")] == [3, 2, 3, 3, 2]
    assert calls(store, multipliers=["drum", "mitchell"], data="v1") == 3
    assert calls(store, multipliers=al.multiplier("drum").replace(name="same"), data="v1") == 2
    assert calls(store, al.freeze(al.convert(network(), "kulkarni")), data="v1") == 2


def test_the_cache_is_the_default_store_and_keeps_only_what_can_serve(tmp_path, monkeypatch):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path))
    assert [calls(False, data="v1"), calls(True), *tmp_path.rglob("*.jsonl")] == [3, 3]
    assert [calls(True, data="v1"), calls(True, data="v1")] == [3, 2]


class Agreement:
    """1 for the float model on any rows, so that its score gives no change away."""

    def __init__(self, rows, stop_after=None):
        self.x, self.stop_after, self.calls = inputs()[:rows], stop_after, 0
        self.y = network()(self.x).detach()

    def __call__(self, model):
        if self.calls == self.stop_after:
            raise KeyboardInterrupt
        self.calls += 1
        return 1 - (model(self.x) - self.y).abs().mean()


def scores_of(evaluate, study=al.sweep, **options):
    return [row.score for row in study(network(), NAMES, evaluate, **options).rows]


@pytest.mark.parametrize("data", [None, "v1"])
def test_a_score_that_comes_out_otherwise_starts_the_study_afresh(data, store):
    with pytest.raises(KeyboardInterrupt):
        scores_of(Agreement(4, stop_after=4), store=store, data=data)
    changed, again = Agreement(32), Agreement(32)
    assert scores_of(changed, store=store, data=data) == scores_of(Agreement(32), store=False)
    assert scores_of(again, store=store, data=data) == scores_of(Agreement(32), store=False)
    assert (changed.calls, again.calls) == (5, 2 if data else 5)


def test_a_study_resumes_however_often_it_was_stopped_and_whatever_ran_between(store):
    for stop_after in (3, 4):
        with pytest.raises(KeyboardInterrupt):
            scores_of(Agreement(32, stop_after), al.sensitivity, store=store)
        scores_of(Agreement(32), store=store)
    last = Agreement(32)
    found = scores_of(last, al.sensitivity, store=store)
    assert found == scores_of(Agreement(32), al.sensitivity, store=False)
    assert last.calls == 2 + 9 - 4


def test_gradient_tables_are_part_of_the_key(store):
    def slope(model):
        x = inputs().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(model(x).sum(), x)[0].sum()

    m, ones = al.multiplier("drum"), torch.ones(256, 256)
    given = {"up": m.with_gradients(ones, ones), "down": m.with_gradients(-ones, -ones), "own": m}
    alone = [al.sweep(network(), each, slope, store=False).rows[-1] for each in given.values()]
    together = al.sweep(network(), given, slope, store=store, data="v1").rows[2:]
    assert [row.score for row in together] == [row.score for row in alone]
    assert len({row.score for row in together}) == 3


def sweep_until_killed(store):
    closeness = Closeness()

    def evaluate(model):
        if closeness.calls == int(os.environ.get("KILL_AFTER", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        return closeness(model)

    return al.sweep(network(), NAMES, evaluate, store=store), closeness.calls


def test_a_killed_sweep_resumes_in_another_process(store):
    code = f"import test_store; test_store.sweep_until_killed({str(store)!r})"
    path = os.pathsep.join(map(str, [TESTS, Path(al.__file__).parents[1], *sys.path]))
    environment = {**os.environ, "KILL_AFTER": "3", "PYTHONPATH": path}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -9
    with store.open("a") as file:
        file.write('\n{"format": "approx_linear.scores", "version": 1, "key": "cut sh')
    result, count = sweep_until_killed(store)
    assert count == 4  # The float model, one stored score, and the two multipliers that were left.
    assert [row.score for row in result.rows[2:]] == [by_hand(name) for name in NAMES]
    assert sweep_until_killed(store)[1] == 5


CHANGES = {
    "weight": lambda model: model[3].weight.data[0, 0].add_(1e-6),
    "buffer": lambda model: model[1].running_var.mul_(2),
    "unsaved buffer": lambda model: model.register_buffer("b", torch.ones(1), persistent=False),
    "attribute": lambda model: setattr(model[1], "eps", 0.1),
    "structure": lambda model: model.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model[0].register_forward_hook(lambda *call: call[-1] + 1),
    "dtype": lambda model: model.bfloat16(),
    "ranges": lambda model: al.calibrate(al.convert(model, "exact_int8"), inputs()),
    "option": lambda model: al.convert(model, "exact_int8", per_token=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_scored_anew(change, store):
    model, seen = network(), []

    def evaluate(model):  # The float score cannot give the change away.
        seen.append(None)
        return 1

    for _ in range(2):
        al.sweep(model, "drum", evaluate, store=store, data="v1")
    assert len(seen) == 3 + 2
    CHANGES[change](model)
    al.sweep(model, "drum", evaluate, store=store, data="v1")
    assert len(seen) == 3 + 2 + 3


def test_an_edited_file_is_scored_anew(store, tmp_path):
    for bits in (4, 8):
        masking(bits).save(tmp_path / "mine.npy")
        found = al.sweep(network(), tmp_path / "mine.npy", Closeness(), store=store, data="v1")
        assert found.rows[-1].score == by_hand(masking(bits))


def test_the_float_score_gives_away_a_changed_file(store, tmp_path):
    def evaluate(model):
        return float((tmp_path / "data").read_text())

    for value in (1, 2):
        (tmp_path / "data").write_text(str(value))
        assert al.sweep(network(), "drum", evaluate, store=store, data="").rows[2].score == value


def test_version_1_stays_readable(store):
    shutil.copy(TESTS / "data" / "scores_v1.jsonl", store)
    Store(store).add("c" * 64, 1 / 3)
    assert Store(store).read() == {"a" * 64: 0.9175, "b" * 64: -torch.inf, "c" * 64: 1 / 3}


def test_version_2_stays_readable(store):
    shutil.copy(TESTS / "data" / "scores_v2.jsonl", store)
    assert Store(store).read() == {"c0/r1/k2": 0.25}


def test_a_study_shares_a_file_of_version_1_and_leaves_its_scores(store):
    shutil.copy(TESTS / "data" / "scores_v1.jsonl", store)
    before = Store(store).read()
    assert calls(store) == 3
    assert Store(store).read() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,score\n", "not a store"),
        (json.dumps({"format": "approx_linear.scores", "version": 3}), "upgrade approx_linear"),
    ],
)
def test_other_files_are_refused_and_left_alone(text, message, store):
    store.write_text(text)
    with pytest.raises(ValueError, match=message):
        calls(store)
    assert store.read_text() == text


def small_search(evaluate, **options):
    options |= {"example": inputs(), "max_drop": 0.05, "budget": 30}
    return al.search(network(), NAMES, evaluate, **options).points


def study_on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    model, evaluate, found = nn.parallel.DistributedDataParallel(network()), Closeness(), {}
    for run in ("first", "second"):
        rows = al.sweep(
            model, NAMES, evaluate, store=f"{folder}/scores{rank}.jsonl", data="v1"
        ).rows
        found[run] = [row.score for row in rows[2:]], evaluate.calls
    found["search"] = [point.score for point in small_search(evaluate, store=False)]

    def fails_on_one(model):
        return 1 / (1 - rank * isinstance(model[0], al.ApproxLinear))

    with pytest.raises((RuntimeError, ZeroDivisionError)[rank], match="division by zero"):
        al.sweep(network(), NAMES, fails_on_one, store=False)
    with pytest.raises(ValueError, match="all of the data"):
        al.sweep(network(), NAMES, lambda model: rank, store=False)
    if rank == 0:
        found["alone"] = calls(False, distributed=False)
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_share_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(study_on_rank, (tmp_path,), nprocs=2)
    scores = [by_hand(name) for name in NAMES]
    searched = [point.score for point in small_search(Closeness(), store=False)]
    expected = {"first": [scores, 1 + 2], "second": [scores, 1 + 2 + 1], "search": searched}
    checked = {"second": [scores, 1 + 2 + 2], "alone": 3}  # The first rank checks a stored score.
    assert json.loads((tmp_path / "0.json").read_text()) == expected | checked
    assert json.loads((tmp_path / "1.json").read_text()) == expected
