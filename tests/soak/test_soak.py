import pytest

from tests.soak.rounds import FAULTS, soak


@pytest.mark.jobs
def test_each_fault_once():
    assert soak(len(FAULTS)).keys() == FAULTS.keys()
