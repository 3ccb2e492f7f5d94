"""What users stored with each release still opens, whole. `write_release.py` wrote these files."""

import json
import logging
import lzma
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from onnx_models import relative_error

import relayq
from relayq import system
from relayq.hosts.lowering import collect_kernels
from relayq.report import make_report
from relayq.runtime.installed import host_name
from relayq.tuning import log

RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/relay"))
pytestmark = pytest.mark.skipif("avx2" not in system.cpu_flags(), reason="the files are for x86-64 with AVX2")


@pytest.fixture(scope="module", params=RELEASES)
def files(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for packed in (Path(__file__).parent / request.param / host_name()).iterdir():
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


def error_of(model, files, name="quantized"):
    values = np.load(files / "values.npz")
    return relative_error(np.stack(model(values["image"], values["tokens"])), values[name])


def saved(files, name="quantized"):
    relayq.hosts.current()
    return tvm.ir.load_json((files / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["cpu", "stock", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_module_runs_and_knows_its_kernels(files, name):
    model = relayq.load(files / f"{name}.so")
    assert [port.name for port in model.inputs] == ["image", "tokens"]
    assert error_of(model, files) < (0.01 if name == "cuda" else 1e-6)
    assert sum(row.macs for row in model.time_kernels(rounds=1)) > 1e5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quantized", "simulated", "dynamic", "compressed"])
def test_saved_ir_builds(files, name):
    mod = saved(files, name)
    assert error_of(relayq.build(mod), files, name) < 0.005
    assert len(relayq.layers(mod)) == 12
    assert relayq.findings(mod).mode == {"dynamic": "dynamic", "compressed": "weights"}.get(name, "static")


@pytest.mark.slow
def test_a_ranges_file_gives_the_same_model(files):
    with relayq.qconfig(load_ranges=files / "ranges.json"):
        qmod = relayq.quantize(relayq.from_onnx(files / "model.onnx"))
    assert error_of(relayq.build(qmod), files) < 0.002


def test_a_ranges_file_is_refused_for_other_weights(files):
    model = onnx.load(files / "model.onnx")
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1:
            other = onnx.numpy_helper.to_array(tensor)[::-1, ::-1] * 2
            tensor.CopyFrom(onnx.numpy_helper.from_array(other, tensor.name))
    with relayq.qconfig(load_ranges=files / "ranges.json"), pytest.raises(ValueError, match="other weights"):
        relayq.quantize(relayq.from_onnx(model))


@pytest.mark.slow
def test_every_record_of_a_tuning_log_applies(files, caplog):
    records = log.read(files / "tune.log")
    tuned = {record.description for record in records if record.task != log.TRIAL}
    with collect_kernels() as nodes, caplog.at_level(logging.WARNING):
        relayq.build(saved(files), "cpu:haswell", files / "tune.log")
    assert len(tuned) > 5
    assert tuned <= {node.attrs["kernel"].description for node in nodes}
    assert not caplog.records
    relayq.build(saved(files, "compressed"), "cpu:haswell", files / "tune.log")
    assert f"of its {len(tuned)} tuned kernels are not in this build" in caplog.text


@pytest.mark.slow
def test_a_report_keeps_its_fields(files, tmp_path):
    mod = saved(files)
    make_report(mod, relayq.build(mod)).write(tmp_path / "report.json")
    old, new = (json.loads((folder / "report.json").read_text()) for folder in (files, tmp_path))
    assert old.keys() <= new.keys()
    assert old["layers"][0].keys() <= new["layers"][0].keys()
    assert old["version"] == new["version"]
