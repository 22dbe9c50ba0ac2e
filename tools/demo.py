"""Install qcaffe in .venv, and train a quaternion CNN on the digits that come with it."""

import shutil

from environment import install, run

if __name__ == "__main__":
    install(["cuda"] if shutil.which("nvidia-smi") else [])
    run("caffe", "new", "mnist/FQReLU-QIP-1", "runs/demo", "--data=mnist-sample", "--epochs=20")
    run("caffe", "train", "--solver", "runs/demo/solver.prototxt")
