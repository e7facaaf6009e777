import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # many processes share few cores


@pytest.fixture
def swarm(tmp_path):
    from tests.swarm import Swarm

    with Swarm(tmp_path) as swarm:
        yield swarm


@pytest.fixture
def lab():
    from tests.netlab import Lab

    if reason := Lab.unavailable():
        pytest.skip(reason)
    with Lab() as lab:
        yield lab
