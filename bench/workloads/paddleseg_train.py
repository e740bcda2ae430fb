"""Trains PaddleSeg's UNet3+ with PaddleSeg's own loop: batch 1, crops of 1024 x 512, two classes.

The images are generated. Nothing here knows of Tessalloc.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from paddleseg import core, datasets, models, transforms
from PIL import Image

import paddle

IMAGES = 3


def write_dataset(folder: Path) -> datasets.Dataset:
    pixels = np.random.default_rng(0).integers(0, 256, (768, 1024, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "image.jpg")
    Image.fromarray(pixels[..., 0] // 128).save(folder / "label.png")
    (folder / "train.txt").write_text("image.jpg label.png\n" * IMAGES)
    augmentation = [
        transforms.ResizeStepScaling(0.5, 2.0, 0.25),
        transforms.RandomPaddingCrop((1024, 512)),
        transforms.RandomHorizontalFlip(),
        transforms.Normalize(),
    ]
    return datasets.Dataset(
        mode="train",
        dataset_root=str(folder),
        transforms=augmentation,
        num_classes=2,
        train_path=str(folder / "train.txt"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    steps = parser.parse_args().epochs * IMAGES
    model = models.UNet3Plus(num_classes=2)
    optimizer = paddle.optimizer.Momentum(0.0025, parameters=model.parameters(), weight_decay=4e-5)
    with tempfile.TemporaryDirectory() as folder:
        core.train(
            model,
            write_dataset(Path(folder)),
            optimizer=optimizer,
            save_dir=folder,
            iters=steps,
            batch_size=1,
            log_iters=steps + 1,  # PaddleSeg 2.8's log line fails on Paddle 2.6's scalars
            losses={"types": [models.losses.CrossEntropyLoss()], "coef": [1]},
        )
    cuda = paddle.device.cuda
    live, reserved = cuda.max_memory_allocated() >> 20, cuda.max_memory_reserved() >> 20
    print(f"finished {steps} steps: {live} MiB live, {reserved} MiB reserved")


if __name__ == "__main__":
    main()
