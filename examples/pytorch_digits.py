"""A quaternion CNN for digits in plain PyTorch. With Orkis's layers, only one import differs."""

import torch
from torch import nn

from caffe.data import named

# from core_qnn.quaternion_layers import QuaternionConv, QuaternionLinear
from caffe.nn import QuaternionConv, QuaternionLinear


def digits(split: str) -> torch.utils.data.TensorDataset:
    """Grey becomes the quaternion (0, grey, grey, grey)."""
    pixels, labels = named.load("mnist-sample", split)
    grey = torch.tensor(pixels).float() / 255
    images = torch.cat([torch.zeros_like(grey), grey, grey, grey], 1)
    return torch.utils.data.TensorDataset(images, torch.tensor(labels).long())


def main(epochs: int = 5) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(
        QuaternionConv(4, 32, kernel_size=5, stride=2),
        nn.ReLU(),
        QuaternionConv(32, 64, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        QuaternionLinear(64 * 5 * 5, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    batches = torch.utils.data.DataLoader(digits("train"), batch_size=50, shuffle=True)
    test_images, test_labels = digits("test").tensors
    for epoch in range(epochs):
        for images, labels in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
        with torch.no_grad():
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean().item()
        print(f"Epoch {epoch + 1}: {accuracy:.1%} of the test digits are right")
    return accuracy


if __name__ == "__main__":
    main()
