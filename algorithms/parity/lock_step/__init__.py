"""Whole short runs of eqxrl and Linen on the same random draws, and tests of those draws."""

from algorithms.parity.lock_step.cases import CASES
from algorithms.parity.lock_step.checks import Check, check_case, digest_case

__all__ = ["CASES", "Check", "check_case", "digest_case"]
