"""Reading XLA's plan for a GPU, and the verdict on it."""

import pytest

from algorithms.parity import gpu_counts
from algorithms.parity.gpu_counts.thunks import count_listing, trip_counts
from algorithms.parity.gpu_counts.verdict import judge

# In XLA's own layout, in which "condition:" is not indented.
LISTING = """
001: kCustomCall    [source       | next=002 (1)] kCustomCall
002: kWhile         [prev=001 (1) | sink        ]
condition:
    003: kCustomKernel [source | sink] loop_compare_fusion grid: [1, 1, 1]
  body:
    000: kCommandBuffer [source | next=009 (1)]
        004: kCopy         [source | sink] kCopy
        005: kConditional  [source | sink]
          false_branch:
            006: kCustomKernel [source | sink] loop_add_fusion
            007: kCustomKernel [source | sink] loop_add_fusion_1
          true_branch:
            No thunks.
    009: kAsyncStart [source | sink]
        010: kDynamicSliceFusion [source | sink]
            011: kCopy [source | sink] kCopy
    012: kAsyncDone [source | sink]
    013: kConditional [source | sink]
      false_branch:
        No thunks.
      true_branch:
        014: kCopy [source | sink] kCopy
"""


def test_a_loop_counts_its_body_as_often_as_it_runs():
    program = '  %while.7 = (s32[]) while(%t), backend_config={"known_trip_count":{"n":"10"}}'
    trips = trip_counts(program, 'profile_annotation: "while.7"\n    thunk_id: 2\n')
    assert count_listing(LISTING, trips) == (10, 1 + 10 * 5, 1 + 10 * 3)


def test_a_loop_of_unknown_length_is_no_pass():
    with pytest.raises(ValueError, match="loop of unknown length"):
        count_listing(LISTING, {})


def test_a_dump_that_cannot_be_read_is_no_pass():
    with pytest.raises(ValueError, match="lists no thunks"):
        count_listing("another format", {})


@pytest.mark.parametrize(
    ("worse", "passed"),
    [
        ({"waits": 4 * 80, "mebibytes": 104}, True),
        ({"waits": 4000}, False),
        ({"kernels": 101}, False),
        ({"launches": 101}, False),
        ({"mebibytes": 106}, False),
    ],
)
def test_each_count_can_fail_its_case(worse, passed):
    linen = {"waits": 0, "kernels": 100, "launches": 100, "mebibytes": 100}
    case = judge("dqn-CartPole-v1-x1", {"eqxrl": linen | worse, "Linen": linen})
    assert case["passed"] == passed
    assert ("FAIL" not in gpu_counts.section([case])) == passed
