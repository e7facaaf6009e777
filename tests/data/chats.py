"""A small chat tokenizer, and templates with the habits of well-known ones. `<<` and `>>` stand for markers."""

import json
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer, processors
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>"]
_CALLS = "{% for c in m.tool_calls or [] %}{{ 'CALL ' + c.function | tojson }}{% endfor %}"
_HEAD = "{{ '<|start|>' + m.role + '\\n' }}"
_PROMPT = "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"


def _turns(answer, other="{{ m.content + '<|end|>\\n' }}", head=_HEAD):
    loop = "{% for m in messages %}" + head + "{% if m.role == 'assistant' %}" + answer
    return loop + "{% else %}" + other + "{% endif %}{% endfor %}"


TEMPLATES = {
    "chatml": "{% if tools %}{{ tools | tojson }}{% endif %}"
    + _turns("<<{{ m.content }}" + _CALLS + "<|end|>>>{{ '\\n' }}")
    + _PROMPT,
    "trims, and ends a call with another token": "{{ bos_token }}"
    + _turns("<<{{ m.content | trim }}" + _CALLS + "{{ '<|call|>' if m.tool_calls else '<|end|>' }}>>")
    + _PROMPT,
    "spaces, and no prompt": _turns(
        "<<{{ ' ' + m.content.strip() }}" + _CALLS + " </s>>>", "<s>[INST] {{ m.content }} [/INST]", ""
    ),
    "ends the text with its end token": _turns("<<{{ m.content }}" + _CALLS + "<|end|>>>{{ '\\n' }}")
    + "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% else %}</s>{% endif %}",
    "thinks in the last turn only": _turns(
        "<<{% if loop.last %}{{ '<think>\\n</think>\\n' }}{% endif %}{{ m.content }}" + _CALLS + "<|end|>>>{{ '\\n' }}"
    )
    + _PROMPT,
    "prompts for a thought that it never shows": _turns("<<{{ m.content }}" + _CALLS + "<|end|>>>")
    + "{% if add_generation_prompt %}{{ '<|start|>assistant\\n<think>' }}{% endif %}",
    "moves a notice to the last question": _turns(
        "<<{{ m.content }}" + _CALLS + "</s>>>",
        "[INST]{% if loop.revindex <= 2 %}Be kind. {% endif %}{{ m.content }}[/INST]",
        "",
    ),
    "ends a turn with two tokens": _turns("<<{{ m.content }}" + _CALLS + "<|end|></s>>>") + _PROMPT,
    "ends a turn with plain text": _turns("<<{{ m.content }}" + _CALLS + "<turn>>>", "{{ m.content }}<turn>", ""),
}


def template(name, markers=False):
    start, end = ("{% generation %}", "{% endgeneration %}") if markers else ("", "")
    return TEMPLATES[name].replace(">>>", ">" + end).replace(">>", end).replace("<<", start)


def chat_tokenizer():
    """It adds <s> to any text."""
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(list(topics.values())[:10], 400, special_tokens=SPECIAL, show_progress=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template("chatml")}
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **options)


def exchange(*texts):
    roles = ["user", "assistant"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def random_chat(rng, turns=3, words=6):
    vocabulary = ["the", "class", "assistant", "user", "Ünï", "日本", "🙂", "\n", "a.", "  ", "<think>", "turn>"]
    texts = [" ".join(["so", *rng.choices(vocabulary, k=rng.randint(0, words))]) for _ in range(2 * turns)]
    if rng.random() < 0.3:
        texts[1] = texts[0]  # an answer that the question already holds
    return exchange(*texts[: 2 * rng.randint(1, turns)])


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path
