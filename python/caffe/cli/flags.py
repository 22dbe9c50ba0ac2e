"""Reads the values of flags that several verbs share."""

import argparse

from caffe._core import Error


def required(options: argparse.Namespace, flag: str) -> str:
    value: str | None = getattr(options, flag)
    if not value:
        raise Error(f"{options.verb} needs --{flag} FILE")
    return value


def listed(value: str | None) -> list[str]:
    return [item.strip() for item in (value or "").split(",") if item.strip()]
