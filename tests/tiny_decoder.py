"""A tiny Llama's decoding in numpy. transformers spends ten times as long on each token, all of it overhead."""

import numpy as np

from gencheck.reference.decoder import Decoder
from gencheck.server.generator import Generator


class TinyDecoder:
    def __init__(self, reference, model_change):
        config = reference.model.config
        self.weights = {name: tensor.numpy() for name, tensor in reference.model.state_dict().items()}
        rope = {change.name: change.value for change in model_change.rope}
        self.size, self.epsilon, self.scale = config.head_dim, config.rms_norm_eps, rope.get("scale", 1)
        base = rope.get("rope_theta", reference.card.rope.base)
        self.frequencies = (base ** -(np.arange(0, self.size, 2) / self.size)).astype("f")
        self.cache = [np.zeros((2, 0, self.size), "f")] * config.num_hidden_layers

    def next_logits(self, rows):
        hidden, start = self.weights["model.embed_tokens.weight"][list(rows[0])], self.cache[0].shape[1]
        positions = np.arange(start, start + len(hidden))
        angles = np.tile(np.outer((positions / self.scale).astype("f"), self.frequencies), 2)
        mask = np.where(np.arange(start + len(hidden)) > positions[:, None], -np.inf, 0).astype("f")
        for layer in range(len(self.cache)):
            name = f"model.layers.{layer}."
            hidden = hidden + self._attention(layer, self._norm(hidden, name + "input_layernorm"), angles, mask)
            normed = self._norm(hidden, name + "post_attention_layernorm")
            gate, up = (self._linear(normed, f"{name}mlp.{part}_proj") for part in ("gate", "up"))
            hidden = hidden + self._linear(gate / (1 + np.exp(-gate)) * up, name + "mlp.down_proj")
        return self._linear(self._norm(hidden[-1:], "model.norm"), "lm_head")

    def _linear(self, rows, name):
        return rows @ self.weights[f"{name}.weight"].T

    def _norm(self, rows, name):
        return rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + self.epsilon) * self.weights[f"{name}.weight"]

    def _attention(self, layer, rows, angles, mask):
        """All heads share one key and value."""
        name, half = f"model.layers.{layer}.self_attn.", self.size // 2
        queries, keys, values = (self._linear(rows, f"{name}{part}_proj") for part in "qkv")
        heads = np.concatenate([queries, keys], axis=1).reshape(len(rows), -1, self.size).swapaxes(0, 1)
        heads = heads * np.cos(angles) + np.concatenate([-heads[..., half:], heads[..., :half]], -1) * np.sin(angles)
        keys, values = self.cache[layer] = np.concatenate([self.cache[layer], [heads[-1], values]], axis=1)
        scores = heads[:-1] @ keys.T / self.size**0.5 + mask
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ values
        return self._linear(mixed.swapaxes(0, 1).reshape(len(rows), -1), name + "o_proj")


def generator_of(reference, faults=None):
    """The built-in engine, with the quick decoder where that is the same model."""
    generator, config = Generator(reference, faults), reference.model.config
    is_tiny_llama = config.model_type == "llama" and (config.num_key_value_heads, config.hidden_act) == (1, "silu")
    is_plain = is_tiny_llama and not reference.card.rope.scaling and str(reference.placement) == "float32 on cpu"
    generator.decoder_type = TinyDecoder if is_plain else Decoder
    return generator
