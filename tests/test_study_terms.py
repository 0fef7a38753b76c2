"""What a study says of its own terms, and what it costs: MACs, formats, warnings and Ctrl-C."""

import csv
import json
import warnings

import pytest
import torch
import toy_models
from interrupts import interrupted
from torch import nn
from toy_studies import NAMES, Closeness, by_hand, inputs, masking, network

import approx_linear as al
from approx_linear._interrupts import finishing
from approx_linear.cli import main
from approx_linear.study import stage

INT8, UINT8 = "int8:per=tensor x int8:per=row", "uint8:per=tensor x uint8:per=row"
UNSIGNED = "truncated:columns=6,signed=false"


def drawn(figure):
    return " ".join(t.get_text() for t in figure.findobj(lambda a: hasattr(a, "get_text")))


@pytest.mark.parametrize("study", [al.sweep, al.sensitivity, al.search])
def test_every_report_states_its_share_of_the_macs_and_its_formats(study, tmp_path):
    options = {"max_drop": 1, "budget": 12} if study is al.search else {}
    result = study(network(), NAMES, Closeness(), example=inputs()[:1], layers="[03]", **options)
    assert (result.setup.model_macs, result.setup.mac_share()) == (352, 288 / 352)
    result.to_csv(tmp_path / "table.csv")
    result.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text().replace("&#39;", "'")
    for text in (str(result), page, drawn(result.plot())):
        assert "81.8% of the model's MACs" in text
    assert INT8 in str(result)
    assert INT8 in page
    *_, last = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert float(last["mac_share"]) == (192 if study is al.sensitivity else 288) / 352
    assert last["formats"] == INT8


def test_without_an_example_the_share_is_unknown(tmp_path):
    result = al.sweep(network(), "mitchell", Closeness())
    assert result.setup.mac_share() is None
    for text in (str(result), drawn(result.plot())):
        assert "unknown share of the model's MACs (pass example=)" in text
    result.to_csv(tmp_path / "table.csv")
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert {row["mac_share"] for row in rows} == {"unknown"}


def test_attention_counts_against_the_share_until_it_is_studied():
    tokens = toy_models.tokens()
    without, with_it = (
        al.sweep(toy_models.mixed(), "drum", lambda m: 1, example=tokens, attention=attention)
        for attention in (False, True)
    )
    counted = al.coverage(al.convert(toy_models.mixed(), "drum"), tokens)
    assert without.setup.model_macs == counted.approximate_macs + counted.exact_macs
    assert without.setup.mac_share() < with_it.setup.mac_share() == 1
    assert set(with_it.rows[-1].formats.split(" | ")) == {INT8, "int8:per=tensor x int8:per=tensor"}


def test_both_mappings_of_an_unsigned_circuit_are_swept():
    given = [UNSIGNED, "drum", f"{UNSIGNED}; weight_format=uint4"]
    rows = {r.name: r for r in al.sweep(network(), given, Closeness(), mapping="both").rows}
    wrapped = f"{UNSIGNED} (sign-magnitude)"
    assert [name for name in rows if not rows[name].is_baseline] == [UNSIGNED, wrapped, *given[1:]]
    assert (rows[UNSIGNED].formats, rows[wrapped].formats) == (UINT8, INT8)
    assert rows[wrapped].score == by_hand(al.multiplier(UNSIGNED).sign_magnitude())
    assert rows[wrapped].energy == rows[UNSIGNED].energy == (64 - 21) / 64


def test_sign_and_magnitude_keeps_a_name_a_power_and_a_granularity():
    m = masking(3, signed=False, power_mw=1)
    given = {
        "mine": al.Arithmetic(m, per_token=True),
        "exact": masking(0, signed=False, power_mw=4),
    }
    row = al.sensitivity(network(), given, Closeness(), mapping="sign_magnitude").rows[0]
    assert (row.name, row.energy) == ("mine (sign-magnitude)", 0.25)
    assert row.arithmetic == al.Arithmetic(m.sign_magnitude(), per_token=True)
    with pytest.raises(ValueError, match="mapping is 'all'; pass 'zero_point'"):
        al.sweep(network(), m, Closeness(), mapping="all")


def workload():
    return network(), [inputs()], lambda output, _: output.mean()


def test_the_command_line_sweeps_both_mappings(capsys):
    assert main(["sweep", f"{__name__}:workload", UNSIGNED, "--mapping", "both", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [row["formats"] for row in found["rows"][-2:]] == [UINT8, INT8]
    assert found["mac_share"] == 1


@pytest.mark.parametrize("multiplier", ["drum", "exact_int8"])
def test_a_baseline_that_has_lost_much_warns_and_the_remedy_helps(multiplier):
    model, x = network(), inputs()
    x[0] *= 1000  # One loud token takes the range from all the others.
    expected = model(x)[1:].detach()

    def loss(model):
        return 0.1 + (model(x)[1:] - expected).abs().mean()

    with pytest.warns(UserWarning, match="exact_int8 multiplies exactly.*per_token=True") as seen:
        al.sweep(model, multiplier, loss, higher_is_better=False)
    assert [warning.filename for warning in seen] == [__file__]
    al.convert(model, "exact_int8", per_token=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        al.sweep(model, multiplier, loss, higher_is_better=False)


def test_a_deep_search_measures_blocks_and_seldom_converts(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(60)))
    conversions = []
    convert = stage.apply_choices
    monkeypatch.setattr(stage, "apply_choices", lambda *a: conversions.append(convert(*a)))

    def evaluate(model):  # Only the first layer minds its multiplier.
        return -1.0 * (getattr(model[0], "multiplier", None) in map(al.multiplier, NAMES))

    result = al.search(model, NAMES, evaluate, example=inputs(), budget=85, store=False)
    blocks = result.sensitivity.setup.layers
    assert (len(blocks), blocks[0], result.sensitivity.setup.mac_share()) == (10, "0 to 5", 1)
    assert {row.layer for row in result.sensitivity.rows if row.drop} == {"0 to 5"}
    assert result.best.names == ("exact_int8",) * 6 + ("drum:k=3",) * 54
    assert len(conversions) == 3 + len(blocks)  # Float, and all layers twice.


MEDDLING = {
    "weight": lambda model: model[0].weight.data.mul_(2),
    "buffer": lambda model: model[1].running_var.data.mul_(2),
    "attribute": lambda model: setattr(model[1], "eps", 1.0),
    "hook": lambda model: model[0].register_forward_hook(lambda *call: call[-1] + 1),
    "child": lambda model: model.__setitem__(2, nn.Tanh()),
    "mode": lambda model: model.train(),
    "dtype": lambda model: model.half(),
    "ranges": lambda model: al.calibrate(al.convert(model, "drum"), inputs() / 2),
}


@pytest.mark.parametrize("change", MEDDLING)
def test_what_evaluate_does_to_the_model_reaches_no_later_trial(change):
    closeness = Closeness()

    def evaluate(model):
        score = closeness(model)
        MEDDLING[change](model)
        return score

    rows = al.sweep(network(), NAMES, evaluate, store=False).rows
    assert [row.score for row in rows[2:]] == [by_hand(name) for name in NAMES]


def test_ctrl_c_at_any_moment_leaves_the_model_as_it_was():
    model = al.convert(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), {"0": "drum"})
    before, x = (repr(model), model(inputs())), inputs()

    def sweep():
        al.sweep(model, "mitchell", lambda m: m[1].bias.add_(1)[0], example=x, store=False)

    at = 1
    while interrupted(sweep, at, every=50):
        assert (repr(model), model.training, torch.is_grad_enabled()) == (before[0], True, True)
        assert torch.equal(model(x), before[1])
        at += 131
    assert at > 1000


def test_ctrl_c_at_every_line_of_the_guard_lets_it_finish():
    at, steps = 1, []

    def guarded():
        finishing(lambda: steps.append("work"), lambda: steps.append("finish"))

    while interrupted(guarded, at, every=1):
        assert steps in ([], ["finish"], ["work", "finish"])
        at, steps[:] = at + 1, []
    assert at > 10


class Assorted(nn.Module):
    """A recurrent layer, a transposed convolution, a bare parameter and a Gram matrix."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.up = nn.LSTM(8, 6, batch_first=True), nn.ConvTranspose1d(4, 3, 3, stride=2)
        self.mix = nn.Parameter(torch.randn(13, 5))

    def forward(self, x):
        y = self.up(self.lstm(x)[0]) @ self.mix
        return y @ y.mT


@pytest.mark.parametrize("matmul", [False, True])
def test_a_study_reaches_the_sites_that_its_example_shows(matmul):
    model, x = Assorted(), inputs().view(8, 4, 8)
    expected, before = model(x).detach(), repr(model)

    def evaluate(model):
        return -(model(x) - expected).norm().item()

    options = {"example": x, "max_drop": 1e3, "budget": 30, "store": False}
    result = al.search(model, NAMES, evaluate, matmul=matmul, **options)
    assert repr(model) == before
    assert result.setup.model_macs - sum(result.setup.macs.values()) == (0 if matmul else 8 * 45)
    for row in result.sweep.rows[1:]:
        chosen = {"matmul": row.name} if matmul else {}
        assert row.score == evaluate(al.convert(Assorted(), row.name, example=x, **chosen).eval())
    for point in result.points[-3:]:
        assert point.score == evaluate(al.convert(Assorted(), point.assignment, example=x).eval())


def test_an_assignment_needs_no_example_for_the_sites_that_it_leaves_in_float():
    x = inputs().view(8, 4, 8)
    result = al.search(Assorted(), NAMES, lambda m: 1, example=x, layers="up", budget=8)
    assert al.convert(Assorted(), result.best.assignment).up.multiplier.name == "drum:k=3"


def test_a_share_that_leaves_an_operator_out_is_an_upper_bound():
    model = network()
    model.register_forward_hook(lambda _, __, out: torch.fft.rfft(out))
    result = al.sweep(model, "drum", lambda m: 1, example=inputs())
    assert result.setup.uncounted == ("aten::_fft_r2c",)
    assert "at most 100% of the model's MACs" in str(result)
