"""The PyTorch models that qcaffe is checked and timed against."""
