"""Draws coloured discs on coloured gradients, adds noise, and writes pictures.npz beside itself.

python examples/denoising/pictures.py
caffe study run examples/denoising/design.toml --out denoising
caffe study report denoising
"""

from pathlib import Path

import numpy as np

COUNT, SIDE, NOISE = 600, 24, 0.2

random = np.random.default_rng(0)
rows, columns = np.mgrid[:SIDE, :SIDE] / SIDE
top, bottom = random.random((2, COUNT, 3, 1, 1))
clean = top + (bottom - top) * rows
for _ in range(3):
    y, x, radius = random.random((3, COUNT, 1, 1, 1))
    is_inside = np.hypot(rows - y, columns - x) < 0.1 + 0.2 * radius
    clean = np.where(is_inside, random.random((COUNT, 3, 1, 1)), clean)
noisy = clean + random.normal(0, NOISE, clean.shape)
np.savez(Path(__file__).with_name("pictures.npz"), x=noisy.astype("f"), y=clean.astype("f"))
print(f"The noisy pictures have a PSNR of {-20 * np.log10(NOISE):.1f} dB")
