"""Write source folders for `onnx2mnn llm` to OUT/<name>/. It needs benchmarks/requirements.txt.

published  models from huggingface.co, exported here
families   two layers of each architecture, with seeded noise for weights and a small tokenizer of its style
refused    the same, for architectures whose attention the engine cannot compute
"""

import functools
import shutil
import sys

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.cases import model_tools, models, models_exported
from tests.converter.llm import vocabularies

SIZES = dict(hidden_size=128, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=1024)
WIDE = dict(intermediate_size=192)
GROUPED = dict(WIDE, num_key_value_heads=2, head_dim=32)
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)
MIXED = dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"])

# By model type: the tokenizer's style, the attention, the opset (17 is the TorchScript exporter), and the config.
FAMILIES = dict(
    mistral=("mistral", "sdpa", 17, dict(GROUPED, sliding_window=40)),
    phi=("gpt2", "eager", 17, dict(WIDE, partial_rotary_factor=0.5, qk_layernorm=True)),
    gemma3_text=("gemma", "sdpa", 18, dict(GROUPED, **MIXED, query_pre_attn_scalar=48)),
    llama=("llama3", "sdpa", 23, dict(GROUPED, rope_parameters=dict(LLAMA3, rope_type="llama3", rope_theta=5e5))),
    qwen3=("qwen", "sdpa", 18, dict(GROUPED, head_dim=48, rope_parameters=YARN, tie_word_embeddings=True)),
    gptj=("gpt2", "eager", 17, dict(rotary_dim=16)),
    gpt_neox=("qwen", "sdpa", 17, WIDE),
    gpt_neo=("gpt2", "eager", 17, dict(attention_types=[[["global", "local"], 1]], window_size=30)),
    opt=("gpt2", "eager", 17, dict(ffn_dim=192, word_embed_proj_dim=64)),
    phi3=("llama2", "eager", 17, dict(WIDE, num_key_value_heads=2)),
    cohere=("smollm", "eager", 18, dict(WIDE, num_key_value_heads=2, use_qk_norm=True, logit_scale=0.3)),
    granite=(
        "smollm",
        "sdpa",
        17,
        dict(GROUPED, attention_multiplier=0.1, embedding_multiplier=3.0, logits_scaling=3.0),
    ),
    olmo2=("gpt2", "sdpa", 17, dict(WIDE, num_key_value_heads=2)),
    glm=("llama3", "eager", 18, GROUPED),
)
REFUSED = dict(
    gemma2=("gemma", "eager", 17, dict(GROUPED, **MIXED)),
    bloom=("gpt2", "eager", 17, {}),
)


def published(folder, repo, export):
    export(folder)
    for samples in folder.glob("test_data_set_*"):
        shutil.rmtree(samples)
    for name in ("tokenizer", "tokenizer_config", "config", "generation_config"):
        shutil.copyfile(hf_hub_download(repo, f"{name}.json"), folder / f"{name}.json")


def smollm2(folder):
    published(folder, "HuggingFaceTB/SmolLM2-135M-Instruct", models_exported.smollm2_kv)


def distilgpt2(folder):
    published(folder, "distilbert/distilgpt2", models_exported.distilgpt2_kv)


def make_noisy_model(kind, vocabulary, attention, settings):
    """Return a decoder with large random weights.

    Large weights make attention sharp, so that a wrong position or scale moves the logits.
    """
    ids = dict(bos_token_id=vocabularies.BOS, eos_token_id=vocabularies.EOS, pad_token_id=0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **ids, **settings}, vocab_size=vocabulary)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "norm" not in name:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=0 if name.endswith("bias") else 1, std=0.2)
    return model


def forward(model, ids, mask, positions, *past):
    cache = transformers.DynamicCache(list(zip(past[::2], past[1::2])))
    result = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
    return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def family(kind, style, attention, opset, settings, folder):
    tokenizer = vocabularies.in_style(style)
    model = make_noisy_model(kind, tokenizer.get_vocab_size(), attention, settings)
    config, steps, seen = model.config, 6, 3
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    slots = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    example = dict(
        input_ids=np.full((1, steps), 9),
        attention_mask=np.full((1, seen + steps), 1),
        position_ids=np.arange(seen, seen + steps)[None],
    )
    axes = {name: {1: "total" if name == "attention_mask" else "steps"} for name in [*example, "logits"]}
    for slot in slots:
        example[f"past_key_values.{slot}"] = np.zeros((1, heads, seen, width), np.float32)
        axes |= {f"past_key_values.{slot}": {2: "seen"}, f"present.{slot}": {2: "total"}}
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    model_tools.export(folder, model, forward, example, outputs, dynamo=opset > 17, opset=opset, axes=axes)
    config.save_pretrained(folder)
    vocabularies.save(folder, tokenizer)


def builders(table):
    made = [functools.partial(family, kind, *row) for kind, row in table.items()]
    for builder, kind in zip(made, table):
        builder.__name__ = kind
    return made


if __name__ == "__main__":
    tiers = dict(published=[smollm2, distilgpt2], families=builders(FAMILIES), refused=builders(REFUSED))
    sys.exit(models.main(tiers, __doc__))
