"""The trajectory method recovers synthetic shifts, and reports none where there is none."""

import copy
import io
import lzma
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import IMAGE_FLAGS, REPOSITORY, load_result, make_tiny_trainer
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as V

import cda
import data
from harness import shifts
from methods import trajectory
from methods.trajectory import Curve, flow

X, Y = data.generate_glyphs(per_class=120, seed=0)
PERMUTATION = torch.randperm(len(X), generator=torch.Generator().manual_seed(0))
X, Y = X[PERMUTATION] / 255, Y[PERMUTATION]
SOURCE_X, TARGET_X = X.tensor_split(2)
SOURCE_Y = Y[: len(SOURCE_X)]
IMAGE_SIZE = X.shape[-1]
MAGNITUDES = [0, 0.7, 1, 0.2, 0.45]  # the shift's magnitude in S1, S2 and three probes


def warp_affine(x, angle=0, scale=1, translate=(0, 0)):
    return V.affine(x, -angle, list(translate), scale, [0], V.InterpolationMode.BILINEAR)


def tint_images(x, u):
    return torch.cat([x, 0.3**u * x, x + 0.2 * u * (1 - x)], 1)


def fit_curve(domains, **options):
    torch.manual_seed(0)
    curve = Curve(len(domains), reach=1, **options)
    curve.fit(domains)
    return curve


def make_shifted_domains(transform, magnitudes=MAGNITUDES, target_x=TARGET_X):
    """Return a domain for each of `magnitudes`, shifted by `transform`. No two share an image."""
    return list(map(transform, [SOURCE_X, *target_x.tensor_split(len(magnitudes) - 1)], magnitudes))


def compute_relative_error(curve, transform, domain, magnitude):
    """Return the error of images transformed from S1 to `domain`, relative to no transform."""
    x, expected = transform(X[:32], 0), transform(X[:32], magnitude)
    actual = curve.transform_images(x, *curve.points[[0, domain], None].expand(2, 32, 9))
    return (actual - expected).square().mean() / (x - expected).square().mean()


WARPS = {
    "rotation": lambda x, u: warp_affine(x, angle=-150 * u),
    "swirl": lambda x, u: shifts.warp_images(x, lambda grid: shifts.swirl_grid(grid, 4 * u)),
    "bend": lambda x, u: shifts.warp_images(x, lambda grid: shifts.bend_grid(grid, u)),
    "rotation, scale and translation": lambda x, u: warp_affine(x, 50 * u, 0.7**u, (3 * u, 0)),
    "non-square, in colour": lambda x, u: warp_affine(tint_images(V.pad(x, [6, 0]), 0), 90 * u),
}
PHOTOMETRIC_TRANSFORMS = {
    "blur": lambda x, u: V.gaussian_blur(x, 11, 0.01 + 2 * u),
    "lighting": lambda x, u: 0.3**u * x + 0.4 * u,
    "lighting, in colour": tint_images,
}


def mark_slow_except(fast_name, names):
    return [
        pytest.param(name, marks=[] if name == fast_name else pytest.mark.slow) for name in names
    ]


@pytest.mark.parametrize("name", mark_slow_except("rotation", WARPS))
def test_curve_recovers_warp_and_order_from_unpaired_images(name):
    curve = fit_curve(make_shifted_domains(WARPS[name]))
    assert "warp" in curve.transforms
    assert_close(curve.places / curve.places.max(), torch.tensor(MAGNITUDES), atol=0.06, rtol=0)
    assert all(
        compute_relative_error(curve, WARPS[name], d, MAGNITUDES[d]) < 0.15 for d in (1, 2, 4)
    )


@pytest.mark.parametrize("name", mark_slow_except("blur", PHOTOMETRIC_TRANSFORMS))
def test_curve_recovers_photometric_transform_without_warp(name):
    curve = fit_curve(make_shifted_domains(PHOTOMETRIC_TRANSFORMS[name]))
    assert name.partition(",")[0] in curve.transforms and "warp" not in curve.transforms
    assert compute_relative_error(curve, PHOTOMETRIC_TRANSFORMS[name], 2, 1) < 0.05
    assert curve.places.argmax() == 2


@pytest.mark.slow
def test_curve_recovers_noise_variance():
    curve = fit_curve(make_shifted_domains(lambda x, u: x + 0.2 * u * torch.randn(x.shape)))
    assert "noise" in curve.transforms and "warp" not in curve.transforms
    assert 0.2**2 < curve.points[2, 2] < 2.5 * 0.2**2


@pytest.mark.slow
def test_curve_resolves_180_degree_direction_from_probes():
    for sign in -1, 1:
        curve = fit_curve(make_shifted_domains(warp_affine, [0, 180 * sign, 50 * sign, 110 * sign]))
        assert curve.places.argsort().tolist() == [0, 2, 3, 1]


@pytest.mark.slow
def test_warp_is_robust_to_class_imbalance():
    curve = fit_curve(
        make_shifted_domains(warp_affine, [0, 70, 30], TARGET_X[Y[len(SOURCE_X) :] < 3])
    )
    assert compute_relative_error(curve, warp_affine, 1, 70) < 0.15


@pytest.mark.parametrize("probe_count", [3, 100])
def test_curve_is_identity_without_shift(probe_count):
    curve = fit_curve([*SOURCE_X.chunk(2), *TARGET_X.tensor_split(probe_count)])
    assert not curve.transforms and not curve.sample_points(99).any()
    assert torch.equal(curve.augment_along_curve(X[:9], 0), X[:9])


@pytest.mark.parametrize(
    "x",
    [TARGET_X[:3], TARGET_X[:0], pytest.param(0 * TARGET_X[:40], marks=pytest.mark.slow)],
    ids=["few", "none", "blank"],
)
def test_curve_has_no_warp_for_degenerate_probe(x):
    curve = fit_curve([*SOURCE_X.chunk(2), x])
    assert curve.points.isfinite().all() and "warp" not in curve.transforms


@pytest.mark.slow
def test_curve_has_no_warp_for_non_geometric_shift():
    curve = fit_curve(make_shifted_domains(lambda x, u: x.flip(3) * x if u else x))
    assert "warp" not in curve.transforms


@pytest.mark.slow
def test_curve_groups_small_probes_by_attribute_value():
    angles = [0, 0, *(120 * torch.rand(200, generator=torch.Generator().manual_seed(0))).tolist()]
    domains = list(map(warp_affine, [*SOURCE_X.chunk(2), *TARGET_X.tensor_split(200)], angles))
    times = fit_curve(domains, places=angles).points[:, 0]
    assert torch.stack([times, torch.tensor(angles)]).corrcoef()[0, 1].abs() > 0.98


def make_curve(points, **options):
    curve = Curve(len(points), reach=0.5, **options)
    curve.set_points(
        torch.nn.functional.pad(torch.tensor(points).float(), (0, 7)), flow.IDENTITY_FLOW
    )
    return curve


@settings(max_examples=25)
@given(st.lists(st.integers(-60, 200), min_size=1, max_size=6), st.sampled_from([-1, 1]))
def test_curve_interpolates_in_order_and_extrapolates(probe_times, sign):
    times = torch.tensor([0, 120, 60, -30, 170, *probe_times]) / 100
    curve = make_curve([[sign * time, 0] for time in times.tolist()])
    assert_close(curve.places, times)
    u = torch.tensor([-0.5, 0, 0.3, 1, 1.5])
    assert_close(curve.interpolate_points(u)[:, 0], sign * times.min().lerp(times.max(), u))


def test_curve_passes_through_probe_and_samples_beyond_ends():
    torch.manual_seed(0)
    curve = make_curve([[0, 0], [1, 0], [0.5, 0.2]])
    assert_close(curve.interpolate_points(torch.tensor([0.25]))[0, :2], torch.tensor([0.25, 0.1]))
    time = curve.sample_points(20_000)[:, 0]
    outside_fraction = 0.15 + 0.85 * (2 / 3) / (1 + 2 / 3)  # with a margin of 1/3 at each end
    assert (time - 0.5).abs().gt(0.5).float().mean() == pytest.approx(outside_fraction, abs=0.01)
    assert -0.5 <= time.min() < -0.45 and 1.45 < time.max() <= 1.5


def make_encoder():
    return cda.Encoder(1, IMAGE_SIZE, (4,), 16)


def make_trainer(make_network=make_encoder, class_count=10, probe_count=3, steps=12, **options):
    torch.manual_seed(0)
    model = cda.Model(make_network(), 16, class_count, hidden=32)
    return trajectory.Method(model, cda.Config(device="cpu", steps=steps), probe_count, **options)


def make_rotated_data(probe_indices=(0, 1, 2), rows=slice(None)):
    """Return sources at 0 and 80 degrees, and probes at 100, -30 and 50 with `probe_indices`."""
    parts = TARGET_X.tensor_split(3)
    probes = torch.cat(list(map(warp_affine, parts, (100, -30, 50))))
    domain = torch.tensor(probe_indices).repeat_interleave(torch.tensor([len(x) for x in parts]))
    sources = [(warp_affine(SOURCE_X, angle)[rows], SOURCE_Y[rows]) for angle in (0, 80)]
    return *sources, (probes[rows], domain[rows])


@pytest.mark.slow
def test_training_is_invariant_to_probe_and_row_order():
    first = make_trainer()
    cda.fit(first, *make_rotated_data())
    renumbered = make_trainer()
    cda.fit(renumbered, *make_rotated_data(probe_indices=(2, 0, 1)))
    sorted_by_class = make_trainer()
    cda.fit(sorted_by_class, *make_rotated_data(rows=SOURCE_Y.argsort()))
    assert_close(first.model.state_dict(), renumbered.model.state_dict(), atol=0, rtol=0)
    assert (first.order(), renumbered.order()) == ([3, 0, 4, 1, 2], [2, 0, 3, 1, 4])
    assert_close(sorted_by_class.curve.places, first.curve.places, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "checkpoint_step",
    [pytest.param(2, marks=pytest.mark.slow), 7],
    ids=["collecting", "augmenting"],
)
def test_interrupted_training_resumes_exactly(checkpoint_step):
    uninterrupted = make_trainer()
    saved = io.BytesIO()

    def save_checkpoint(_):
        if uninterrupted.step == checkpoint_step:
            torch.save([uninterrupted.state_dict(), torch.get_rng_state()], saved)

    cda.fit(uninterrupted, *make_rotated_data(), report=save_checkpoint)
    state, rng_state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    resumed = make_trainer()
    resumed.load_state_dict(state)
    torch.set_rng_state(rng_state)
    cda.fit(resumed, *make_rotated_data())
    assert "warp" in resumed.curve.transforms
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("step", [2, 7, 12], ids=["collecting", "halfway", "finished"])
def test_affine_curve_state_is_migrated(step):
    """The file holds states of the earlier affine method, from `make_tiny_trainer` as below."""
    stored = lzma.decompress((REPOSITORY / "tests/formats/trajectory-affine.pt.xz").read_bytes())
    state, order = torch.load(io.BytesIO(stored), weights_only=True)[step]
    trainer, streams = make_tiny_trainer("trajectory", steps=12, queue_size=4)
    trainer.load_state_dict(state)
    assert trainer.step == step and trainer.findings(range(4)) == {"order": order}
    assert all(torch.equal(x, state[f"model.{k}"]) for k, x in trainer.model.state_dict().items())
    if step < 12:
        cda.fit(trainer, *streams)
        assert "curve" in trainer.findings(range(4))


@pytest.mark.slow
def test_training_without_curve_equals_source_only():
    trajectory_trainer = make_trainer()
    config = cda.Config(device="cpu", steps=12, weight_decay=2 * cda.Config.weight_decay)
    baseline_trainer = cda.SourceOnly(copy.deepcopy(trajectory_trainer.model), config)
    sources = [
        list(zip(SOURCE_X[i::2].split(50), SOURCE_Y[i::2].split(50), strict=True)) for i in (0, 1)
    ]
    for trainer in trajectory_trainer, baseline_trainer:
        cda.fit(trainer, *sources, (TARGET_X, torch.arange(len(TARGET_X)) % 3))
    assert_close(
        trajectory_trainer.model.state_dict(), baseline_trainer.model.state_dict(), atol=0, rtol=0
    )
    assert trajectory_trainer.findings("abcde")["curve"].startswith("none")


@pytest.mark.slow
def test_sources_can_be_halves_of_one_domain():
    trainer = make_trainer()
    *_, probes = make_rotated_data()
    cda.fit(trainer, *zip(SOURCE_X.chunk(2), SOURCE_Y.chunk(2), strict=True), probes)
    assert [d for d in trainer.order() if d != 1] == [3, 0, 4, 2]


def make_vectors(drift):
    y = torch.arange(300) % 3
    return 4 * torch.eye(8)[y] + drift + torch.randn(300, 8), y


def fit_on_vectors(probes, domain, **options):
    trainer = make_trainer(lambda: torch.nn.Linear(8, 16), 3, int(domain.max()) + 1, 80, **options)
    cda.fit(trainer, make_vectors(0), make_vectors(3), (probes, domain))
    return trainer


def test_vector_order_is_estimated_without_attribute_values():
    torch.manual_seed(0)
    probes = torch.cat([make_vectors(d)[0] for d in (4, 1, 2)])
    domain = torch.arange(900) // 300
    trainer = fit_on_vectors(probes, domain)
    x, y = make_vectors(5)
    assert (cda.predict(trainer.model, x).argmax(1) == y).float().mean() > 0.9
    assert trainer.order() == [0, 3, 4, 1, 2] and not trainer.curve.points.any()
    seconds = [1.7e9 + second for second in (0, 1, 4, 3, 2)]
    assert fit_on_vectors(probes, domain, places=seconds).order() == [0, 1, 4, 3, 2]


@pytest.mark.parametrize("places", [[0, 1], [0, 1, 2, 3, math.nan]])
def test_invalid_attribute_values_are_rejected(places):
    with pytest.raises(ValueError, match="places must be 5 finite numbers"):
        make_trainer(places=places)


@pytest.mark.parametrize("domain", [torch.tensor([1.0, 0.0]), torch.tensor([-1, 0])])
def test_invalid_probe_index_is_rejected(domain):
    with pytest.raises(ValueError, match="an integer from 0 to"):
        fit_on_vectors(torch.zeros(2, 8), domain)


@pytest.mark.slow
def test_run_beats_source_only_and_reports_curve(run_command):
    output = run_command("--method trajectory --split P3S4 --probes 2 --steps 200 --out run")
    assert load_result()["accuracy"] > 98 and load_result("run/source-only")["accuracy"] < 92
    order = load_result()["order"]
    assert order == sorted(order, key=float) and ", ".join(order) in output.out
    assert load_result()["curve"] == ["warp"]
    with Image.open("run/curve.png") as image:
        assert image.width > 300


def test_run_trains_on_image_directory(run_command, image_directory):
    output = run_command(f"{IMAGE_FLAGS} --method trajectory --steps 40 --out run")
    assert output.status == 0 and "none, so it trained on the sources alone" in output.out
    assert load_result()["accuracy"] == 100 and sorted(load_result()["order"]) == ["a", "b", "p"]
    assert run_command("--out run --predict photos/z/left").out.count('"class": "left"') == 5


@pytest.mark.parametrize("shift", shifts.TRANSFORMS)
def test_shift_magnitude_increases_with_attribute(shift):
    original = (255 * X[:9]).byte()
    rows = torch.arange(9)
    magnitudes = (0.5, 0.55, 1) if shift in ("swirl", "shear", "bend", "mix") else (0, 0.1, 1)
    shifted = [
        data.TransformedImages(shifts.get_transform(shift), original, u)[rows] for u in magnitudes
    ]
    zero_mse, small_mse, large_mse = ((x.float() - original).square().mean() for x in shifted)
    assert zero_mse == 0
    if shift == "none":
        assert large_mse == 0
    else:
        assert 0 < small_mse < large_mse


def test_known_shift_augmentation_covers_full_range():
    torch.manual_seed(0)
    batch = {"x": torch.zeros(400, 1, 2, 2), "y": torch.arange(400)}
    (augmented,) = shifts.augment_batches(lambda x, u: x + 255 * u, iter([batch]))
    assert (
        augmented["x"].min() < 0.05 and augmented["x"].max() > 0.95 and augmented["y"] is batch["y"]
    )
