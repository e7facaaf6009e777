import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.model import tiny


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_split_and_export_equal_the_unsplit_model(name, tmp_path):
    run = tiny.make_run(tmp_path, {"config": tiny.family(name), "stages": 3})
    stages = tiny.load_stages(run, tmp_path)
    tiny.disturb(stages)
    model, tokens = tiny.unsplit(run, stages), tiny.rows()
    expected = tiny.plain_loss(model, tokens)
    expected.backward()

    for frugal in (False, True):
        for stage in stages:
            stage.frugal = frugal
        torch.testing.assert_close(tiny.chain(stages, tokens), expected)
        torch.testing.assert_close(tiny.gradients(stages, tokens), {key: p.grad for key, p in model.named_parameters()})

    out = tiny.export(run, stages, tmp_path, tmp_path / "out")
    reloaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_pretrained_folder_gives_its_own_loss(name, tmp_path):
    model = tiny.save_pretrained(tmp_path / "source", name, shard_size="40KB")
    run = tiny.make_run(tmp_path, {"pretrained": str(tmp_path / "source"), "stages": 3})
    assert [stage.weight_files for stage in run.model.stages] == [[file] for file in run.model.files]
    torch.testing.assert_close(
        tiny.chain(tiny.load_stages(run, tmp_path), tiny.rows()), tiny.plain_loss(model, tiny.rows())
    )
