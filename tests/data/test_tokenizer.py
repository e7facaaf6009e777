import json
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer, GPT2Config, LlamaConfig

from swarm_node.config.load import load_config
from swarm_node.data.tokenizer import load_tokenizer
from swarm_node.errors import UserError
from tests.data.sentencepiece_folder import save_sentencepiece

TEXT = "".join(map(chr, range(0x800))) + " 日本 🙂 , it 's\r\n"


@pytest.mark.parametrize("model", [LlamaConfig, GPT2Config])
def test_plain_transformers_loads_the_byte_tokenizer(tmp_path, model):
    load_tokenizer(load_config(None)).save_pretrained(tmp_path)
    model().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (len(tokenizer), tokenizer.eos_token_id) == (257, 256)
    assert tokenizer(TEXT)["input_ids"] == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


def test_the_default_is_the_pretrained_models_own(bpe_folder):
    pretrained = f"model.pretrained={bpe_folder}"
    assert load_tokenizer(load_config(None, [pretrained])).eos_token == "</s>"
    assert len(load_tokenizer(load_config(None, [pretrained, "data.tokenizer=bytes"]))) == 257


def test_folders_without_a_tokenizer(tmp_path):
    GPT2Config().save_pretrained(tmp_path / "model")
    (tmp_path / "empty").mkdir()
    for name in ["none", "empty", "model"]:
        with pytest.raises(UserError, match=r"data\.tokenizer"):
            load_tokenizer(load_config(None, [f"data.tokenizer={tmp_path / name}"]))


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError):
        load_tokenizer(load_config(None, [f"data.tokenizer={tmp_path}"]))
    assert not (tmp_path / "ran").exists()


ASK_THE_HUB = """
from swarm_node.config.load import load_config
from swarm_node.data.tokenizer import UserError, load_tokenizer
for name in ["owner/closed", "owner/unknown"]:
    try:
        load_tokenizer(load_config(None, [f"model.pretrained={name}"]))
    except UserError as error:
        print(error)
"""


def test_gated_and_unknown_models(serve, tmp_path):
    def hub(handler):
        handler.send_response(401)
        handler.send_header("X-Error-Code", "GatedRepo" if "closed" in handler.path else "RepoNotFound")
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    # The hub client reads its address on import, hence a process of its own.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": serve(hub), "HF_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", ASK_THE_HUB], env=environment, text=True)
    gated, unknown = output.splitlines()
    assert "owner/closed (model.pretrained): it is gated" in gated
    assert "owner/unknown (model.pretrained): the hub has no such model" in unknown


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    original, text = save_sentencepiece(tmp_path), "Compact encoding of  JSON:\n日本"
    config = load_config(None, [f"model.pretrained={tmp_path}"])
    assert load_tokenizer(config)(text).input_ids == original.encode(text, add_bos=True)
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match=r"not a SentencePiece model.*git lfs pull"):
        load_tokenizer(config)


@pytest.mark.parametrize(("family", "warns"), [("qwen2", True), ("qwen3", False)])
def test_a_family_that_would_overrule_the_tokenizer_gets_a_warning(family, warns, caplog):
    load_tokenizer(load_config(None, [f"model.config={{model_type: {family}}}"]))
    assert ("PreTrainedTokenizerFast" in caplog.text) == warns
