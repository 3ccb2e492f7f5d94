import itertools
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from relayq.data import MAX_BATCHES, Preprocessing, batches, open_dataset
from relayq.data.batching import RESIDENT_BYTES
from relayq.errors import RelayqError
from relayq.graph.node import TensorType

pytestmark = pytest.mark.hostless

SAMPLES = np.random.default_rng(0).normal(size=(6, 3, 4)).astype("float32")
IDS = np.arange(30).reshape(6, 5)
ONE_INPUT = {"data": TensorType((2, 3, 4), "float32")}
TWO_INPUTS = {**ONE_INPUT, "ids": TensorType((2, 5), "int32")}


class Tensor:
    """Behaves as a PyTorch tensor that needs a gradient does."""

    def __init__(self, array, detached=False):
        self.array, self.shape, self.detached = array, array.shape, detached

    def detach(self):
        return Tensor(self.array, detached=True)

    def cpu(self):
        return self

    def numpy(self):
        assert self.detached
        return self.array


def refilled_buffer():
    buffer = np.empty((1, 3, 4), "float32")
    for sample in SAMPLES:
        buffer[0] = sample
        yield buffer


def collected(dataset, inputs, name="data"):
    found = list(batches(dataset, inputs))
    for batch in found:
        assert {key: TensorType(a.shape, a.dtype.name) for key, a in batch.arrays.items()} == inputs
    return np.concatenate([batch.arrays[name][: batch.count] for batch in found])


FORMS = {
    "bare array": lambda: SAMPLES,
    "float64": lambda: SAMPLES.astype("float64"),
    "big-endian, column-major": lambda: np.asfortranarray(SAMPLES.astype(">f4")),
    "stack of whole batches": lambda: SAMPLES.reshape(3, 2, 3, 4),
    "dict": lambda: {"data": SAMPLES},
    "list of samples": lambda: list(SAMPLES),
    "nested lists": SAMPLES.tolist,
    "list of dicts with labels": lambda: [{"data": sample[None], "label": "cat"} for sample in SAMPLES],
    "generator of uneven batches": lambda: (part for part in np.split(SAMPLES, [3, 3, 4])),
    "loader of tensors and labels": lambda: [
        [Tensor(part), Tensor(np.zeros(3))] for part in np.split(SAMPLES, 2)
    ],
    "pairs of dict and label": lambda: [({"data": sample}, 7) for sample in SAMPLES],
    "refilled buffer": refilled_buffer,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form):
    np.testing.assert_array_equal(collected(FORMS[form](), ONE_INPUT), SAMPLES)


def test_a_last_batch_is_filled_with_repeats_and_says_so():
    *_, last = batches(SAMPLES, {"data": TensorType((4, 3, 4), "float32")})
    assert (last.count, last.size) == (2, 4)
    np.testing.assert_array_equal(last.arrays["data"], SAMPLES[[4, 5, 4, 5]])


def test_several_inputs_go_by_name_or_position():
    for dataset in ({"ids": IDS, "data": SAMPLES}, list(zip(SAMPLES, IDS, strict=True))):
        np.testing.assert_array_equal(collected(dataset, TWO_INPUTS), SAMPLES)
        np.testing.assert_array_equal(collected(dataset, TWO_INPUTS, "ids"), IDS)


def test_inputs_with_no_common_batch_axis_are_fed_call_by_call():
    inputs = {
        "x": TensorType((1, 5), "int64"),
        "state": TensorType((3, 4), "float32"),
        "n": TensorType((), "int64"),
    }
    found = list(batches({"x": IDS, "state": SAMPLES, "n": np.arange(6)}, inputs))
    assert [batch.arrays["n"].item() for batch in found] == list(range(6))
    np.testing.assert_array_equal(found[4].arrays["state"], SAMPLES[4])
    np.testing.assert_array_equal(found[4].arrays["x"], IDS[4:5])


def with_value(value):
    parts = [sample[None].astype("float64") for sample in SAMPLES]
    parts[3][0, 1, 2] = value
    return parts


@pytest.mark.parametrize(
    ("dataset", "inputs", "message"),
    [
        ([], ONE_INPUT, "dataset is empty"),
        (iter(()), ONE_INPUT, "generator can be read only once"),
        (SAMPLES[:0], ONE_INPUT, "dataset is empty"),
        (refilled_buffer, ONE_INPUT, "Call it first"),
        ([{"dat": SAMPLES}], ONE_INPUT, "Rename 'dat' to 'data'"),
        (with_value(np.nan), ONE_INPUT, "Batch 3 of the dataset, input 'data', holds NaN"),
        (with_value(1e300), ONE_INPUT, "too large for float32"),
        (SAMPLES.transpose(0, 2, 1), ONE_INPUT, r"shape \(6, 4, 3\).*Transpose"),
        (["cat.jpg"], ONE_INPUT, "not numbers"),
        ([list(SAMPLES)], ONE_INPUT, "Stack the samples"),
        (SAMPLES, TWO_INPUTS, "model has 2 inputs"),
        ({"data": SAMPLES, "ids": IDS[:5]}, TWO_INPUTS, "different number of samples"),
        ({"data": SAMPLES, "ids": IDS + 0.5}, TWO_INPUTS, "int32 cannot hold"),
        ({"data": SAMPLES, "ids": IDS + 2**40}, TWO_INPUTS, "int32 cannot hold"),
        (itertools.repeat(SAMPLES), ONE_INPUT, "more than 20,000 samples"),
    ],
)
def test_unusable_datasets_are_named_in_one_line(dataset, inputs, message):
    with pytest.raises(RelayqError, match=message) as raised:
        list(batches(dataset, inputs))
    assert "\n" not in str(raised.value)


def test_a_known_length_past_the_limit_is_refused_before_the_first_batch():
    too_many = np.broadcast_to(SAMPLES[0], (2 * MAX_BATCHES + 1, 3, 4))
    for dataset in (too_many, list(too_many)):
        with pytest.raises(RelayqError, match="limit"):
            next(batches(dataset, ONE_INPUT))


def test_an_attention_mask_of_minus_infinity_passes():
    assert collected(with_value(-np.inf), ONE_INPUT)[3, 1, 2] == -np.inf


def test_memory_does_not_grow_with_the_stream():
    def peak(count):
        tracemalloc.start()
        for _ in batches(
            (np.ones((1, 50_000)) for _ in range(count)), {"x": TensorType((1, 50_000), "float32")}
        ):
            pass
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(1000) < 1.1 * peak(10)


def test_a_npy_file_does_not_stay_in_memory(tmp_path):
    def resident():
        pattern = rf"{re.escape(str(path))}\n.*?Rss: +(\d+) kB"
        return 1024 * int(re.search(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)[1])

    path, width = tmp_path / "data.npy", RESIDENT_BYTES // 16
    np.save(path, np.ones((16, width), "float32"))
    sizes = [resident() for _ in batches(path, {"x": TensorType((1, width), "float32")})]
    assert len(sizes) == 16 and 0 < max(sizes) < 2 * RESIDENT_BYTES


def test_npy_and_npz_files(tmp_path):
    np.save(tmp_path / "donnée 1.npy", SAMPLES)
    np.savez(tmp_path / "positional.npz", SAMPLES, IDS)
    np.savez_compressed(tmp_path / "named.npz", ids=IDS, data=SAMPLES, labels=np.array(["cat", None]))
    np.testing.assert_array_equal(collected(str(tmp_path / "donnée 1.npy"), ONE_INPUT), SAMPLES)
    for name in ("positional.npz", "named.npz"):
        np.testing.assert_array_equal(collected(tmp_path / name, TWO_INPUTS, "ids"), IDS)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_cut_and_pickled_files_are_refused(tmp_path, save):
    path = tmp_path / ("data.npy" if save is np.save else "data.npz")
    save(path, SAMPLES)
    whole = path.read_bytes()
    for length in (0, 3, 20, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(RelayqError, match="damaged"):
            list(batches(path, ONE_INPUT))
    save(path, np.array([{"data": SAMPLES}], object))
    with pytest.raises(RelayqError, match="pickled"):
        list(batches(path, ONE_INPUT))


def test_image_options_are_not_silently_ignored_for_arrays(tmp_path):
    np.save(tmp_path / "data.npy", SAMPLES)
    with pytest.raises(RelayqError, match="images only"):
        open_dataset(tmp_path / "data.npy", ONE_INPUT, Preprocessing(mean=(0.5,)))


def test_plain_pixels_for_a_float_input_are_ambiguous():
    pixels = np.arange(72, dtype="uint8").reshape(6, 3, 4)
    with pytest.raises(RelayqError, match="holds uint8 values.*normalized"):
        list(batches(pixels, ONE_INPUT))
    np.testing.assert_array_equal(next(batches(pixels % 2, ONE_INPUT)).arrays["data"], pixels[:2] % 2)
