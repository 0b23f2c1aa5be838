"""Errors, intervals and verdicts where the usual linear picture of a fit fails."""

import csv
import json
import pickle

import numpy as np
import pytest

from osculate import Fit, FitError, compare_fits, curve_fit, fit_likelihood, fit_many
from osculate.cli.main import main

T = np.linspace(0, 10, 60)
DECAY, START = "a*exp(-t/tau) + c", {"a": 30, "tau": 1, "c": 1}


def noise(seed, size, deviation=1.0):
    return np.random.default_rng(seed).normal(0, deviation, size)


Y = 40 * np.exp(-T / 2) + 5 + noise(0, 60)


@pytest.mark.parametrize("start", [[0, 0], [0, 1], [0, 2]])
def test_a_slope_of_zero_through_symmetric_data_is_no_success(start):
    x, y = np.tile([-1, 1, 1, -1.0], 5), np.arange(20.0) // 4
    with pytest.raises(FitError):
        curve_fit("a*x + b", x, y, start, 1, sigma_x=1)


def runaway(**options):
    group, t = np.repeat(np.arange(20), 10), np.tile(np.linspace(0, 6, 10), 20)
    y = 3 * np.exp(-t / 2) + 1 + noise(3, 200, 0.05)
    y[group == 7] = 3 - 0.05 * t[:10] ** 2
    return curve_fit(DECAY, t, y, [1, 1, 0], by=group, bounds={"tau": (0, None)}, **options)


@pytest.mark.parametrize(
    "options", [{"maxfev": 2000}, {"sigma": 0.05, "sigma_x": 1e-3}, {"constraints": ["a >= -5"]}]
)
def test_a_runaway_group_is_named_whatever_the_options(options):
    with pytest.raises(FitError, match="the group '7'"):
        runaway(**options)


def test_a_constraint_may_stop_a_runaway_group():
    assert runaway(constraints=["tau <= 10"]).params["tau[7]"] == pytest.approx(10)


def decay(t, a, tau, c):
    return a * np.exp(-t / tau) + c


@pytest.mark.parametrize("model", [DECAY, decay])
def test_json_survives_sorted_keys(model):
    fit = curve_fit(model, T, Y, START)
    fields = json.loads(fit.to_json())
    again = Fit.from_json(json.dumps(fields, sort_keys=True), None if model is DECAY else model)
    assert again.stderr == pytest.approx(fit.stderr)
    assert again.predict([1.0]).value == pytest.approx(fit.predict([1.0]).value)
    if fields.pop("model_parameters", None):
        with pytest.raises(ValueError, match="reordered"):
            Fit.from_json(json.dumps(fields, sort_keys=True))


def test_json_keeps_a_complex_sigma():
    def model(w, r, c):
        return r / (1 + 1j * w * c)

    z = model(T, 100, 0.5) + noise(1, 60) + 3j * noise(2, 60)
    fit = curve_fit(model, T, z, [90, 1], sigma=1 + 3j)
    band = Fit.from_json(fit.to_json(), model).predict([1.0]).prediction
    np.testing.assert_allclose(band, fit.predict([1.0]).prediction)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_tie_has_its_error_where_covariances_are_not_kept(jac):
    x = np.arange(82.0) // 2
    model = " + ".join(f"p{k}*exp(-(x - {k})^2)" for k in range(41))
    ys, given = noise(0, (2, 82)), {"p0": [1] * 41, "tied": {"p40": "p0 + p1"}, "jac": jac}
    fits, fit = fit_many(model, x, ys, **given), curve_fit(model, x, ys[1], **given)
    assert fits.x[1] == pytest.approx(fit.x)
    assert fits.stderr[1] == pytest.approx(list(fit.stderr.values()), rel=1e-5)


def one_group_at_a_time(t, a, tau):
    return float(a) * np.exp(-t / tau)


def test_a_pickle_of_groups_with_errors_in_x_opens_whole():
    group, y = np.arange(60) % 3, Y - 5
    fit = curve_fit(one_group_at_a_time, T, y, [30, 1], 1, by=group, shared="tau", sigma_x=0.05)
    again = pickle.loads(pickle.dumps(fit))
    assert again.predict([1.0], by=1).value == pytest.approx(fit.predict([1.0], by=1).value)
    assert again.interval("tau") == pytest.approx(fit.interval("tau"), rel=1e-4)


@pytest.mark.parametrize("successes", [0, 10])
def test_a_proportion_on_the_edge_has_the_error_of_one_count(successes):
    y = np.full(10, successes)
    fit = curve_fit("p + 0*x", T[:10], y, [0.5], loss="binomial", trials=10)
    assert fit.stderr["p"] == pytest.approx(1 / 100, rel=0.01)


def test_proportions_given_as_counts_draw_a_warning():
    with pytest.warns(UserWarning, match="looks like proportions"):
        curve_fit("p + 0*x", T, 0 * T + 0.35, [0.5], loss="binomial", trials=20)


def test_trials_broadcast_against_a_table_of_counts():
    counts, trials = np.tile([1, 2, 3, 4], (3, 1)), [4, 8, 12, 16]
    fit = curve_fit(
        lambda x, p: p + x, np.zeros((3, 4)), counts, [0.5], loss="binomial", trials=trials
    )
    assert (fit.x[0], fit.stderr["p"]) == pytest.approx((0.25, np.sqrt(0.25 * 0.75 / 120)))


@pytest.mark.parametrize(
    ("model", "start"),
    [
        ("c + (d - c)*x^n/(h^n + x^n)", [0.05, 0.95, 2, 2]),
        ("top*x/(h + x) + c", [0.9, 2, 0.05]),
        ("a*(1 - exp(-x/k)) + c", [0.9, 3, 0.05]),
    ],
)
def test_a_binomial_fit_needs_no_start(model, start):
    x, counts = np.array([0, 0.5, 1, 2, 4, 8, 16]), np.array([1, 2, 5, 9, 15, 18, 20])
    unaided, aided = (
        curve_fit(model, x, counts, p0, loss="binomial", trials=20) for p0 in (None, start)
    )
    assert unaided.cost == pytest.approx(aided.cost, rel=1e-5)


def test_a_quantity_that_is_flat_at_the_fit_has_its_whole_interval():
    fit = curve_fit(DECAY, T, Y, START)
    low, high = fit.interval("c")
    assert fit.interval("max(c, 5.5)") == pytest.approx((5.5, high), rel=1e-5)
    assert fit.interval("min(c, 5.4)") == pytest.approx((low, 5.4), rel=1e-5)
    assert fit.interval("max(c, 9)") == (9, 9)
    circle = fit_likelihood(
        lambda a, b: 50 * ((a - 2) ** 2 + b**2), {"a": 1, "b": 0.1}, constraints=["a^2 + b^2 == 1"]
    )
    assert circle.interval("a") == pytest.approx((1 - 1.96**2 / 400, 1), abs=1e-5)


def test_an_interval_through_a_pole_holds_both_branches():
    fit = curve_fit(DECAY, T, Y, START)
    for quantity in ("1/(c - 5.4)", "a/(c - 5.6)"):
        assert fit.interval(quantity) == (-np.inf, np.inf)
    assert fit.interval("1/(c - 5)") == pytest.approx(
        1 / (np.flip(fit.interval("c")) - 5), rel=1e-3
    )


def test_errors_in_x_make_x_part_of_the_data():
    x, y = T + noise(1, 60, 0.3), 5 * T + noise(2, 60, 0.2)
    fit, other = (curve_fit("a*x + b", one, y, [4, 0], 0.2, True, sigma_x=0.3) for one in (x, T))
    assert np.isnan(fit.r_squared)
    with pytest.raises(ValueError, match="differ in `xdata`"):
        compare_fits(fit, other)
    band = fit.predict([5.0])
    deviation = np.sqrt(0.2**2 + (0.3 * fit.params["a"]) ** 2 + band.stderr**2)
    assert band.prediction[1] - band.value == pytest.approx(1.96 * deviation, rel=1e-3)


def test_an_inequality_counts_in_a_comparison_as_a_bound_does():
    bounded = curve_fit(DECAY, T, Y, START, bounds={"c": (None, 5.46)})
    fit = curve_fit(DECAY, T, Y, START, constraints=["c <= 5.46"])
    for one in (fit, Fit.from_json(fit.to_json()), pickle.loads(pickle.dumps(fit))):
        assert (one.free_parameters, one.aic) == pytest.approx((3, bounded.aic))
    assert fit.to_frame().status["c"] == "set by a constraint"
    both = curve_fit(DECAY, T, Y, START, constraints=["c <= 5", "a == 20*tau"])
    assert (len(both.active), both.free_parameters) == (2, 2)


@pytest.mark.parametrize(("seed", "count"), [(0, 201), (1, 201), (4, 201), (2, 200)])
def test_a_likelihood_with_kinks_has_the_errors_of_its_overall_curvature(seed, count):
    u = np.random.default_rng(seed).laplace(1, 2, count)
    fit = fit_likelihood(
        lambda m, b: np.log(2 * b) + np.abs(u - m) / b, {"m": 0, "b": 1}, bounds={"b": (0, None)}
    )
    error = fit.params["b"] / np.sqrt(count)  # Fisher's, for both.
    assert fit.stderr["m"] == pytest.approx(error, rel=0.35)
    assert fit.stderr["b"] == pytest.approx(error, rel=0.1)


def test_robust_criteria_agree_with_the_test():
    for seed in range(6):
        y = 40 * np.exp(-T / 2) + 5 + noise(seed, 60) + 30 * (np.arange(60) % 10 == 0)
        fits = [
            curve_fit(DECAY, T, y, START, loss="soft_l1", fixed=one) for one in (None, {"c": 4})
        ]
        found = compare_fits(fits)
        assert found.bic[1] - found.bic[0] == pytest.approx(found.statistic - np.log(60))


@pytest.mark.filterwarnings("ignore:Covariance")
def test_a_likelihood_determines_a_sum_of_undetermined_parameters():
    u = 1 + noise(0, 200, 2)
    fit = fit_likelihood(lambda a, b: 0.5 * ((u - a - b) / 2) ** 2, {"a": 0, "b": 1})
    assert fit.derive("a + b").stderr == pytest.approx(2 / np.sqrt(200), rel=1e-3)
    assert fit.derive("a - b").stderr == np.inf


GROUP = np.arange(60) % 3


def test_missing_labels_and_emptied_groups_are_named():
    for by in (["u", "v"] * 29 + ["u", np.nan], np.ma.masked_array(GROUP, T == 10)):
        with pytest.raises(ValueError, match=r"by\[59\] names no group"):
            curve_fit(DECAY, T, Y, START, by=by)
    with pytest.raises(ValueError, match="group '1' has too few points"):
        curve_fit(DECAY, T, np.where(GROUP == 1, np.nan, Y), START, by=GROUP, nan_policy="omit")
    with pytest.raises(FitError, match=r"the group '[012]' of") as caught:
        curve_fit("a + b*x", T, Y, [1, 1], by=GROUP, constraints=["a <= 1", "a >= 2"])
    assert str(caught.value).count("start nearer") == 1
    with pytest.raises(ValueError, match="Relate groups by a constraint"):
        curve_fit(DECAY, T, Y, START, by=GROUP, tied={"a[2]": "2*a[1]"})


def test_labels_are_found_by_value_and_printed_safely():
    fit = curve_fit(DECAY, T, Y, START, by=1.0 * GROUP)
    assert fit.predict([0.0], by=2).value == pytest.approx(fit.derive("a + c").value[2])
    fit = curve_fit("a + b*x", T + 100, Y, by=np.array(["\x1b[2J", "v", "w"])[GROUP])
    assert "Strong correlations" in str(fit)
    assert "\x1b" not in str(fit)


def test_a_function_that_sorts_is_applied_to_each_fit_alone():
    a = np.array([1.0, 3, 2, 4])
    fits = fit_many("a + b*x", T, a[:, None] + 9 * T)
    assert fits.derive(lambda a, b: np.sort([a, b])[0]).value == pytest.approx(a)


def test_panels_run_along_the_predictor_that_varies_and_count_all_hidden_points():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    table = {"d": GROUP + 1.0, "t": T, "y": (GROUP + 1) * (Y - 5)}
    axes = curve_fit("y ~ a*d*exp(-t/tau)", table, by="d", shared=["a", "tau"]).plot(logy=True)
    axes = axes.ravel()
    figure = axes[0].figure
    assert {"t"} == {ax.get_xlabel() for ax in axes} - {""}
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in axes))]
    texts = [text.get_text() for legend in legends for text in legend.get_texts()]
    assert f"data ({np.sum(Y <= 5)} not positive, not shown)" in texts
    pyplot.close(figure)


@pytest.fixture
def command(tmp_path, capsys):
    """Fit three lines through the origin, with slopes of about -1, 1 and 3."""
    rows = zip(GROUP, T, (2 * GROUP - 1) * T + noise(0, 60, 0.1), strict=True)
    (file := tmp_path / "runs.csv").write_text(
        "run,t,y\n" + "".join(f"{run},{t},{y}\n" for run, t, y in rows)
    )

    def run(*options):
        status = main(["fit", str(file), "y ~ a*t + b", "--by", "run", *options])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("shared", [(), ("--shared", "b")])
def test_one_group_without_an_interval_loses_no_others(command, shared):
    status, out, err = command("--interval", "log(a)", *shared)
    assert (status, out.count(" to ")) == (0, 2)
    assert "There is no interval of" in err


def test_separate_fits_show_a_parameter_on_its_bound(command):
    assert command("--bounds", "a=:2")[1].count("on a bound: a") == 1
    rows = csv.DictReader(command("--bounds", "a=:2", "--csv")[1].splitlines())
    assert [row["on_bound"] for row in rows] == ["", "", "a"]


def test_an_open_end_in_the_csv_is_a_number_and_no_formula(command):
    rows = csv.DictReader(command("--shared", "b", "--interval", "1/b", "--csv")[1].splitlines())
    *_, low, high = list(rows)[-1].values()
    assert (low, float(low), float(high)) == ("-1e999", -np.inf, np.inf)


def test_names_and_numbers_in_options(command):
    options = "--derive", "h=2*a", "k=h + h", "--sigma", "0.1", "--absolute-sigma", "--json"
    last = json.loads(command(*options)[1])["groups"][2]
    assert last["derived"]["k"]["value"] == pytest.approx(4 * last["params"]["a"])
    assert last["stderr"]["a"] == pytest.approx(0.1 / (T[2::3].std() * np.sqrt(20)))
    for clash in (("--derive", "run=2*a"), ("--interval", "a=100*b")):
        assert "cannot give the name" in command(*clash)[2]
    rows = csv.DictReader(command("--shared", "b", "--interval", "1/a[2]", "--csv")[1].splitlines())
    assert float(list(rows)[-1]["value"]) == pytest.approx(1 / 3, rel=0.01)


def test_tied_parameters_of_many_fits_have_covariances():
    tied = {"c": "a/8", "d": "tau*a/100"}
    fit = curve_fit(DECAY + " + d", T, Y, START, tied=tied)
    fits = fit_many(DECAY + " + d", T, Y[None], START, tied=tied)
    assert fits.covariances[0] == pytest.approx(fit.covariance[np.triu_indices(4, 1)], rel=1e-4)


def test_a_constraint_between_two_groups_leaves_the_covariance_small():
    group, x = np.repeat(np.arange(300), 4), np.tile(np.arange(4.0), 300)
    y = group + (0.5 + group % 2) * x + noise(2, 1200, 0.1)
    model, options = "a + b*x + c*x^2", {"p0": [1, 1, 0], "shared": "c"}
    fit = curve_fit(model, x, y, by=group, constraints=["a[0] == a[1]"], **options)
    assert fit.covariance.shared.shape[1] <= 4
    design = np.eye(300)[group]
    design = np.hstack([design, design * x[:, None], x[:, None] ** 2])
    merged = np.column_stack([design[:, 0] + design[:, 1], design[:, 2:]])
    inverse = np.linalg.inv(merged.T @ merged) * fit.chi_squared / (1200 - 600)
    np.testing.assert_allclose(fit.covariance.toarray()[1:, 1:], inverse, rtol=1e-5, atol=1e-10)
