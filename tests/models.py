"""Tiny random models that transformers trains and real vLLM serves on a CPU."""

from pathlib import Path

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
MOE_FAMILIES = {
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
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_model(folder, family="qwen3", *, seed=0, **config):
    """Write a float32 model of transformers' `model_type` `family`, with its tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = COMMON | MOE_FAMILIES.get(family, {}) | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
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
