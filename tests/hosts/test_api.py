"""The public functions, on modules written with stock TVM."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stock
import tvm
from stock import RELAY, ir, nn, op, relative_error

import relayq
from relayq import RelayqError, hosts
from relayq.graph import build as b
from relayq.graph.ops import evaluate

SHAPE = (1, 8, 6, 6)
SAMPLES = stock.Weights(2).normal(8, *SHAPE[1:])
IMAGE = SAMPLES[:1]


@functools.cache
def network():
    """Two convs and a dense layer whose weights are parameters, and its float result on IMAGE."""
    draw = stock.Weights(3)
    shapes = {"stem_weight": (8, 8, 3, 3), "body.weight": (8, 8, 1, 1), "head_weight": (5, 8)}
    params = {name: draw.normal(*shape) / 4 for name, shape in shapes.items()}
    x, stem, body, head = (stock.var(name, shape) for name, shape in {"x": SHAPE, **shapes}.items())
    y = nn.conv2d(nn.relu(nn.conv2d(x, stem, padding=(1, 1))), body)
    mod = stock.module([x, stem, body, head], stock.dense(op.mean(y, [2, 3]), head))
    return mod, params, evaluate(hosts.current().lift(mod, params), IMAGE)[0]


@functools.cache
def quantized():
    mod, params, _ = network()
    with relayq.qconfig(guard=False):
        return relayq.quantize(mod, params, SAMPLES)


def precisions(mod):
    return [row.precision for row in relayq.layers(mod)]


def test_layers_are_named_after_their_weights_and_the_module_is_left_alone():
    mod, params, _ = network()
    before = tvm.ir.save_json(mod)
    with relayq.qconfig(skip_layers=["bo*"]):
        table = relayq.layers(relayq.quantize(mod, params))
    assert [(row.index, row.name, row.op, row.shape, row.precision) for row in table] == [
        (0, "stem", "conv2d", (8, 8, 3, 3), "int8"),
        (1, "body", "conv2d", (8, 8, 1, 1), "float32"),
        (None, "head", "dense", (5, 8), "int8"),
    ]
    assert tvm.ir.save_json(mod) == before


@pytest.mark.parametrize("first", [0, 1])
def test_conv_indices_follow_operand_order(first):
    x, draw = stock.var("x", SHAPE), stock.Weights()
    branches = [draw.conv(x, 8, 8, size=1), draw.conv(x, 8, 8, size=3)]
    table = relayq.layers(stock.module([x], op.add(branches[first], branches[1 - first])))
    assert [row.shape[-1] for row in table] == [[1, 3], [3, 1]][first]


@pytest.mark.slow
def test_the_passes_compose_and_each_result_prints_serializes_and_runs():
    mod, params, expected = network()
    with relayq.qconfig(skip_conv_layers=[0], guard=False):
        passes = [relayq.partition(), relayq.annotate(), relayq.calibrate(SAMPLES), relayq.realize()]
    step = start = relayq.prerequisite_optimize(mod, params)
    for each in passes:
        assert isinstance(each, tvm.transform.Pass)
        step = tvm.ir.load_json(tvm.ir.save_json(each(step)))
        assert "relayq." in str(step)
        if RELAY:
            step = ir.transform.FoldConstant()(ir.transform.InferType()(step))
        else:
            assert ir.analysis.check_well_formed(step)
            step = ir.transform.FoldConstant()(step)
        if each in passes[2:]:
            assert 0 < relative_error(stock.run(step, IMAGE)[0], expected) < 0.05
    assert (
        precisions(step) == precisions(tvm.transform.Sequential(passes)(start)) == ["float32", "int8", "int8"]
    )
    assert relayq.findings(step).samples == len(SAMPLES)


def test_passes_out_of_order_say_which_is_missing():
    mod = relayq.prerequisite_optimize(*network()[:2])
    with pytest.raises(RelayqError, match=r"annotate\(\)"):
        relayq.calibrate()(mod)
    with pytest.raises(RelayqError, match=r"calibrate\(\)"):
        relayq.realize()(relayq.annotate()(mod))


@pytest.mark.parametrize("opt_level", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_a_stock_build_gives_the_values_of_the_graph_without_warnings(opt_level, caplog, capfd):
    (expected,) = evaluate(hosts.current().lift(quantized()), IMAGE)
    caplog.clear()
    capfd.readouterr()
    (actual,) = stock.run(quantized(), IMAGE, opt_level=opt_level)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert not caplog.records
    assert capfd.readouterr().err == ""


@pytest.mark.relax
@pytest.mark.slow
def test_other_relax_pipelines():
    target = tvm.target.Target("llvm")
    with_no_target = ir.get_pipeline("zero")(quantized())
    built = tvm.compile(with_no_target, target, relax_pipeline=ir.get_default_pipeline(target))
    actual = ir.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(IMAGE)).numpy()
    assert relative_error(actual, network()[2]) < 0.05
    with pytest.raises(RelayqError, match="Pass one"):
        tvm.compile(quantized())


def test_equal_layers_share_one_kernel():
    x, draw = stock.var("x", (4, 16)), stock.Weights()
    y = functools.reduce(lambda y, _: nn.relu(draw.dense(y, 16, 16)), range(4), x)
    manifest = relayq.build(stock.module([x], y)).manifest
    assert (len(manifest.calls), len(manifest.kernels)) == (4, 1)


@pytest.mark.relax
def test_the_only_function_is_the_network():
    mod, params, _ = network()
    assert precisions(relayq.quantize(tvm.IRModule({"forward": mod["main"]}), params)) == ["int8"] * 3


@pytest.mark.slow
def test_threads_quantize_at_once_under_their_own_options():
    def quantize(skipped):
        with relayq.qconfig(skip_conv_layers=[skipped]):
            return precisions(relayq.quantize(*network()[:2])).index("float32")

    network()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(quantize, [0, 1] * 8)) == [0, 1] * 8


def test_a_float_region():
    x, draw = stock.var("x", SHAPE), stock.Weights()
    inside = draw.conv(relayq.float_begin(draw.conv(x, 8, 8)), 8, 8)
    mod = stock.module([x], draw.conv(relayq.float_end(nn.relu(inside)), 8, 8))
    table = relayq.layers(relayq.quantize(mod))
    assert [(row.precision, row.reason) for row in table] == [
        ("int8", ""),
        ("float32", "in a float region"),
        ("int8", ""),
    ]


def test_do_simulation_stops_before_realize():
    with relayq.qconfig(do_simulation=True):
        graph = hosts.current().lift(relayq.quantize(*network()[:2]))
    assert {node.dtype for node in graph.nodes if node.op == "conv"} == {"float32"}
    assert 0 < relative_error(evaluate(graph, IMAGE)[0], network()[2]) < 0.05


def test_a_users_rule(monkeypatch):
    from relayq.hosts.rules import RULES

    monkeypatch.setitem(RULES, "cosh", None)

    @relayq.register_rule("cosh")
    def cosh(call):
        grown = b.elementwise("exp", call.args[0])
        return b.mul(b.add(grown, b.div(1.0, grown)), 0.5)

    x = stock.var("x", SHAPE)
    graph = hosts.current().lift(stock.module([x], op.cosh(x)))
    np.testing.assert_allclose(evaluate(graph, IMAGE)[0], np.cosh(IMAGE), rtol=1e-5)
    with pytest.raises(RelayqError, match="no op named"):
        relayq.register_rule("cosine_h", cosh)
    with pytest.raises(RelayqError, match="register_rule"):
        relayq.register_annotate_function("cosh")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["enabled", "fully_integral"])
def test_partitioned_conversions(mode):
    x, draw = stock.var("x", SHAPE), stock.Weights()
    mod = stock.module([x], draw.conv(nn.relu(draw.conv(x, 8, 8)), 8, 4))
    with relayq.qconfig(partition_conversions=mode, guard=False):
        parts = relayq.quantize(mod, dataset=SAMPLES)
    core = parts["quantized_main"]
    operands = [p.checked_type if RELAY else p.ty for p in core.params]
    results = (core.ret_type if RELAY else core.ret_ty).fields
    assert [str(each.dtype) for each in (*operands, *results)] == ["uint8", "int32"]
    assert {"quantize_inputs", "dequantize_outputs"} < {name.name_hint for name in parts.get_global_vars()}
    assert precisions(parts) == ["int8", "int8"]
    (expected,) = evaluate(hosts.current().lift(mod), IMAGE)
    assert relative_error(stock.run(parts, IMAGE)[0], expected) < 0.05
    assert relative_error(relayq.build(parts)(IMAGE), expected) < 0.05


def test_fully_integral_names_a_float_layer():
    with relayq.qconfig(partition_conversions="fully_integral", skip_conv_layers=[0], guard=False):
        with pytest.raises(RelayqError, match="layer 'stem'"):
            relayq.quantize(*network()[:2], SAMPLES)


def test_bad_arguments():
    mod, params, _ = network()
    with pytest.raises(RelayqError, match="IRModule"):
        relayq.quantize("model.onnx")
    with pytest.raises(RelayqError, match='"main"'):
        relayq.quantize(tvm.IRModule())
    with pytest.raises(RelayqError, match=r"params\['head_weight'\] is float32\[3\]"):
        relayq.quantize(mod, {**params, "head_weight": np.zeros(3, "float32")})
    for target, message in {
        "cpu:haswel": "cpu:haswell",
        "cuda:75": "architecture",
        "gpu": "not a target",
    }.items():
        with pytest.raises(RelayqError, match=message):
            relayq.build(mod, target)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["relayq, tvm", "relayq.kernels, tvm"])
def test_a_serialized_module_reloads_when_tvm_is_imported_after_relayq(imports, tmp_path):
    (tmp_path / "module.json").write_text(tvm.ir.save_json(quantized()))
    code = f"import sys, {imports}; print(tvm.ir.load_json(open(sys.argv[1]).read()))"
    assert "relayq.layer" in python(code, tmp_path / "module.json")


def test_importing_relayq_imports_nothing_heavy():
    assert python("import sys, relayq; print({'numpy', 'tvm'} & set(sys.modules))") == "set()"


@pytest.mark.parametrize(
    ("folder", "version", "message"),
    [(None, "", "not installed"), ("relax", "0.22.0", "not one that"), ("relay", "0.14.dev0", "TVM 0.14")],
)
def test_a_missing_or_unsupported_tvm_gets_the_install_command(folder, version, message, tmp_path):
    if folder:
        (tmp_path / "tvm" / folder).mkdir(parents=True)
        (tmp_path / "tvm/__init__.py").write_text(f"__version__ = {version!r}")
    code = (
        "import sys, relayq; from relayq import hosts\n"
        "sys.path[:] = [sys.argv[1], *(path for path in sys.path if 'site-packages' not in path)]\n"
        "try: hosts.current()\n"
        "except relayq.RelayqError as error: print(error)"
    )
    output = python(code, tmp_path)
    assert message in output
    assert "pip install 'relayq[relax]'" in output


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True])
def test_a_tvm_newer_than_the_tested_one_is_tried(broken):
    script = f"""
import tvm
tvm.__version__ = "99.0.0"
if {broken}:
    del tvm.te.extern
import relayq
relayq.partition()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, "does not work with this TVM 99.0.0" in result.stderr) == (broken, broken)
