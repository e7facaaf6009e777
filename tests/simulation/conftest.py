import gc
import logging
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.simulation import schedules, toys


@pytest.fixture
def play(monkeypatch, caplog):
    """Plays a scenario for one seed, in a folder in memory where there is one. A failure names the seed."""
    toys.shrink(monkeypatch)
    caplog.set_level(logging.ERROR)

    def play_seed(scenario, seed, **options):
        folder = Path(tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
        try:
            return schedules.play(scenario, seed, folder, **options)
        except Exception as error:
            error.add_note(f"The schedule's seed is {seed}.")
            raise
        finally:
            shutil.rmtree(folder)

    gc.freeze()  # or every collection walks through all of torch
    yield play_seed
    gc.unfreeze()
