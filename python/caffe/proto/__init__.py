"""Caffe's schema, and its text and binary files."""

from typing import Any, TypeAlias

# The message classes are made at run time.
Message: TypeAlias = Any
