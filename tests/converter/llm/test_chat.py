"""Chat templates, stop tokens, sampling and answers, on the real engine."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn.converter.llm.chat.conversations import FEATURES, PLAIN
from onnx2mnn.converter.llm.chat.reference import ChatTemplate
from onnx2mnn.converter.llm.chat.simulation import render_like_engine
from onnx2mnn.converter.llm.chat.template import Prefix, convert_template
from onnx2mnn.converter.llm.unsupported import NoEquivalent
from tests.converter.llm.decoders import HIDDEN, write_source
from tests.converter.llm.support import Reference, edit_json, read_json
from tests.converter.llm.vocabularies import CHATML, END_OF_TURN, EOS, in_style

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


TEMPLATES = {
    "chatml": CHATML,
    "white space": "{# a note #}\n  {% for m in messages %}\n  {{ m.role }}\n    {%- if loop.last -%}  .{% endif %}\n{% endfor %}\n",
    "remainder": each("{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}!{% endif %}{{ loop.revindex % 3 }}"),
    "trim": each("[{{ m['content'] | trim }}|{{ (m.role + m.content).rstrip() }}|{{ m.content.lstrip('\\n') }}]"),
    "constants": "{% set on = True %}{% if on and tools is none and nothing is not mapping %}yes{% endif %}{{ 'a' if False }}",
    "operands": each("{{ m.name or m.role }} {{ m.get('name', '-') }} {{ m['name'] is defined and 'n' or 'none' }}"),
    "defaults": "{% macro say(x, end='.') %}{{ x ~ missing ~ end }}{% endmacro %}{{ say(title | default('Hi')) }}{{ say(1, '!') }}",
    "block": "{% set head %}<{{ messages | length }}>{% endset %}{{ head + bos_token + eos_token }}",
    "selection": "{{ (messages | selectattr('role', 'equalto', 'user') | list | last).content }}{{ ['a', 'b'] | join(', ') }}",
    "thinking": each("{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% if '<think>' in m.content %}*{% endif %}"),
    "state": "{% set ns = namespace(n=-1) %}{% for m in messages[::-1] if m.role != 'system' %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    "generation": each("{% generation %}{{ m.role | upper }}{% endgeneration %}{{ '\\u00e9\\\\' }}{% if m.role == 'a' %}a{% elif m.role == 'user' %}u{% else %}o{% endif %}"),
    "text as characters": "{% set text = messages[-1].content ~ '\u00ff\u4e16\U0001f6a2' %}{{ text }}|{{ text[2:-1] }}|{{ text[-2] }}|{{ text | length }}",
    "jumps": each("{% if loop.first %}{% continue %}{% endif %}{{ loop.previtem.role }}{% if m.role == 'user' %}{% break %}{% endif %}{{ loop.nextitem is defined }}"),
    "values": "{{ [1, none, true, {'b': \"it's\", 'a': []}] }}{{ '-' * 3 }}{% set a, b = 'x=1=2'.split('=', 1) %}{{ b }}{{ '042' | int + 1 }}",
    "lists": "{{ messages | map(attribute='role') | unique | sort | map('upper') | join(',') }}{% for x in [] %}{% else %}none{% endfor %}{{ messages[9] is defined }}",
    "equal mappings": each("{{ m == messages[-1] }}{{ m in messages[1:] }}"),
    "tools": "{% for t in tools or [] %}{{ t | tojson(ensure_ascii=False) }}{{ t | tojson(indent=2, sort_keys=true) }}{% for k in t.function %}{{ k }}{% endfor %}{{ t.function | dictsort | first | first }}{% endfor %}",
    "calls": each("{% for c in m.tool_calls %}{% set out = c.function | tojson %}{{ out[:-1] }}, {{ c.id }}}{{ c.function.arguments }}{% endfor %}."),
    "in parts": each("{% for part in m.content %}{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %};"),
    "no system": each("{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}{{ m.content }}"),
}  # fmt: skip


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_the_engine_renders_what_jinja_does(template, engine, folder):
    notes = []
    written = convert_template(template, TOKENS, Prefix("", ""), notes.append)
    engine("load", str(folder), {})
    chats = [*PLAIN, *(chat for feature in FEATURES for chat in feature.conversations)]
    got = [engine("prompt", written, *chat) for chat in chats]
    assert got == render_like_engine(written, chats)
    pairs = [pair for pair in zip(got, map(ChatTemplate(template, TOKENS).try_render, chats)) if pair[1] is not None]
    assert len(pairs) >= 4 and [pair for pair in pairs if pair[0] != pair[1]] == notes == []


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (each("{{ m.content | title }}"), "the filter title"),
        (each("{{ m.content | upper }}"), "a change of case beyond ASCII"),
        (each("{{ (m.role, 1) }}"), "would give"),
        (each("{{ loop.depth }}"), "loop.depth"),
        ("{{ messages | length * 3 }}", r"the operator \*"),
        ("{{ 2.5 }}", "the operator Const"),
        ("{% for %}", "does not run"),
        ("{{ messages.__class__.__mro__ }}", "does not run"),
    ],
)
def test_a_template_that_it_would_render_otherwise_is_refused(template, cause):
    with pytest.raises(NoEquivalent, match=cause):
        convert_template(template, TOKENS, Prefix("", ""), print)


@pytest.mark.parametrize(
    ("template", "context", "form", "is_noted"),
    [
        ("{% if tools and tools | batch(2) %}{% endif %}", {"tools": ["a"]}, "a list of tools", True),
        ("{{ (tools[0].function.name, 1) if tools }}", {"tools": ["a"]}, "a list of tools", True),
        ("{% if style and style | title %}{% endif %}", {"style": "a"}, "the filter title", True),
        ("{{ 'a' + style if style }}", {"style": 1}, "a sum of values of two kinds", False),
        ("{{ raise_exception('no ' ~ style) if style }}", {"style": 1}, "what the template rejects: no 1", False),
    ],
)
def test_a_prompt_that_would_be_wrong_becomes_a_notice(template, context, form, is_noted, engine, folder):
    notes = []
    written = convert_template(template + "right", TOKENS, Prefix("", ""), notes.append)
    engine("load", str(folder), {})
    got = [engine("prompt", written, PLAIN[0].messages, given) for given in ({}, context)]
    assert got == ["right", f"[MNN cannot render {form}]"]
    assert any(form in note for note in notes) == is_noted


@pytest.mark.parametrize("style", ["llama2", "llama3", "mistral"])
def test_a_prompt_has_one_start_token(style, engine, tmp_path):
    tokenizer, template = in_style(style), "{{ bos_token }}" + each("[INST] {{ m.content }}{{ eos_token }}")
    done = onnx2mnn.convert_llm(write_source(tmp_path / "source", tokenizer, template, windows=(0,)), tmp_path / "out")
    engine("load", str(done.path), {})
    chats, prompts = [chat.messages for chat in PLAIN], map(ChatTemplate(template, TOKENS).render, PLAIN)
    got = engine("each", "tokenizer_encode", engine("each", "apply_chat_template", chats))
    assert got == [tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts]


def test_a_start_token_that_the_template_lacks_is_noted(tmp_path):
    done = onnx2mnn.convert_llm(write_source(tmp_path / "source", in_style("llama2"), windows=(0,)), tmp_path / "out")
    assert any("puts '<s>' before every prompt" in note.text for note in done.notes)


def reciting(source, ids):
    """Give the model weights by which each of `ids` is followed by the next."""
    model = onnx.load(source / "model.onnx")
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    table = tensors[next(node for node in model.graph.node if node.input[1:] == ["input_ids"]).input[0]]
    head = tensors[[node for node in model.graph.node if node.op_type == "MatMul"][-1].input[1]]
    rows, columns = np.zeros(table.dims, np.float32), np.zeros(head.dims, np.float32)
    assert len({*ids}) == len(ids) <= HIDDEN
    for place, (token, following) in enumerate(itertools.pairwise(ids)):
        rows[token, place], columns[place, following] = 100, 1
    for tensor, array in (table, rows), (head, columns):
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    onnx.save(model, source / "model.onnx")


@pytest.mark.parametrize(
    ("style", "stop", "generation"),
    [("smollm", EOS, {}), ("gemma", END_OF_TURN, {}), ("qwen", 5, {"eos_token_id": [0, 5]})],
    ids=["the tokenizer's end", "the template's end of turn", "the generation config's"],
)
def test_an_answer_is_decoded_and_stops(style, stop, generation, engine, tmp_path):
    tokenizer, answer = in_style(style), "Köln 猫 🚢"
    source = write_source(tmp_path / "source", tokenizer, windows=(0,))
    edit_json(source / "generation_config.json", **generation)
    ids = list(dict.fromkeys(tokenizer.encode(answer, add_special_tokens=False).ids))
    reciting(source, [tokenizer.encode("assistant\n").ids[-1], *ids, stop, 50])
    engine("load", str(onnx2mnn.convert_llm(source, tmp_path / "out").path), {})
    text, drawn = engine("respond", "Hi", 40)
    assert (text, drawn) == (tokenizer.decode(ids) + "\n", [*ids, stop])
    assert {"ö", "猫", "🚢"} <= set(text)


def test_an_answer_is_that_of_greedy_decoding(engine, tmp_path):
    source = write_source(tmp_path / "source")
    ids, model = (
        in_style("gpt2").encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").ids,
        Reference(source),
    )
    for _ in range(8):
        ids.append(int(model.logits(ids)[-1].argmax()))
    engine("load", str(onnx2mnn.convert_llm(source, tmp_path / "out").path), {})
    assert engine("draw", "Hi", 8) == ids[-8:]


def test_sampling_follows_the_generation_config(engine, tmp_path):
    source = write_source(tmp_path / "source", windows=(0,))
    edit_json(source / "generation_config.json", do_sample=True, temperature=0.7, top_k=1, repetition_penalty=1.1)
    folder = onnx2mnn.convert_llm(source, tmp_path / "out").path
    config = read_json(folder / "config.json")
    assert (config["mixed_samplers"], config["temperature"]) == (["penalty", "topK", "temperature"], 0.7)
    engine("load", str(folder), {})
    assert engine("draw", "Hi", 8) == engine("draw", "Hi", 8)
