from random_faults import run


def test_no_random_fault_above_the_tolerance_passes_and_no_right_conversion_fails():
    counts = run([*range(24), 175, 226, 252, 282, 509])  # few values, a sentinel, and channels of small units
    assert [line for line in counts if line.startswith(("MISSED", "FALSE ALARM"))] == []
    assert counts["faults above the tolerance: failed"] >= 40 and counts["faults within the tolerance: passed"] >= 10
