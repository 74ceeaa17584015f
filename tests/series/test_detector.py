"""The detectors themselves, on synthetic curves."""

from functools import partial

import numpy as np
import pytest
import torch

from trainrig.models import DistanceDetector, ViewDetector
from trainrig.models.detector import base
from trainrig.models.detector.distances import Neighbours, squared_distances
from trainrig.models.detector.features import Measured
from trainrig.models.detector.views import VIEWS
from trainrig.tasks.inspection import is_above
from trainrig.tasks.threshold import Threshold, tail_of

BOTH = pytest.mark.parametrize("kind", [ViewDetector, DistanceDetector])
PLACE = torch.linspace(0, 1, 48, dtype=torch.float64)[:, None]
BUMP = torch.exp(-(((PLACE - 0.6) / 0.06) ** 2))


def waves(records, channels=1, seed=0):
    """Sines that vary in phase and amplitude, with noise."""
    random = np.random.RandomState(seed)
    phase, gain = random.randn(2, records, 1, channels)
    clean = np.sin(2 * np.pi * (PLACE.numpy() + 0.01 * phase)) * (1 + 0.05 * gain)
    return torch.from_numpy(clean + 0.1 * random.randn(*clean.shape))


class Fit:
    def __init__(self, curves, kind=ViewDetector, steady_columns=False, **more):
        self.model = kind()
        self.model.steady_columns = steady_columns
        self.found = found = self.model.learn([Measured(curves, **more)])
        self.tails = {"train": tail_of(found.scores.numpy(), whole=True)}

    def __call__(self, curves, **more):
        return self.model(Measured(curves, **more))

    def threshold(self, rate=0.01):
        return Threshold.of(self.tails, rate, self.found.fence or np.inf).value

    def flagged(self, curves, rate=0.01, **more):
        return is_above(self(curves, **more).score, self.threshold(rate)).float().mean().item()

    @property
    def suspects(self):
        return set(self.found.positions[self.found.groups >= 0].tolist())


@pytest.fixture(scope="module")
def clean():
    return Fit(waves(400))


def test_new_normal_records_are_flagged_at_about_the_rate_asked_for(clean):
    # A threshold from 400 records and a share of 1,500 have a standard error of 0.023 and 0.0056.
    assert clean.flagged(waves(1500, seed=1), 0.2) == pytest.approx(0.2, abs=0.05)
    assert clean.flagged(waves(1500, seed=1), 0.01) <= 0.022


def table_rows(records, categories, seed):
    """Two Gaussian columns, and a column for each of some equally common categories."""
    random = np.random.RandomState(seed)
    numbers, kinds = random.randn(records, 2), random.randint(categories, size=records)
    return torch.from_numpy(np.c_[numbers, np.eye(categories)[kinds]])[:, None]


def test_the_tails_of_a_clean_table_are_not_taken_for_faults():
    fits = [Fit(table_rows(300, 2, seed), steady_columns=True) for seed in range(100, 106)]
    assert np.mean([fit.flagged(table_rows(2000, 2, seed=9)) for fit in fits]) <= 0.014
    assert np.mean([len(fit.suspects) for fit in fits]) <= 2


@pytest.mark.parametrize("categories", [2, 16])
def test_neither_rare_categories_nor_faults_in_training_hide_a_table_s_faults(categories):
    rows, faults = table_rows(300, categories, seed=0), table_rows(100, categories, seed=1)
    rows[:6, 0, 0] += 8
    faults[:, 0, 0] += 8
    fit = Fit(rows, steady_columns=True)
    assert set(range(6)) <= fit.suspects and len(fit.suspects) <= 12
    assert fit.flagged(faults) >= 0.95


@pytest.mark.parametrize("count", [2, 12])
def test_faults_among_the_training_records_are_suspects_and_hide_no_other(clean, count):
    heights = torch.linspace(0.8, 1.5, 100)[:, None, None]
    curves, faults = waves(400), waves(100, seed=2) + heights * BUMP
    curves[:count] += heights[:: 100 // count][:count] * BUMP
    dirty = Fit(curves)
    assert set(range(count)) <= dirty.suspects
    assert len(dirty.suspects) <= count + 3
    assert dirty.flagged(faults) >= clean.flagged(faults) - 0.03 >= 0.95
    assert dirty.flagged(waves(500, seed=1)) <= 0.025


def test_a_quick_fit_learns_from_some_records_and_finds_the_faults_among_all(monkeypatch):
    monkeypatch.setattr("trainrig.models.detector.model.MOST_REFERENCES", 200)
    monkeypatch.setattr("trainrig.models.detector.model.QUICK_RECORDS", 400)
    curves = waves(600)
    curves[:12] += torch.linspace(0.9, 1.5, 12)[:, None, None] * BUMP
    quick = Fit(curves, partial(ViewDetector, quick_fit=True))
    assert quick.model.normal.outlines.shape[1] == 200
    assert sorted(quick.found.positions.tolist()) == list(range(600))
    assert set(range(12)) <= quick.suspects
    assert len(quick.suspects) <= 16
    assert quick.flagged(waves(100, seed=2) + BUMP) >= 0.95
    assert quick.flagged(waves(500, seed=1)) <= 0.025


@pytest.mark.parametrize("value", [9999, 32767, 9.9e37])
def test_one_wild_sample_in_training_leaves_the_detector_as_it_was(value):
    curves, new = waves(100), waves(50, seed=1) + torch.linspace(0, 1, 50)[:, None, None] * BUMP
    spoiled = torch.cat([curves, curves[:1] * 0.9])
    spoiled[100, 20] = value
    before, after = Fit(curves), Fit(spoiled)
    assert after.suspects == before.suspects | {100}
    assert after(new).score == pytest.approx(before(new).score, rel=0.25, abs=0.5)


@pytest.mark.parametrize("jitter", [0, 0.002])
def test_copies_among_the_training_records_do_not_tighten_the_threshold(jitter):
    curves = waves(130).repeat(3, 1, 1) + jitter * waves(390, seed=3)
    assert Fit(curves).flagged(waves(600, seed=1), 0.05) <= 0.09


def test_a_rare_variant_is_one_group_of_suspects_and_one_trusted_record_makes_it_normal():
    curves, variants = waves(400), waves(300, seed=1) + BUMP
    curves[:12] += BUMP
    found = Fit(curves).found
    assert set(found.positions[found.groups == 1].tolist()) == set(range(12))
    labelled = Fit(curves, trusted=torch.arange(400) == 5)
    assert labelled.flagged(variants) <= 0.05
    assert labelled.flagged(variants - 2 * BUMP) == 1


@pytest.mark.parametrize(("shortest", "are_suspects"), [(300, False), (150, True)])
def test_a_rare_program_of_fixed_duration_stays_normal_and_early_stops_do_not(
    shortest, are_suspects
):
    samples = 500 + 5 * torch.from_numpy(np.random.RandomState(0).randn(400))
    samples[:12] = torch.linspace(shortest, 302, 12)
    extent = torch.stack([samples, 0 * samples, samples - 1], dim=1)
    found = Fit(waves(400), extent=extent).suspects & set(range(12))
    assert found == (set(range(12)) if are_suspects else set())


def test_the_threshold_lies_below_a_few_faults_but_follows_scores_that_have_all_moved():
    normal = np.linspace(0, 2, 1000)
    dirty = {"train": tail_of(np.r_[normal, np.full(30, 9.0)], whole=True)}
    assert Threshold.of(dirty, 0.01, fence=3).value == 2
    moved = {"val": tail_of(normal + 2, whole=True)}
    assert Threshold.of(moved, 0.01, fence=3).value == pytest.approx(3.98, abs=0.005)


def test_a_fault_of_shape_is_seen_where_the_amplitude_varies_widely():
    gains = torch.from_numpy(np.random.RandomState(0).lognormal(0, 1, (300, 1, 1)))
    fit = Fit(waves(200) * gains[:200])
    faults = (waves(100, seed=1) + BUMP) * gains[200:]
    assert fit.flagged(faults) >= 0.9
    assert VIEWS[fit(faults).view.mode().values] == "shape"


def test_channels_that_stop_moving_together_are_blamed_on_their_relation():
    noise = torch.randn(240, 48, 3, generator=torch.Generator().manual_seed(0))
    curves = noise[..., :1] + 0.2 * noise[..., 1:]
    fit, mixed = Fit(curves[:200]), torch.stack([curves[200:220, :, 0], curves[220:, :, 1]], dim=2)
    assert fit.flagged(mixed) == 1
    assert {VIEWS[view] for view in fit(mixed).view} == {"relation"}


def test_a_fault_in_one_of_many_channels_is_caught_and_its_channel_named():
    fit, faults = Fit(waves(100, 12)), waves(40, 12, seed=1)
    faults[..., 7:8] += 0.8 * BUMP
    assert fit.flagged(faults) >= 0.9
    assert fit(faults).channel.tolist() == [7] * 40


def test_a_change_of_a_process_parameter_that_never_varied_is_flagged():
    parameters = torch.stack([torch.linspace(0, 1, 60), torch.full((60,), 4.0)], dim=1)
    fit, new = Fit(waves(60), parameters=parameters), waves(1, seed=1)
    assert fit.flagged(new, parameters=torch.tensor([[0.5, 4.0]])) == 0
    assert fit.flagged(new, parameters=torch.tensor([[0.5, 4.1]])) == 1
    assert VIEWS[fit(new, parameters=torch.tensor([[0.5, 4.1]])).view] == "parameters"


def test_the_number_of_idle_cores_changes_no_digit(monkeypatch):
    shared = Fit(waves(40, channels=2)).model.state_dict()
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    alone = Fit(waves(40, channels=2)).model.state_dict()
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


@pytest.mark.parametrize("values", [2, 10_000])
def test_many_rows_have_the_neighbours_that_topk_finds_even_among_ties(values):
    random = torch.Generator().manual_seed(0)
    references, rows = torch.randint(values, (2, 2, 300, 4), generator=random).float()
    (neighbours := Neighbours()).fit(references, 300)
    relative = squared_distances(rows, references) / neighbours.reach.square()[:, None]
    assert neighbours(rows)[1].equal(relative.topk(5, largest=False).indices)


def test_a_curve_that_is_no_number_is_never_normal(clean):
    curves = waves(2, seed=1)
    curves[:, 5, 0] = torch.tensor([torch.nan, torch.inf])
    assert clean.flagged(curves) == 1


@BOTH
def test_the_saved_detector_stops_growing_with_the_training_set(monkeypatch, kind):
    monkeypatch.setattr(base, "MOST_RECORDS", 100)
    curves = torch.randn(600, 1, 2, generator=torch.Generator().manual_seed(0))
    models = [kind() for _ in range(3)]
    for model, count in zip(models, (50, 300, 600), strict=True):
        model.learn(map(Measured, curves[:count].split(64)))
    sizes = [sum(map(torch.numel, model.buffers())) for model in models]
    assert sizes[0] < sizes[1] == pytest.approx(sizes[2], rel=0.05)


@BOTH
@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e3)])
def test_scores_do_not_depend_on_a_channel_s_unit(kind, factor, offset):
    curves = torch.randn(40, 20, 2, generator=torch.Generator().manual_seed(0))
    changed = curves * torch.tensor([factor, 1]) + torch.tensor([offset, 0])
    before, after = (Fit(c[:30], kind)(c[30:]).score for c in (curves, changed))
    assert after == pytest.approx(before, abs=0.01)


@BOTH
@pytest.mark.parametrize("records", [1, 2, 30])
@pytest.mark.parametrize("rows", [2, 20])
def test_identical_training_curves_pass_their_twin_and_flag_any_other(kind, records, rows):
    curves = torch.stack([torch.linspace(0, 1, rows), torch.full((rows,), 0.1)], dim=1)
    fit = Fit(curves.expand(records, -1, -1), kind)
    twin, other, huge = fit(torch.stack([curves, curves + 0.2, curves * 1e30])).score
    assert twin <= fit.threshold() < other <= huge < torch.inf


@pytest.mark.parametrize("low", [13, 16, 19])
def test_two_tight_kinds_in_a_small_table_are_both_normal(low):
    heights = 10 + 5 * (np.arange(32) >= low) + np.random.RandomState(low).rand(32)
    fit = Fit(torch.from_numpy(heights).view(-1, 1, 1))
    new = torch.tensor([10.5, 15.5, 13, 30]).view(-1, 1, 1)
    assert (fit(new).score > fit.threshold()).tolist() == [False, False, True, True]


@BOTH
def test_scoring_takes_no_cumulative_sum_of_floats_which_cuda_cannot_repeat(kind):
    fit = Fit(waves(30), kind)
    with torch.profiler.profile(record_shapes=True) as profile:
        fit(waves(3, seed=1))
    calls = [(event.name, event.input_dtypes[:1]) for event in profile.events()]
    assert ("aten::topk", ["float"]) in calls
    assert [kind for name, kind in calls if "cumsum" in name and kind != ["long int"]] == []
