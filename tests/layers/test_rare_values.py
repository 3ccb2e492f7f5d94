"""Compiled modules against ONNX Runtime, on values that normal samples never reach."""

import numpy as np
import onnx
import pytest
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq import RelayqError, hosts
from relayq.graph import Graph
from relayq.graph import build as b

TARGETS = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]
SIZES = [
    0,
    1e-40,
    1e-30,
    1e-9,
    1e-3,
    0.29,
    0.31,
    0.5,
    1,
    1.5,
    2.5,
    17,
    41,
    82,
    88,
    123,
    164,
    1e4,
    1.7e9,
    3e38,
]
RARE = np.outer([1, -1], [*SIZES, np.inf]).ravel().astype("float32")


def compiled(model, target="cpu", shapes=None):
    library = relayq.build(relayq.from_onnx(model, shapes), target)
    return lambda feeds: list(results) if isinstance(results := library(**feeds), tuple) else [results]


def quantized(model, dataset, target="cpu"):
    with relayq.qconfig(guard=False):
        return relayq.build(relayq.quantize(relayq.from_onnx(model), dataset=dataset), target)


def assert_same(model, feeds, target="cpu", rtol=0.0, atol=0.0, names=None):
    pairs = zip(compiled(model, target)(feeds), run_onnxruntime(model, feeds), strict=True)
    for number, (actual, expected) in enumerate(pairs):
        message = names[number] if names else ""
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=message, strict=True)


EXACT = {
    "floor of a quotient": lambda net, x: net.Floor(net.Div(x, 41.0)),
    "ceiling of a product and a sum": lambda net, x: net.Ceil(net.Add(net.Mul(net.Mul(x, 0.1), 10.0), -1.0)),
    "a quotient compared": lambda net, x: net.Equal(net.Div(x, 41.0), 3.0),
    "a quotient as an index": lambda net, x: net.Cast(net.Div(net.Clip(x, -200.0, 200.0), 41.0), to=7),
    "a large offset": lambda net, x: net.Sign(net.Div(net.Sub(x, 1.7e9), 300.0)),
    "a tiny guard": lambda net, x: net.Reciprocal(net.Add(net.Add(x, 1.0), 1e-9)),
    "offsets that cancel": lambda net, x: net.Sub(net.Add(x, 1e8), 1e8),
    "rounding": lambda net, x: net.Round(x),
    "positive infinity": lambda net, x: net.IsInf(x, detect_negative=0),
    "negative infinity": lambda net, x: net.IsInf(x, detect_positive=0),
    "a branch": lambda net, x: net.Where(net.Less(x, 1.0), -np.inf, x),
}
CLOSE = {
    "scaled after an offset": lambda net, x: net.Div(net.Sub(x, 1.7e9), 300.0),
    "log of softplus": lambda net, x: net.Log(net.Softplus(net.Clip(x, -80.0, 1e9))),
    "log": lambda net, x: net.Log(x),
    "tanh": lambda net, x: net.Tanh(x),
    "erf": lambda net, x: net.Erf(x),
    "exp": lambda net, x: net.Exp(x),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("cases", "rtol", "atol"), [(EXACT, 0, 0), (CLOSE, 1e-5, 1e-37)], ids=["exact", "close"]
)
def test_float_arithmetic(cases, rtol, atol, target):
    net = Net()
    inputs = [net.input(len(RARE)) for _ in cases]
    model = net.model(*(case(net, x) for case, x in zip(cases.values(), inputs, strict=True)))
    assert_same(model, dict.fromkeys(inputs, RARE), target, rtol, atol, list(cases))


STEPS = [
    lambda net, x, c: net.Add(x, c),
    lambda net, x, c: net.Sub(c, x),
    lambda net, x, c: net.Mul(x, c),
    lambda net, x, c: net.Div(x, c),
    lambda net, x, c: net.Max(x, c),
    lambda net, x, c: net.Abs(x),
]


@pytest.mark.parametrize("seed", range(3))
def test_random_arithmetic_before_a_decision_is_exact(seed):
    rng, net, outputs = np.random.default_rng(seed), Net(), []
    for _ in range(16):
        x = net.input(64)
        for step in rng.choice(STEPS, 4):
            x = step(net, x, float(rng.choice([3, 7, 41, 0.1, 1e6, -1e6, 255])))
        outputs.append(net.Floor(x))
    multiples = (rng.integers(-50, 50, 64) * rng.choice([1, 3, 7, 41, 255], 64)).astype("float32")
    assert_same(net.model(*outputs), {each.name: multiples for each in net.inputs})


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_passes_through_float_arithmetic(target):
    net = Net()
    x = net.input(1, 4, 4, 4)
    others = net.ReduceMax(x), net.MaxPool(x, kernel_shape=[4, 4]), net.Softmax(x, axis=1), net.Max(0.0, x)
    model = net.model(
        net.Relu(x), net.Clip(x, 0.0, 6.0), net.Sigmoid(x), net.Erf(x), net.HardSwish(x), *others
    )
    values = np.ones((1, 4, 4, 4), "float32")
    values[0, 0, 0, 0] = np.nan
    assert all(np.isnan(result.flat[0]) for result in compiled(model, target)({x: values}))


def classifier(net, x):
    return net.dense(net.Flatten(net.Relu(net.conv(x, 3, 8, 3, 3))), 8 * 6 * 6, 10)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("head", ["Softmax", "ArgMax"])
def test_a_nan_is_never_rounded_to_an_answer(head, calibrated, target):
    net = Net()
    model = net.model(getattr(net, head)(classifier(net, net.input(1, 3, 8, 8, name="image")), axis=1))
    dataset = random_feeds(model, 4)
    library, image = quantized(model, dataset if calibrated else None, target), dataset[0]["image"].copy()
    before = library(image)
    image[0, 2, 7, 7] = np.nan
    with pytest.raises(RelayqError, match="'image' holds NaN"):
        library(image)
    np.testing.assert_array_equal(library(**dataset[0]), before)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_made_inside_is_refused_and_one_replaced_is_not(target):
    net = Net()
    x = net.input(1, 3, 8, 8)
    model = net.model(classifier(net, net.Sqrt(net.Where(net.IsNaN(x), 0.0, x))))
    images = np.abs(np.concatenate([feeds[x] for feeds in random_feeds(model, 8)]))
    library, image = quantized(model, images, target), images[:1].copy()
    image[0, 0] = np.nan
    assert relative_error(library(image), run_onnxruntime(model, {x: image})[0]) < 0.05
    with pytest.raises(RelayqError, match="a NaN was to be rounded"):
        library(-images[:1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", ["float", "quantized", "compressed"])
def test_a_token_outside_the_table_is_named(form, target):
    net = Net()
    rows = net.Gather(net.weights(100, 32, depth=1), net.input(1, 4, dtype="int64", name="ids"))
    model = net.model(net.dense(rows, 32, 32))
    convert = {"float": lambda mod: mod, "quantized": relayq.quantize, "compressed": relayq.compress_weights}
    library, ids = relayq.build(convert[form](relayq.from_onnx(model)), target), np.array([[0, 99, -1, -100]])
    assert relative_error(library(ids), run_onnxruntime(model, {"ids": ids})[0]) < 0.2
    for bad in (100, -101, 2**40):
        with pytest.raises(RelayqError, match=f"'ids' holds the index {bad}.*0 to 99"):
            library(np.array([[0, 1, bad, 2]]))


INDEXING = {
    "GatherND": ((3, 2), lambda net, x, i: net.GatherND(x, i)),
    "GatherND by sample": ((4, 2, 1), lambda net, x, i: net.GatherND(x, i, batch_dims=1)),
    "GatherElements": ((3, 2, 5), lambda net, x, i: net.GatherElements(x, i, axis=1)),
    "ScatterND": ((3, 2), lambda net, x, i: net.ScatterND(x, i, net.weights(3, 6), reduction="add")),
    "ScatterElements": ((4, 1, 6), lambda net, x, i: net.ScatterElements(x, i, net.weights(4, 1, 6), axis=1)),
    "ScatterElements in part": (
        (2, 3, 2),
        lambda net, x, i: net.ScatterElements(x, i, net.weights(2, 3, 2), axis=1, reduction="max"),
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", INDEXING)
def test_indices_count_from_the_end_and_never_crash(name, target):
    (shape, op), net, rng = INDEXING[name], Net(opset=18), np.random.default_rng(0)
    model = net.model(op(net, net.input(4, 5, 6), net.input(*shape, dtype="int64")))
    feeds, run = {**random_feeds(model)[0], "x1": rng.integers(-4, 4, shape)}, compiled(model, target)
    np.testing.assert_allclose(run(feeds)[0], run_onnxruntime(model, feeds)[0], atol=1e-6)
    for bad in (5, 10**9, -(10**12)):
        feeds["x1"].flat[-1] = bad
        with pytest.raises(RelayqError, match="'x1'"):
            run(feeds)


def test_a_scatter_at_a_constant_negative_index():
    net = Net()
    model = net.model(net.ScatterND(net.input(4, 3), np.array([[-1], [0]]), net.input(2, 3)))
    assert_same(model, random_feeds(model)[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_arithmetic(dtype, target):
    net = Net()
    x, y, minus_three = net.input(40, dtype=dtype), net.input(40, dtype=dtype), np.array(-3, dtype)
    ops = [
        getattr(net, op)(x, y) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal")
    ]
    model = net.model(*ops, net.Mod(x, minus_three), net.Div(x, minus_three), net.Abs(x), net.Neg(x))
    values = np.random.default_rng(0).integers(-9, 9, 40) + 2 ** (np.iinfo(dtype).bits - 6) * (
        np.arange(40) % 2
    )
    feeds = {x: values.astype(dtype), y: np.resize([3, -3, 1, -1, 7], 40).astype(dtype)}
    run = compiled(model, target)
    for actual, expected in zip(run(feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    with pytest.raises(RelayqError, match="divided by zero"):
        run({**feeds, y: np.zeros(40, dtype)})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_products_are_exact_beyond_float32(dtype, target):
    net, rng, top = Net(), np.random.default_rng(0), np.iinfo(dtype).max
    zeros = np.array(3, "uint8"), np.array(top - 250, dtype)
    weights = rng.integers(top - 20, top, (1024, 8)).astype(dtype)
    product = net.MatMulInteger(net.input(4, 1024, dtype="uint8"), weights, *zeros)
    filters = rng.integers(top - 20, top, (4, 128, 3, 3)).astype(dtype)
    model = net.model(
        product, net.ConvInteger(net.input(1, 128, 4, 4, dtype="uint8"), filters, *zeros, pads=[1] * 4)
    )
    rows, image = rng.integers(230, 256, (4, 1024)), rng.integers(230, 256, (1, 128, 4, 4))
    found = compiled(model, target)({"x0": rows.astype("uint8"), "x1": image.astype("uint8")})
    np.testing.assert_array_equal(found[0], (rows - 3) @ (weights.astype(int) - (top - 250)))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image[0] - 3, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    expected = np.einsum("cyxij,fcij->fyx", windows, filters.astype(int) - (top - 250))
    np.testing.assert_array_equal(found[1][0], expected)
    assert found[0].min() > 2**24


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel"])
def test_nearest_resize_picks_onnxruntimes_pixels(coordinates):
    net, outputs = Net(), []
    x = net.input(1, 1, 30, 33)
    for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
        options = {"mode": "nearest", "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        outputs += [
            net.Resize(x, "", np.float32([1, 1, scale, scale]), **options) for scale in (1 / 3, 0.7, 1.1)
        ]
        outputs.append(net.Resize(x, "", "", np.array([1, 1, 10, 14]), **options))
    model = net.model(*outputs)
    assert_same(model, random_feeds(model)[0])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_constants_fold_by_the_models_own_opset(op, opset):
    net = Net(opset)
    x = net.input(2, 3, 4)
    model = net.model(net.Add(x, getattr(net, op)(net.weights(2, 3, 4), axis=1)), getattr(net, op)(x, axis=1))
    assert_same(model, random_feeds(model)[0], atol=1e-6)


def test_pools_and_norms_that_tvm_gets_wrong():
    net = Net(opset=18)
    x = net.input(1, 7, 6, 6)
    model = net.model(net.LpPool(x, p=3, kernel_shape=[2, 2]), net.LRN(x, size=3, alpha=0.5))
    assert_same(model, random_feeds(model)[0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_tvms_version_of_an_op_is_right_or_refused(coordinates):
    net = Net(opset=16)
    options = {"output_height": 2, "output_width": 2, "sampling_ratio": 2}
    aligned = net.RoiAlign(
        net.input(1, 2, 8, 8),
        net.input(2, 4),
        np.array([0, 0]),
        coordinate_transformation_mode=coordinates,
        **options,
    )
    model = net.model(aligned)
    try:
        assert_same(
            model, {**random_feeds(model)[0], "x1": np.float32([[0, 1, 5, 6], [2, 2, 7, 4]])}, atol=1e-5
        )
    except RelayqError as error:
        assert "other values than ONNX defines" in str(error)


def test_a_frontend_that_gives_wrong_values_is_caught(monkeypatch):
    net, x = Net(), b.placeholder("x0", (2, 3))
    monkeypatch.setattr(hosts.current(), "lift_onnx", lambda model: Graph((x,), (b.elementwise("tanh", x),)))
    with pytest.raises(RelayqError, match=r"\(Atan\) is not supported.*other values"):
        relayq.from_onnx(net.model(net.Atan(net.input(2, 3))))


@pytest.mark.slow
def test_two_like_draws_are_not_merged():
    net = Net()
    x = net.input(2, 3)
    model = net.model(net.Sub(net.RandomNormalLike(x), net.RandomNormalLike(x)))
    assert relayq.build(relayq.from_onnx(model))(np.zeros((2, 3), "float32")).all()


def test_odd_types_are_refused_by_name():
    net = Net(opset=21)
    x = net.input(2, 3)
    with pytest.raises(RelayqError, match="float8"):
        relayq.from_onnx(net.model(net.Cast(net.Cast(x, to=onnx.TensorProto.FLOAT8E4M3FN), to=1)))


def test_a_batch_that_is_written_into_the_model():
    def with_reshape(first):
        net = Net()
        rows = net.Reshape(net.input(1, 4, 3, 3), np.array(first))
        return net.model(net.Transpose(net.Softmax(rows), perm=[1, 0, 2]))

    with pytest.raises(RelayqError, match="samples would mix"):
        relayq.from_onnx(with_reshape([1, 4, -1]), {"x0": (4, 4, 3, 3)})
    model = with_reshape([-1, 4, 9])
    samples = random_feeds(model, 4)
    (together,) = compiled(model, shapes={"x0": (4, 4, 3, 3)})(
        {"x0": np.concatenate([x["x0"] for x in samples])}
    )
    expected = np.concatenate([run_onnxruntime(model, feeds)[0] for feeds in samples], axis=1)
    np.testing.assert_allclose(together, expected, atol=1e-6)


MASKINGS = {
    "where": lambda net, logits, mask: net.Where(net.Equal(mask, 0.0), -np.inf, logits),
    "added": lambda net, logits, mask: net.Add(logits, net.Mul(net.Sub(1.0, mask), -1e4)),
    "logarithm": lambda net, logits, mask: net.Add(logits, net.Log(mask)),
}


@pytest.mark.slow
@pytest.mark.parametrize("masking", MASKINGS)
def test_masked_frames_have_no_effect_though_calibration_saw_none(masking):
    net = Net()
    frames, mask = net.conv(net.input(1, 16, 300), 16, 512, 1), net.input(1, 1, 300)
    weights = net.Softmax(MASKINGS[masking](net, net.conv(net.Tanh(frames), 512, 512, 1), mask), axis=2)
    model = net.model(net.dense(net.ReduceSum(net.Mul(frames, weights), np.array([2]), keepdims=0), 512, 16))
    dataset = [{**feeds, "x1": np.ones((1, 1, 300), "float32")} for feeds in random_feeds(model, 4)]
    library = quantized(model, dataset)
    short = {**dataset[0], "x1": np.float32(np.arange(300) < 5).reshape(1, 1, 300)}
    other_padding = {**short, "x0": np.where(short["x1"], short["x0"], dataset[1]["x0"])}
    np.testing.assert_array_equal(library(**short), library(**other_padding))


@pytest.mark.parametrize("target", TARGETS)
def test_a_huge_value_after_integer_sums_saturates(target):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(1, 16), np.eye(16)))
    model = net.model(net.MatMul(net.Reciprocal(net.Add(hidden, 1e-9)), np.eye(16)))
    dataset = np.random.default_rng(0).uniform(0.5, 1, (16, 16)).astype("float32")
    library, (sample,) = quantized(model, dataset, target), dataset[:1].copy()
    sample[0] = 0
    assert library(sample[None])[0, 0] > 1.8


@pytest.mark.parametrize(("op", "shift"), [("Tanh", 0.0), ("Erf", 0.0), ("Sigmoid", 0.5), ("Exp", 1.0)])
def test_a_curve_near_zero_is_within_a_step(op, shift):
    net = Net()
    centred = net.Sub(getattr(net, op)(net.input(256)), shift)
    model = net.model(net.QuantizeLinear(net.Mul(centred, 1000.0), 1 / 128, np.uint8(128)))
    feeds = {"x0": np.linspace(-1e-3, 1e-3, 256, dtype="float32")}
    assert np.abs(compiled(model)(feeds)[0].astype(int) - run_onnxruntime(model, feeds)[0]).max() <= 1
    x = b.placeholder("x", (256,))
    codes = b.quantize(b.sub(b.elementwise(op.lower(), x), shift), 1e-3 / 128, 128.0)
    found = relayq.build(hosts.current().lower(Graph((x,), (codes,))))(feeds["x0"])
    assert np.abs(found.astype(int) - run_onnxruntime(model, feeds)[0]).max() <= 1


@pytest.mark.parametrize("target", TARGETS)
def test_imported_ties_round_as_onnx_says(target):
    """Doubling a scale puts every other code on a tie, whose way an odd zero point must not change."""
    net = Net()
    x, y = (net.DequantizeLinear(net.input(256, dtype="uint8"), 0.037, np.uint8(9)) for _ in range(2))
    outputs = [net.QuantizeLinear(z, 0.074, np.uint8(zero)) for z in (x, net.Add(x, y)) for zero in (4, 7)]
    codes = np.arange(256, dtype="uint8")
    assert_same(net.model(*outputs), {"x0": codes, "x1": codes[::-1] // 3}, target)


def test_a_float_remainder_has_the_sign_of_the_divisor():
    net = Net(opset=21)
    model = net.model(net.Mod(net.input(6), net.input(6), fmod=0))
    x, y = np.float32([[7, -7, 7, -6, -3, 3], [2, 2, -2, 3, np.inf, np.inf]])
    np.testing.assert_array_equal(compiled(model)({"x0": x, "x1": y})[0], [1, 1, -1, 0, np.inf, 3])


def test_unsigned_division_that_could_end_the_process_is_refused():
    net = Net()
    x = net.Cast(net.input(3), to=onnx.TensorProto.UINT32)
    with pytest.raises(RelayqError, match="divisor of zero"):
        relayq.from_onnx(net.model(net.Div(x, x)))
    assert_same(net.model(net.Div(x, np.uint32([1, 2, 7]))), {"x0": np.float32([5, 5, 50])})
