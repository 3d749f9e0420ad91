"""Tiny random models that transformers trains and real vLLM serves on a CPU."""

import json
import sys
from copy import deepcopy
from pathlib import Path

import pytest

from rljob.models.families import FAMILIES

COMMON = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,  # the smallest that vLLM's CPU attention takes
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,  # far from uniform logprobs, so that a wrong model shows
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": 256,
    "eos_token_id": 258,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64}
_GROUPED_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,  # the size that vLLM's kernels take
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.08,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_INTERLEAVED = _MROPE | {"mrope_interleaved": True}
_QWEN3_5 = _RECURRENT | {"rope_parameters": _INTERLEAVED | {"partial_rotary_factor": 0.25}}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0}
_MINISTRAL = {
    "rope_parameters": _YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": True}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 64,
    "sliding_window": 32,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
GEMMA4_MOE = _GEMMA4 | {
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
"""Like Gemma 4 26B-A4B. Without it, `gemma4` is like E2B."""
SHAPES = {
    "cohere": {"tie_word_embeddings": True},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA | {"sliding_window": 32, "query_pre_attn_scalar": 32},
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 320,
    },
    "gemma4_text": GEMMA4_MOE,
    "gemma4_unified": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "ministral3": _MINISTRAL,
    "mistral3": _MINISTRAL,
    "qwen2_5_vl": {"rope_parameters": _MROPE},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _SHARED_EXPERT,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED_EXPERT,
    "qwen3_next": _RECURRENT | _SHARED_EXPERT,
    "qwen3_vl": {"rope_parameters": _INTERLEAVED},
    "qwen3_vl_moe": _EXPERTS
    | {"rope_parameters": _INTERLEAVED, "norm_topk_prob": True, "moe_intermediate_size": 128},
    "qwen3_moe": _EXPERTS
    | {"num_hidden_layers": 3, "mlp_only_layers": [0], "norm_topk_prob": True},
    "qwen2_moe": _EXPERTS
    | {"num_hidden_layers": 3, "mlp_only_layers": [0], "shared_expert_intermediate_size": 64},
    "mixtral": _LOCAL_EXPERTS,
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    "granitemoe": _LOCAL_EXPERTS | {"logits_scaling": 0.5, "attention_multiplier": 0.2},
    "gpt_oss": _LOCAL_EXPERTS | {"sliding_window": 8},
    "deepseek_v3": _GROUPED_EXPERTS
    | {
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "head_dim": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 48,  # the two add up to a size that vLLM's CPU attention takes
        "v_head_dim": 32,
        "topk_method": "noaux_tc",  # these two are in real checkpoints, and vLLM reads them
        "scoring_func": "sigmoid",
    },
    "glm4_moe": _GROUPED_EXPERTS,
}
"""What a family's text model needs beyond `COMMON`."""
MOE_FAMILIES = [*(name for name, family in FAMILIES.items() if family.mixture), "qwen3_5_moe"]
VISION_FAMILIES = [name for name, family in FAMILIES.items() if family.vision]
RECURRENT_FAMILIES = [name for name in FAMILIES if "linear_key_head_dim" in SHAPES.get(name, {})]
PUBLISHED = {
    "gemma3": lambda name, tensor: (name.replace("_tower.", "_tower.vision_model."), tensor),
    "qwen3_vl_moe": lambda name, tensor: (
        name,
        tensor.mT.contiguous() if ".experts." in name else tensor,
    ),
}
"""How tensors are published, and read by vLLM, where transformers saves them otherwise."""
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_model(folder, family="qwen3", *, seed=0, **config):
    """Write a float32 model of transformers' `model_type` `family`, with its tokenizer.

    `config` is for its text model. One that sees pictures gets a processor too.
    """
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    from tests.vision import wrap

    settings = deepcopy(COMMON | SHAPES.get(family, {}) | config)
    loader, reader = AutoModelForCausalLM, byte_tokenizer()
    if family in VISION_FAMILIES:
        loader, (settings, reader) = AutoModelForImageTextToText, wrap(family, settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        # transformers' own forward pass is our reference, so it must not take fla's GPU kernels.
        patch.setitem(sys.modules, "fla", None)
        torch.manual_seed(seed)
        model = loader.from_config(AutoConfig.for_model(family, **settings))
        for name, tensor in (*model.named_buffers(), *model.named_parameters()):
            if name.endswith(("e_score_correction_bias", "mm_input_projection_weight")):
                tensor.normal_(std=0.1)
            elif name.endswith("per_expert_scale"):
                tensor.uniform_(0.5, 1.5)
            elif family.startswith("gemma4") and name.endswith("q_norm.weight"):
                tensor.fill_(len(tensor) ** -0.5)  # its attention has no scale but this
            elif name.endswith("A_log"):  # or the recurrent state would be forgotten at once
                tensor.uniform_(-4, -1)
    model.save_pretrained(folder)
    reader.save_pretrained(folder)
    if family == "qwen2_5_vl":  # as it is published
        stored = json.loads((file := Path(folder, "processor_config.json")).read_text())
        stored["image_processor"] |= {"min_pixels": 1024, "max_pixels": 16384}
        file.write_text(json.dumps(stored))
    if publish := PUBLISHED.get(family):
        tensors = load_file(file := Path(folder, "model.safetensors"))
        save_file(dict(publish(*item) for item in tensors.items()), file, {"format": "pt"})
    return Path(folder)


def byte_tokenizer():
    """Ids 0 to 255 are the bytes; then <|endoftext|>, <|im_start|>, <|im_end|> and <|unused|>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|unused|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )
