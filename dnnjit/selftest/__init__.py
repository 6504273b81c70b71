"""Checks of an installation on one device, against the float64 reference."""

from dnnjit.selftest.checks import check_names
from dnnjit.selftest.runner import Outcome, Result, Session
from dnnjit.selftest.samples import Sample, families

__all__ = ["Outcome", "Result", "Sample", "Session", "check_names", "families"]
