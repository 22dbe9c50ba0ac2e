"""The caffe command on an emulated GPU: PYTHONPATH=tests:tools python -m emulator check."""

import sys

import emulator
from caffe.cli import main

emulator.install(emulator.chosen_card())
sys.exit(main())
