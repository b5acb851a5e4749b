from itertools import combinations
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from readers import rotation
from readers.image_splits import assign_folds
from readers.images import ImageRecord
from readers.splits import select_probe_values, select_source_values
from support import write_domains, write_emnist, write_smallnorb

import data
from harness.run.pipeline import load_task
from harness.settings import resolve_settings

ELEVATIONS = range(30, 71, 5)
ANGLES = range(181)
AGES = range(0, 91, 10)


def test_split_count_is_13():
    assert len(set(data.SPLITS)) == 13


@pytest.mark.parametrize(
    ("split", "angles", "elevations", "ages"),
    [
        ("P1S1", [0, 180], [30, 70], [0, 90]),
        ("P2S1", [22.5, 157.5], [35, 65], [10, 80]),
        ("P3S2", [45, 135], [40, 60], [20, 70]),
        ("P4S4", [67.5, 112.5], [45, 55], [30, 60]),
    ],
)
def test_source_values_match_paper_positions(split, angles, elevations, ages):
    assert select_source_values(split, ANGLES, discrete=False) == angles
    assert select_source_values(split, ELEVATIONS) == elevations
    assert select_source_values(split, AGES) == ages


def test_source_values_break_ties_outwards():
    assert select_source_values("P2S1", [0.1, 0.2, 0.3, 0.4, 0.5]) == [0.1, 0.5]


@given(
    st.sampled_from(data.SPLITS),
    st.sampled_from([ELEVATIONS, ANGLES, AGES]),
    st.integers(1, 200),
    st.integers(0, 2**32 - 1),
)
def test_probe_values_are_stratified_and_exclude_sources(split, values, count, seed):
    sources = select_source_values(split, values, discrete=values is not ANGLES)
    low, high = sources
    is_in_segment = {
        "S1": lambda value: True,
        "S2": lambda value: value < high,
        "S3": lambda value: low < value < high,
        "S4": lambda value: value < low,
    }[split[2:]]
    candidates = [value for value in values if value not in sources and is_in_segment(value)]
    config = data.DataConfig("any", split, probes=count, seed=seed)
    probes = select_probe_values(config, values, sources)

    assert probes == select_probe_values(config, values, sources) == sorted(set(probes))
    assert len(probes) == min(count, len(candidates)) > 0
    strata = torch.tensor(candidates).tensor_split(len(probes))
    assert all(probe in stratum for probe, stratum in zip(probes, strata, strict=True))


def test_probe_values_depend_on_seed():
    configs = [data.DataConfig("any", seed=seed) for seed in range(5)]
    selections = {tuple(select_probe_values(config, ANGLES, [22.5, 157.5])) for config in configs}
    assert len(selections) == 5


def collect_image_bytes(domains):
    return {x.numpy().tobytes() for d in domains for x in d.inputs[torch.arange(len(d.inputs))]}


@pytest.mark.parametrize("split", data.SPLITS)
@pytest.mark.parametrize("dataset", ["smallnorb", "emnist", "folder"])
def test_source_probe_validation_and_test_images_are_disjoint(monkeypatch, dataset, split):
    # With rotation disabled, an image has the same bytes at every angle.
    monkeypatch.setattr("torchvision.transforms.v2.functional.rotate", lambda x, *_: x)
    writers = {
        "smallnorb": write_smallnorb,
        "emnist": write_emnist,
        "folder": lambda root: write_domains(root, "012345678"),
    }
    writers[dataset](Path("files"))
    test_task, validation_task = (
        data.load_task(data.DataConfig(dataset, split, "files", validate=validate))
        for validate in (False, True)
    )
    for task, held_out in (
        (test_task, [test_task.test_domains]),
        (validation_task, [validation_task.test_domains, test_task.test_domains]),
    ):
        groups = [
            collect_image_bytes(task.sources),
            *(collect_image_bytes([probe]) for probe in task.probes),
        ]
        groups += map(collect_image_bytes, held_out)
        assert task.probes and all(groups)
        assert all(a.isdisjoint(b) for a, b in combinations(groups, 2))
        assert not {source.name for source in task.sources} & set(task.target_names)


def test_smallnorb_validation_holds_out_instances_without_test_files():
    train = write_smallnorb(Path("files"))["train"]
    for path in Path("files").glob("*testing*"):
        path.unlink()
    for seed, instance in enumerate([4, 6, 7, 8, 9]):
        task = data.load_task(
            data.DataConfig("smallnorb", data_dir="files", seed=seed, validate=True)
        )
        assert collect_image_bytes(task.test_domains) == {
            x.tobytes() for x in train["dat"][train["info"][:, 0] == instance]
        }


def test_rotation_target_grid_is_independent_of_probes():
    write_emnist(Path("files"))
    task = data.load_task(data.DataConfig("emnist", "P3S1", "files", probes=8))
    assert task.target_names == [str(angle) for angle in range(0, 181, 5) if angle not in (45, 135)]
    assert {d.name for d in task.sources + task.probes} <= {d.name for d in task.test_domains}


def test_rotate_images_is_anticlockwise_about_centre():
    x = torch.randint(256, (3, 1, 6, 6), generator=torch.Generator().manual_seed(0)).byte()
    for quarter_turns in range(3):
        assert torch.equal(
            rotation.TransformedImages(data.rotate_images, x, 90 * quarter_turns)[torch.arange(3)],
            x.rot90(quarter_turns, (2, 3)),
        )


@given(st.sets(st.tuples(st.sampled_from("012"), st.sampled_from("ab"), st.integers(0, 20))))
def test_assign_folds_groups_views_of_one_image(triples):
    records = [ImageRecord("", age, person, str(i)) for age, person, i in sorted(triples)]
    folds = {
        (record.label, record.name, fold)
        for record, fold in zip(records, assign_folds(records), strict=True)
    }
    assert len(folds) == len({(record.label, record.name) for record in records})
    assert sum(fold == 0 for *_, fold in folds) == len(folds) // 5


@pytest.mark.parametrize("shared_names", [True, False])
def test_assign_folds_stratifies_by_domain_and_class(shared_names):
    strata = [(domain, label) for domain in "012" for label in "ab"]
    records = [
        ImageRecord("", domain, label, str(i) if shared_names else f"{i}{domain}")
        for domain, label in strata
        for i in range(10)
    ]
    folds = torch.tensor(assign_folds(records)).view(6, 10)
    assert all(stratum.bincount().tolist() == [2] * 5 for stratum in folds)


def test_probe_order_is_shuffled_for_methods_that_use_domain_index():
    def load_probe_values(method, seed):
        return [d.attribute for d in load_task(resolve_settings(method=method, seed=seed)).probes]

    orders = {
        tuple(torch.tensor(load_probe_values("trajectory", seed)).argsort().tolist())
        for seed in (0, 1)
    }
    assert len(orders - {tuple(range(8)), tuple(range(8))[::-1]}) == 2
    assert sorted(load_probe_values("trajectory", 0)) == load_probe_values("cda", 0)
