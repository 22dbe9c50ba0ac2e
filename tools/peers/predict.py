"""The usual PyTorch script for a folder of photos: Pillow, a DataLoader and a CSV file.

Its arguments are a TorchScript model, the shorter side, the crop, the folder and the table.
"""

import csv
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image


class Photos(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, folder: str, side: int, crop: int) -> None:
        self.files, self._side, self._crop = sorted(Path(folder).iterdir()), side, crop

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        photo = Image.open(self.files[index]).convert("RGB")
        width, height = (n * self._side // min(photo.size) for n in photo.size)
        left, top = (width - self._crop) // 2, (height - self._crop) // 2
        photo = photo.resize((width, height), Image.Resampling.BILINEAR)
        photo = photo.crop((left, top, left + self._crop, top + self._crop))
        return torch.from_numpy(np.array(photo)).permute(2, 0, 1).float()


def main(model_file: str, side: str, crop: str, folder: str, table: str) -> None:
    model, photos = torch.jit.load(model_file), Photos(folder, int(side), int(crop))
    workers = min(len(os.sched_getaffinity(0)), len(photos) // 32)
    with torch.inference_mode(), Path(table).open("w", newline="") as file:
        loader = torch.utils.data.DataLoader(photos, 32, num_workers=workers)
        batches = (x.contiguous(memory_format=torch.channels_last) for x in loader)
        chances, classes = torch.cat([model(x) for x in batches]).max(1)
        rows = zip(photos.files, classes.tolist(), chances.tolist(), strict=True)
        csv.writer(file).writerows([("file", "class", "probability"), *rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
