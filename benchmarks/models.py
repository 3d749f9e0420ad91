"""Random models of real shapes, so that benchmarks need no download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 151_936
_REFERENCE = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40_960,
    "bos_token_id": None,
    "eos_token_id": VOCABULARY - 1,
}
SHAPES: dict[str, dict[str, Any]] = {
    "reference": _REFERENCE,  # Qwen3-0.6B
    "1.7b": _REFERENCE | {"hidden_size": 2048, "intermediate_size": 6144},  # Qwen3-1.7B
    "4b": _REFERENCE  # Qwen3-4B
    | {
        "num_hidden_layers": 36,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
    },
    "8b": _REFERENCE
    | {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
    "hybrid": _REFERENCE  # the text model of Qwen3.5-0.8B
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248_320,
        "eos_token_id": 248_319,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "moe": _REFERENCE
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
    },
    "moe-large": _REFERENCE  # Qwen3-30B-A3B, with 32 of its 48 layers so that two copies fit
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 32,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
}


def build_model(shape: str, folder: Path, **config: Any) -> Path:
    """Write a bfloat16 model to `folder`, unless it is there. Token 17 is the word `t17`."""
    if (folder / "tokenizer.json").exists():
        return folder
    settings = AutoConfig.for_model(**SHAPES[shape] | config)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    del model
    torch.cuda.empty_cache()

    words = [f"t{index}" for index in range(settings.vocab_size - 1)] + ["<end>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    )
    wrapped.save_pretrained(folder)
    return folder
