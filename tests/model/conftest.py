import pytest

from swarm_node.data.tokenizer import byte_tokenizer
from tests.model import tiny
from tests.model.fake_hub import FakeHub


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A run from scratch in three stages, and the folder of its files."""
    folder = tmp_path_factory.mktemp("llama")
    return tiny.make_run(folder, {"config": tiny.family("llama"), "stages": 3}, tokenizer=byte_tokenizer()), folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return FakeHub(tmp_path / "hub", monkeypatch)
