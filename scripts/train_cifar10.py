"""Train a quaternion CNN on CIFAR-10, and save its learning curves and confusion matrix."""

from training import main

if __name__ == "__main__":
    main("cifar10", epochs=50)
