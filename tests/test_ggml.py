import gguf
import numpy as np
import pytest
import torch

from gencheck.reference.ggml import dequantise


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("name", ["F32", "F16", *(kind.name for kind in gguf.quants._type_traits)])
def test_every_type_has_the_values_that_the_gguf_package_gives(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(0, 256, (2500, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    expected = gguf.dequantize(blocks, kind)
    np.testing.assert_array_equal(dequantise(torch.from_numpy(blocks), kind).numpy(), expected)
