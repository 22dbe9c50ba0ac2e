"""Checks a device's kernels against the plain CPU path, so that no wrong number is believed."""

from caffe.engine.selfcheck.families import FAMILIES, Family
from caffe.engine.selfcheck.guard import Guard
from caffe.engine.selfcheck.judging import Cpu, Gpu, Subject, Verdict, check

__all__ = ["FAMILIES", "Cpu", "Family", "Gpu", "Guard", "Subject", "Verdict", "check"]
