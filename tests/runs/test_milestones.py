"""Rounds that are kept for good, and exported by their number."""

import json

import pytest

from swarm_node.store.commits import by_round
from tests.runs.test_mistakes import refusal


@pytest.mark.slow
def test_an_old_milestone_exports_as_it_was_from_the_folder_and_from_the_swarm(swarm, tmp_path):
    seed = swarm.seed({"checkpoints.milestone_rounds": 3, "checkpoints.keep": 1, "diloco.tokens_per_round": 640})
    swarm.peer("0:1")
    swarm.peer("1:2")
    swarm.status(lambda status: 3 in status["checkpoints"], "milestone")
    milestone = by_round(seed.store().checkpoints())[3]
    swarm.status(lambda status: status["round"] > 15, "later round")
    swarm.finish()

    def export(name, *flags):
        return swarm.command("export", "--out", tmp_path / name, *flags)

    places = {"folder": ("--dir", seed.folder), "swarm": ("--join", swarm.join)}
    for name, place in places.items():
        assert export(name, *place, "--round", 3).exit_code == 0
        manifest = json.loads((tmp_path / name / "swarm-export.json").read_text())
        assert (manifest["round"], manifest["tokens"]) == (3, milestone[0].tip.tokens)
        assert "Round 4 is not kept. Choose one of: 3, 6, 9, " in refusal(export("none", *place, "--round", 4))
    assert export("latest", *places["folder"]).exit_code == 0
    folder, joined, latest = (max((tmp_path / name).glob("*.safetensors")).read_bytes() for name in (*places, "latest"))
    assert folder == joined != latest

    path = seed.store().blobs.path(milestone[1].header.state)
    path.write_bytes(path.read_bytes()[:-4] + b"rot!")
    assert "Round 3 is damaged" in refusal(export("none", *places["folder"], "--round", 3))
    assert "Round 3 is damaged" in refusal(swarm.command("rollback", 3, "--dir", seed.folder))
