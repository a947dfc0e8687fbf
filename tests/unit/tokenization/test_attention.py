"""What a model's config says of its layers."""

import pytest

from kvindex.tokenization.attention import Attention, read_attention

MAMBA, WINDOW = Attention(has_mamba=True), Attention(has_window=True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"sliding_window": None}, Attention()),
        ({"sliding_window": 4096, "use_sliding_window": False}, Attention()),
        ({"sliding_window": 4096, "layer_types": ["full_attention"]}, Attention()),
        ({"sliding_window": 262_144, "max_position_embeddings": 131_072}, Attention()),
        ({"sliding_window": "long", "layer_types": 3, "attention_chunk_size": 2**70}, Attention()),
        ({"sliding_window": 512, "sliding_window_pattern": 6}, WINDOW),
        ({"text_config": {"layer_types": ["sliding_attention", "full_attention"]}}, WINDOW),
        ({"text_config": {"attention_chunk_size": 8192}}, Attention(has_window=True, chunk_tokens=8192)),
        ({"layer_types": ["mamba", "attention"]}, MAMBA),
        ({"layer_types": ["attention"], "mamba_d_state": 128}, Attention()),
        ({"hybrid_override_pattern": "M-M*"}, MAMBA),
        ({"full_attention_interval": 4, "linear_conv_kernel_dim": 4}, MAMBA),
        ({"thinker_config": {"text_config": {"linear_attn_config": {"kda_layers": [1]}}}}, MAMBA),
        (
            {"model_type": "deepseek_v41", "text_config": {"sliding_window": 128}},
            Attention(has_window=True, replayed_tokens=128),
        ),
    ],
    ids=str,
)
def test_a_config_tells_of_its_layers(fields, expected):
    assert read_attention({"num_hidden_layers": 2} | fields) == expected


def test_a_config_without_layers_tells_nothing():
    assert read_attention({"model_type": "llama"}) is None


LLAMA_70B = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


@pytest.mark.parametrize(
    ("fields", "kib"),
    [
        ({}, 320),
        ({"head_dim": 64}, 160),
        ({"num_key_value_heads": None}, 2560),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 90),
        ({"sliding_window": 512}, 0),
        ({"num_attention_heads": "many"}, 0),
    ],
    ids=str,
)
def test_a_config_tells_the_bytes_of_a_token(fields, kib):
    assert read_attention(LLAMA_70B | fields).token_bytes == 1024 * kib
