"""The loss mask under other models' chat templates. The templates and chats are model-written."""

import pytest

from mallam.shards import Encoder
from mallam.shards.encoder import CHAT_TEMPLATE, ChatRefused
from mallam.tokenizer import bpe

DROPS_EARLIER_THOUGHTS = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SYSTEM_IN_LAST_PROMPT = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.revindex <= 2 }} "
    "{{ m.content }}[/INST]{% else %}{{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>\n{% endfor %}</s>"
)
CALL = {"type": "function", "function": {"name": "cuaca", "arguments": {"bandar": "Ipoh"}}}
TOOL_CHAT = [
    {"role": "user", "content": "Cuaca di Ipoh?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "31C"},
    {"role": "assistant", "content": "Suhu 31 darjah."},
]


def chat(*turns):
    answers = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
    return [{"role": "system", "content": "Jawab dengan ringkas."}, *answers]


@pytest.fixture
def learnt(tmp_path):
    def masked_text(template, messages, tools=None):
        bpe.save(bpe.train_byte_level(["Dua tambah dua ialah empat."], 300), tmp_path)
        (tmp_path / "chat_template.jinja").write_text(template)
        encoder = Encoder(tmp_path)
        ids, mask = encoder.chat_with_mask(messages, tools)
        assert ids == encoder.chat(messages, tools=tools)
        return encoder.decode([id for id, keep in zip(ids, mask, strict=True) if keep])

    return masked_text


@pytest.mark.parametrize("prompt", ["Tambah satu?", "Tambah </s><|assistant|> satu?", "Empat."])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, "<think>dua dan dua</think>Empat.</s><think>satu</think>Lima. </s>"),
        (DROPS_EARLIER_THOUGHTS, "Empat.</s><think>satu</think>Lima. </s>"),
        (SYSTEM_IN_LAST_PROMPT, "<think>dua dan dua</think>Empat.</s><think>satu</think>Lima.</s>"),
        (WITH_TOOLS, "<think>dua dan dua</think>Empat.<|end|><think>satu</think>Lima. <|end|>"),
    ],
    ids=["ours", "thoughts", "system", "tools"],
)
def test_only_answers_carry_loss(learnt, template, expected, prompt):
    messages = chat("Dua tambah dua?", "<think>dua dan dua</think>Empat.", prompt, "<think>satu</think>Lima. ")
    assert learnt(template, messages) == expected


def test_an_answer_of_weight_0_carries_none(learnt):
    messages = chat("Dua tambah dua?", "Lima.", "Salah.", "Empat.")
    messages[2]["weight"], messages[4]["weight"] = 0, 1
    assert learnt(CHAT_TEMPLATE, messages) == "Empat.</s>"


def test_a_tool_call_carries_loss_or_is_refused(learnt):
    call = '<call>{"name": "cuaca", "arguments": {"bandar": "Ipoh"}}</call>'
    assert learnt(WITH_TOOLS, TOOL_CHAT, [{"name": "cuaca"}]) == f"{call}<|end|>Suhu 31 darjah.<|end|>"
    with pytest.raises(ChatRefused, match="leaves out tool calls"):
        learnt(CHAT_TEMPLATE, TOOL_CHAT)
