import re

import numpy as np
import pytest

from relayq.demo import resnet


def narrow_weights(width=8):
    """Random weights under ResNet-18's names, in place of the download."""
    generator, weights = np.random.default_rng(0), {}

    def add(conv, norm, channels, size):
        weights[f"{conv}.weight"] = generator.normal(
            0, (channels * size**2) ** -0.5, (width, channels, size, size)
        )
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = generator.uniform(0.5, 1, width)

    add("conv1", "bn1", 3, 7)
    for stage, block, number in np.ndindex(4, 2, 2):
        name = f"layer{stage + 1}.{block}"
        add(f"{name}.conv{number + 1}", f"{name}.bn{number + 1}", width, 3)
    add("layer2.0.downsample.0", "layer2.0.downsample.1", width, 1)
    weights |= {"fc.weight": generator.normal(size=(10, width)), "fc.bias": np.zeros(10)}
    return {name: value.astype("float32") for name, value in weights.items()}


@pytest.mark.slow
@pytest.mark.relay
def test_the_demo_prints_layers_agreement_size_and_speed(relayq_command, monkeypatch, tmp_path):
    monkeypatch.setattr(resnet, "download_weights", narrow_weights)
    monkeypatch.setattr(resnet, "SIDE", 32)
    output = relayq_command("demo", "--folder", tmp_path)
    assert len(re.findall(r"conv2d .* int8$", output, re.MULTILINE)) == 18
    assert int(re.search(r"Agreement +(\d+)% of 100", output)[1]) >= 95
    assert re.search(r"Size .*\nSpeed +[\d.]+ ms", output)
    assert "Error by layer" in (tmp_path / "report.html").read_text(encoding="utf-8")
