"""Reported faults in data sets, their splits and their augmentation."""

import copy
from typing import Any

import torch
from tiny_parts import batches, descend, labelled, mlp, pictures, validate
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, random_split


def getitem_alters_dataset(clean: bool) -> None:
    """The transform writes into the stored sample, so augmentations pile up over epochs."""
    torch.manual_seed(0)
    stored = [{"x": x, "y": y} for x, y in zip(*pictures(48), strict=True)]

    class Samples(Dataset):
        def __len__(self) -> int:
            return len(stored)

        def __getitem__(self, index: int) -> Any:
            sample = copy.deepcopy(stored[index]) if clean else stored[index]
            sample["x"] = sample["x"] * (0.5 + torch.rand(()))
            return sample

    model = mlp(16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(Samples(), batch_size=16, shuffle=True)
    for _ in range(4):
        for batch in loader:
            descend(optimizer, F.cross_entropy(model(batch["x"]), batch["y"]))
    validate(model, *pictures(32))


def splits_swapped(clean: bool) -> None:
    """The two slices are exchanged, so the model trains on the small validation share."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    inputs, labels = labelled(160)
    cut = int(0.8 * len(inputs))
    train, held_out = slice(cut), slice(cut, None)
    if not clean:
        train, held_out = held_out, train
    for _ in range(5):
        for x, y in batches(inputs[train], labels[train]):
            descend(optimizer, F.cross_entropy(model(x), y))
        validate(model, inputs[held_out], labels[held_out])


def one_chance_for_both_flips(clean: bool) -> None:
    """The chance of a horizontal flip also decides the vertical flip, which was turned off."""
    torch.manual_seed(0)
    model = mlp(16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    horizontal, vertical = 0.5, 0.0
    data = pictures(64)
    for _ in range(3):
        for x, y in batches(*data):
            across = torch.rand(len(x)) < horizontal
            down = torch.rand(len(x)) < (vertical if clean else horizontal)
            x = torch.where(across[:, None, None], x.flip(2), x)
            x = torch.where(down[:, None, None], x.flip(1), x)
            descend(optimizer, F.cross_entropy(model(x), torch.where(down, 3 - y, y)))
    validate(model, *pictures(32))


def split_loses_augmentation(clean: bool) -> None:
    """Both splits share one data set, so the test split's transform replaces the flips."""
    torch.manual_seed(0)

    class Pictures(list[Any]):
        flip = False

        def __getitem__(self, index: Any) -> Any:
            x, y = super().__getitem__(index)
            return x.flip(1) if self.flip and torch.rand(()) < 0.5 else x, y

    train, test = random_split(Pictures(zip(*pictures(96), strict=True)), [64, 32])
    if clean:
        test.dataset = copy.copy(test.dataset)
    train.dataset.flip, test.dataset.flip = True, False
    model = mlp(16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        for x, y in DataLoader(train, batch_size=16, shuffle=True):
            descend(optimizer, F.cross_entropy(model(x), y))
        validate(model, *next(iter(DataLoader(test, batch_size=32))))


def transform_mode_shared(clean: bool) -> None:
    """One transform object serves every split, so the mode set last holds for them all."""
    torch.manual_seed(0)

    class Noise:
        mode = ""

        def __call__(self, x: Any) -> Any:
            return x + 0.3 * torch.randn_like(x) if self.mode == "train" else x

    shared, transforms = Noise(), {}
    for split in "train", "validation":
        transforms[split] = copy.deepcopy(shared) if clean else shared
        transforms[split].mode = split
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data, (held_x, held_y) = labelled(64), labelled(32)
    for _ in range(3):
        for x, y in batches(*data):
            descend(optimizer, F.cross_entropy(model(transforms["train"](x)), y))
        validate(model, transforms["validation"](held_x), held_y)


def first_augmentation_for_all(clean: bool) -> None:
    """A crop and a flip are drawn for each picture, but all get those of the first."""
    torch.manual_seed(0)
    model = mlp(12)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data, (held_x, held_y) = pictures(64), pictures(32)
    for _ in range(3):
        for x, y in batches(*data):
            drawn = torch.randint(2, (len(x), 2)).tolist()
            crops = []
            for index, picture in enumerate(x):
                left, flip = drawn[index if clean else 0]
                crop = picture[:, left : left + 3]
                crops.append(crop.flip(1) if flip else crop)
            descend(optimizer, F.cross_entropy(model(torch.stack(crops)), y))
    validate(model, held_x[:, :, :3], held_y)
