"""The vision towers and processors of the tiny models, and pictures to show them."""

import io

import numpy as np
import PIL.Image

VOCABULARY = 320
TOWER = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
CLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed=0, size=(96, 64)):
    """Coloured squares, as a PIL image."""
    squares = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(squares).resize(size, PIL.Image.Resampling.NEAREST)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def wrap(family, text):
    """The whole config for this text model, and the processor."""
    import transformers

    build = next(build for start, build in BUILDERS.items() if family.startswith(start))
    text = text | {"vocab_size": VOCABULARY}
    config, processor = build(transformers, family, text)
    shared = {key: text[key] for key in ("tie_word_embeddings", "initializer_range")}
    return {"text_config": text} | shared | config, processor


def _tokenizer(shown, *others, words=(), **named):
    """The byte tokenizer, with more special tokens. Its template writes a picture as `shown`."""
    from tests.models import byte_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*words])
    tokenizer.add_tokens([*others, *named.values()], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named)
    tokenizer.chat_template = TEMPLATE.replace("PICTURE", shown)
    return tokenizer, {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}


def _qwen(transformers, family, text):
    marks = {
        "vision_start_token_id": "<|vision_start|>",
        "image_token_id": "<|image_pad|>",
        "vision_end_token_id": "<|vision_end|>",
        "video_token_id": "<|video_pad|>",
    }
    tokenizer, parts = _tokenizer("".join([*marks.values()][:3]), *marks.values())
    tower = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
    sizes = {"patch_size": 16, "size": {"shortest_edge": 1024, "longest_edge": 16384}}
    kind, video = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    if family == "qwen2_5_vl":
        kind, video = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
        tower |= {"patch_size": 16, "window_size": 64, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 16}
        tower |= {"deepstack_visual_indexes": [0] if "vl" in family else []}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    ids = {key: tokenizer.convert_tokens_to_ids(mark) for key, mark in marks.items()}
    return {"vision_config": tower} | ids, kind(images, video_processor=video(**sizes), **parts)


def _gemma3(transformers, _family, _text):
    tokenizer, parts = _tokenizer(
        "<start_of_image>",
        words=["\n" * count for count in (1, 2, 3, 4)],
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    config = {
        "vision_config": CLIP | {"image_size": 64, "patch_size": 16, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "boi_token_index": tokenizer.boi_token_id,
        "eoi_token_index": tokenizer.eoi_token_id,
        "image_token_index": tokenizer.image_token_id,
    }
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, transformers.Gemma3Processor(images, image_seq_length=4, **parts)


def _gemma4(transformers, family, _text):
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
    marks |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer, parts = _tokenizer("<|image|>", **{f"{k}_token": v for k, v in marks.items()})
    config = {
        f"{key}_token_{'index' if key == 'eoa' else 'id'}": tokenizer.convert_tokens_to_ids(mark)
        for key, mark in marks.items()
    }
    tower = CLIP | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 128}
    prefix, tower = "Gemma4", tower | {"default_output_length": 70}
    if family == "gemma4_unified":  # it embeds a picture's patches with no tower
        prefix, tower = "Gemma4Unified", {"mm_embed_dim": 64, "output_proj_dims": 64}
        tower["num_soft_tokens"] = 70
    kinds = ("Processor", "AudioFeatureExtractor", "ImageProcessor", "VideoProcessor")
    whole, audio, images, video = (getattr(transformers, prefix + kind) for kind in kinds)
    processor = whole(audio(), images(max_soft_tokens=70), video_processor=video(), **parts)
    return config | {"vision_config": tower}, processor


def _mistral(transformers, _family, text):
    tokenizer, parts = _tokenizer("[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = {
        "text_config": text | {"model_type": text.get("model_type", "ministral3")},
        "vision_config": CLIP | {"model_type": "pixtral", "image_size": 128, "head_dim": 32},
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
    }
    images = transformers.PixtralImageProcessor(size={"longest_edge": 128}, patch_size=16)
    return config, transformers.PixtralProcessor(images, spatial_merge_size=2, **parts)


def _smol(transformers, family, text):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>")
    tokenizer, parts = _tokenizer("<image>", *marks, *tiles)
    config = {
        "text_config": text | {"model_type": "llama"},
        "vision_config": CLIP | {"image_size": 64, "patch_size": 16},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": text["pad_token_id"],
    }
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(**sizes)
        return config, transformers.Idefics3Processor(images, image_seq_len=4, **parts)
    images, video = (
        transformers.SmolVLMImageProcessor(**sizes),
        transformers.SmolVLMVideoProcessor(),
    )
    return config, transformers.SmolVLMProcessor(
        images, video_processor=video, image_seq_len=4, **parts
    )


BUILDERS = {
    "qwen": _qwen,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral": _mistral,
    "idefics": _smol,
    "smolvlm": _smol,
}
