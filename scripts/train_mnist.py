"""Train a quaternion CNN on MNIST, and save its learning curves and confusion matrix."""

from training import main

if __name__ == "__main__":
    main("mnist", epochs=10)
