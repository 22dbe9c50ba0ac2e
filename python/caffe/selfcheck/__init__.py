"""Checks a device's kernels against the plain CPU path, so that no wrong number is believed."""

from caffe.selfcheck.families import FAMILIES, Family
from caffe.selfcheck.guard import Guard
from caffe.selfcheck.judging import Cpu, Gpu, Subject, Verdict, check

__all__ = ["FAMILIES", "Cpu", "Family", "Gpu", "Guard", "Subject", "Verdict", "check"]
