"""Sampling, spectra, attention, and the quantized ops of shipped files, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import Net, relative_error, run_onnxruntime
from whole_models import assert_same_results, normal

import relayq

pytestmark = pytest.mark.slow
CONTRIB = {"domain": "com.microsoft"}


def check_in_float(net, *outputs, **feeds):
    model = net.model(*outputs)
    assert_same_results(relayq.build(relayq.from_onnx(model))(**feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode):
    net = Net(opset=20)
    x, grid = net.input(2, 3, 5, 4), net.input(2, 6, 3, 2)
    options = ("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)
    results = [net.GridSample(x, grid, mode=mode, padding_mode=p, align_corners=a) for p, a in options]
    check_in_float(net, *results, x0=normal(2, 3, 5, 4), x1=normal(2, 6, 3, 2))


def test_a_table_of_positions_is_resized_to_the_image():
    net = Net()
    x = net.input(1, 4, "height", "width")
    check_in_float(
        net,
        net.Add(x, net.Resize(net.weights(1, 4, 6, 6), "", "", net.Shape(x), mode="cubic")),
        x0=normal(1, 4, 9, 4),
    )


def test_roi_align():
    net = Net()
    operands = net.input(2, 3, 9, 8), net.input(3, 4), [1, 0, 1]
    options = ("avg", 0, "half_pixel"), ("max", 2, "output_half_pixel"), ("avg", 3, "output_half_pixel")
    results = [
        net.RoiAlign(
            *operands,
            mode=m,
            sampling_ratio=r,
            coordinate_transformation_mode=c,
            output_height=3,
            spatial_scale=0.5,
        )
        for m, r, c in options
    ]
    boxes = np.float32([[0, 0, 16, 18], [3.3, 4.1, 4, 9], [10, 12, 21, 22]])
    check_in_float(net, *results, x0=normal(2, 3, 9, 8), x1=boxes)


def test_spectra():
    net = Net()
    x = net.input(2, "samples", 1)
    frames = net.STFT(x, np.array(5), np.hanning(16))
    check_in_float(net, frames, net.DFT(frames, axis=2, inverse=1), x0=normal(2, 61, 1))


def test_functions_keep_their_precision_at_every_size():
    sizes = np.float32(10.0 ** np.linspace(-20, 7, 500))
    x = np.concatenate([sizes, -sizes, [0, np.inf]], dtype="float32")
    net = Net(opset=29)
    given = net.input(len(x))
    model = net.model(
        net.Sin(given),
        net.Cos(given),
        net.Log1p(given),
        net.Expm1(given),
        net.Pow(given, 1.7),
        net.Pow(given, -5.0),
    )
    with np.errstate(all="ignore"):
        wide = x.astype("float64")
        expected = np.float32(
            [np.sin(wide), np.cos(wide), np.log1p(wide), np.expm1(wide), wide**1.7, wide**-5]
        )
    found = np.array(relayq.build(relayq.from_onnx(model))(x))
    np.testing.assert_allclose(found[:2, 300:500], expected[:2, 300:500], rtol=0, atol=5e-7)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-36)


def check_quantized(model, precision, tolerance, **feeds):
    mod = relayq.quantize(relayq.from_onnx(model))
    assert relayq.layers(mod)[0].precision == precision
    assert relative_error(relayq.build(mod)(**feeds), *run_onnxruntime(model, feeds)) < tolerance


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_matmul_nbits_keeps_its_codes(bits, has_zeros):
    net, filters, depth = Net(), 21, 80
    codes = net.rng.integers(0, 256, (filters, 3, 4 * bits), "uint8")
    zeros = net.rng.integers(0, 256, filters * -(-3 * bits // 8), "uint8") if has_zeros else ""
    options = {"K": depth, "N": filters, "bits": bits, "block_size": 32, **CONTRIB}
    y = net.MatMulNBits(
        net.input(1, "rows", depth), codes, net.rng.normal(0, 1e-6, filters * 3), zeros, **options
    )
    check_quantized(net.model(y), f"int{bits}", 1e-3, x0=normal(1, 5, depth))


@pytest.mark.parametrize("transposed", [False, True])
def test_blocked_weights_keep_their_codes(transposed):
    net, int4 = Net(opset=21), helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
    codes, zeros = (net.rng.integers(-8, 8, (n, 20)).astype(int4) for n in (64, 4))
    operands = [x.T if transposed else x for x in (codes, net.rng.uniform(0.1, 1, (4, 20)), zeros)]
    weights = net.DequantizeLinear(*operands, axis=int(transposed), block_size=16)
    check_quantized(
        net.model(net.Gemm(net.input(3, 64), weights, transB=int(transposed))), "int4", 1e-3, x0=normal(3, 64)
    )


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"])
def test_dynamically_quantized_products(op):
    net = Net()
    x, weights = net.input(2, "rows", 16), net.rng.integers(0, 256, (16, 48), "uint8")
    scales, zeros, bias = (
        net.rng.uniform(0.001, 0.004, 48),
        net.rng.integers(120, 136, 48, "uint8"),
        net.weights(48),
    )
    codes, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    operands = {
        "DynamicQuantizeMatMul": (x, weights, scales, zeros, bias),
        "MatMulIntegerToFloat": (codes, weights, scale, scales, zero, zeros, bias),
        "QAttention": (codes, weights, bias, scale, scales, "", zero, zeros),
    }
    y = getattr(net, op)(*operands[op], **({"num_heads": 2} if op == "QAttention" else {}), **CONTRIB)
    check_quantized(net.model(y), "int8", 1e-4, x0=normal(2, 5, 16))


def test_dynamically_quantized_lstm():
    net = Net()
    weights = (net.rng.integers(-60, 60, (1, depth, 32), "int8") for depth in (12, 8))
    grids = [np.array([0.005]), np.zeros(1, "int8")] * 2
    operands = net.input(5, 2, 12), *weights, net.weights(1, 64), "", "", "", "", *grids
    y, *_ = net.DynamicQuantizeLSTM(*operands, hidden_size=8, outputs=3, **CONTRIB)
    check_quantized(net.model(y), "int8", 0.01, x0=normal(5, 2, 12))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_grouped_attention_from_a_prompt_to_its_next_tokens(interleaved):
    net, angles = Net(), np.outer(np.arange(32), 0.7 ** np.arange(8))
    x, keys, values = net.input(2, "new", 128), net.input(2, 2, "past", 16), net.input(2, 2, "past", 16)
    last, total = net.input(2, dtype="int32"), net.input(dtype="int32")
    options = {
        "num_heads": 4,
        "kv_num_heads": 2,
        "do_rotary": 1,
        "rotary_interleaved": interleaved,
        **CONTRIB,
    }
    options |= {"local_window_size": 3, "softcap": 2.0} if interleaved else {}
    tables = np.cos(angles), np.sin(angles)
    results = net.GroupQueryAttention(x, "", "", keys, values, last, total, *tables, outputs=3, **options)
    turned = net.RotaryEmbedding(
        x, [3], *tables, interleaved=interleaved, num_heads=4, rotary_embedding_dim=16, **CONTRIB
    )
    model = net.model(*results, turned)
    library, cache = relayq.build(relayq.from_onnx(model)), [normal(2, 2, 0, 16)] * 2
    for new, length in ((5, 5), (1, 6), (1, 7)):
        arrays = (
            normal(2, new, 128, seed=length),
            *cache,
            np.int32([length - 1] * 2),
            np.array(length, "int32"),
        )
        expected = run_onnxruntime(model, {f"x{i}": x for i, x in enumerate(arrays)})
        assert_same_results(library(*arrays), expected)
        cache = expected[1:3]


def test_attention_with_a_past():
    net, options = Net(), {"num_heads": 2, "unidirectional": 1, **CONTRIB}
    x, both, one = net.input(2, 3, 16), net.input(2, 2, 2, 4, 8), net.input(2, 2, 4, 8)
    fused = net.Attention(x, net.weights(16, 48), net.weights(48), "", both, outputs=2, **options)
    apart = net.MultiHeadAttention(
        x, net.Neg(x), x, net.weights(48), "", "", one, net.Neg(one), outputs=3, **options
    )
    check_in_float(net, *fused, *apart, x0=normal(2, 3, 16), x1=normal(2, 2, 2, 4, 8), x2=normal(2, 2, 4, 8))


def test_fused_layers():
    net, x = Net(), normal(1, 4, 5, 5)
    y = net.FusedConv(
        net.input(*x.shape),
        net.weights(8, 4, 3, 3),
        activation="LeakyRelu",
        activation_params=[0.3],
        **CONTRIB,
    )
    y = net.FusedGemm(
        net.Flatten(y),
        net.weights(72, 9),
        activation="HardSigmoid",
        activation_alpha=0.4,
        activation_beta=0.3,
        **CONTRIB,
    )
    check_in_float(net, net.SimplifiedLayerNormalization(y, net.weights(9)), x0=x)
