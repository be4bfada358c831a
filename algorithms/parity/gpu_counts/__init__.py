"""What each side would ask of an H100, counted by XLA's compiler. No GPU is needed."""

from algorithms.parity.gpu_counts.cases import CASES
from algorithms.parity.gpu_counts.verdict import check_case, digest_case, is_available, section

__all__ = ["CASES", "check_case", "digest_case", "is_available", "section"]
