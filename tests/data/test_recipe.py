"""Our augmentation against timm's: each operation on the same parameters, and the parameters drawn."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.datasets import load_sample_image
from timm.data import Mixup, create_transform
from timm.data.random_erasing import RandomErasing

from localformer.cli.settings import compose
from localformer.data.sampling import BatchIndices
from localformer.data.transforms import Preprocessing, RandomView, erase, mirror, mix, resize, shift_and_flip

RECIPE = compose("train_cls", [])
PHOTO = load_sample_image("china.jpg").copy()
# The mean difference allowed, by the start of an operation's name. OpenCV's cubic kernel is not Pillow's.
GREY_LEVELS = {"Shear": 1, "Rotat": 1, "Trans": 0.05, "Sharp": 0.05}


def both(side):
    """Our transform and timm's, as DeiT sets it up."""
    preprocessing = Preprocessing(side, 1, tuple(RECIPE.dataset.mean), tuple(RECIPE.dataset.std))
    deit = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "use_prefetcher": True}
    return RandomView(RECIPE.augment, preprocessing), create_transform(side, is_training=True, **deit)


def assert_one_distribution(ours, theirs):
    for first, second in zip(np.asarray(ours).T, np.asarray(theirs).T, strict=True):
        assert stats.ks_2samp(first, second).pvalue > 1e-3


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize("number", range(15))
def test_each_operation_is_timms(number):
    ours, theirs = both(224)
    mine, peer = ours.distort.ops[number], theirs.transforms[2].ops[number]
    assert (mine.name, len(ours.distort.ops), ours.distort.num_layers) == (peer.name, 15, 2)
    pixels, changes = resize(PHOTO, 224), []
    for seed in range(12):
        random.seed(seed)
        found, state = mine(pixels), random.getstate()
        random.seed(seed)
        expected = np.asarray(peer(Image.fromarray(pixels))).astype(int)
        assert random.getstate() == state
        assert np.abs(found - expected).mean() <= GREY_LEVELS.get(mine.name[:5], 0)
        changes.append(np.abs(expected - pixels).mean())
    assert max(changes) > 0 or mine.name == "AutoContrast"  # the photograph spans the whole range


@pytest.mark.parametrize("crop", [np.s_[:], np.s_[30:140, 7:400], np.s_[200:260, 300:350]])
def test_resizing_and_mirroring_are_pillows(crop):
    expected = np.asarray(Image.fromarray(PHOTO[crop]).resize((224, 224), Image.Resampling.BICUBIC))
    assert np.abs(resize(PHOTO[crop], 224) - expected.astype(int)).max() <= 2
    np.testing.assert_array_equal(mirror(PHOTO[crop]), PHOTO[crop][:, ::-1])


def test_whole_views_are_distributed_timm_image_size():
    def traits(view):
        view = view.astype(float)
        return [
            *view.mean((0, 1)),
            view.std(),
            view[:, :8].mean() - view[:, 8:].mean(),
            view[:8].mean(),
            view[0, 0, 0],
        ]

    ramps = np.uint8(np.dstack([*np.mgrid[:60, :80] * 3, resize(PHOTO, 80)[:60, :, 0]]))
    ours, theirs = both(16)
    assert_one_distribution(
        [traits(ours(ramps, np.random.default_rng(seed))) for seed in range(3000)],
        [traits(np.asarray(theirs(Image.fromarray(ramps))).transpose(1, 2, 0)) for _ in range(3000)],
    )


def test_erasing_is_distributed_timm_image_size():
    def traits(images):
        rows, columns = (images[:, 0].ne(0).any(axis).int() for axis in (2, 1))
        return torch.stack([rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1)], 1)

    ours = erase(torch.zeros(6000, 3, 24, 24), BatchIndices(np.arange(6000)), 0.25)
    theirs = RandomErasing(0.25, mode="pixel", device="cpu")(torch.zeros(6000, 3, 24, 24))
    assert_one_distribution(traits(ours), traits(theirs))
    assert_one_distribution(*(found[found[:, 0] > 0] for found in map(traits, (ours, theirs))))
    assert float(ours[ours != 0].std()) == pytest.approx(1, abs=0.05)


def test_mixing_is_distributed_timm_image_size_and_labels_follow_the_pixels():
    flat = torch.eye(6)[:, :, None, None].repeat(1, 1, 16, 16)
    mixer = Mixup(0.8, 1, label_smoothing=0, num_classes=6)
    ours, theirs = [], []
    for step in range(1500):
        images, weight = mix(flat.clone(), BatchIndices(np.arange(6), step=step), 0.8, 1)
        assert torch.allclose(
            images.mean((2, 3)), weight * torch.eye(6) + (1 - weight) * torch.eye(6).flip(0), atol=1e-5
        )
        ours.append([weight, float(images[0, 0].std() > 1e-3)])
        images, targets = mixer(flat.clone(), torch.arange(6))
        theirs.append([float(targets[0, 0]), float(images[0, 0].std() > 1e-3)])
    assert_one_distribution(ours, theirs)


def test_shifts_are_the_crops_of_a_padded_image_and_all_occur():
    image = torch.randint(1, 256, (4, 4, 3), dtype=torch.uint8)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = {padded[y : y + 4, x : x + 4][:, ::way].tobytes() for y, x in np.ndindex(3, 3) for way in (1, -1)}
    views = shift_and_flip(image.repeat(300, 1, 1, 1), BatchIndices(np.arange(300)), 1, True)
    assert {view.numpy().tobytes() for view in views} == crops
