"""The digests by which workers tell whether they have the same weights."""

import json
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard_api.stubs.link_pb2 import ModelCard
from tokenyard_worker import weights
from tokenyard_worker.identity import Identity
from tokenyard_worker.sidecar.vllm_rs.files import loaded_weights
from tokenyard_worker.weights import WHOLE_UP_TO, model_digest

# The first tensor fills a file past the size up to which all of it is read.
SIZES = [WHOLE_UP_TO, 8, 20_000, 100]


def write_sparse(path, sizes=SIZES):
    """A safetensors file of zeros. Returns where each tensor starts and ends."""
    ends = [sum(sizes[: count + 1]) for count in range(len(sizes))]
    spans = [(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    tensors = {str(name): {"data_offsets": span} for name, span in enumerate(spans)}
    header = json.dumps(tensors | {"__metadata__": {"format": "pt"}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + ends[-1])
    return [(8 + len(header) + start, 8 + len(header) + end) for start, end in spans]


def poke(path, place, content=b"\1"):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(content)


def test_a_change_of_any_one_tensor_is_seen(tmp_path):
    spans = write_sparse(file := tmp_path / "model.safetensors")
    digests = [model_digest(tmp_path)]
    for start, end in spans:
        for place in (start, (start + end) // 2, end - 1):
            poke(file, place)
            digests.append(model_digest(tmp_path))
    assert len(set(digests)) == len(digests)


def test_of_a_large_file_only_samples_are_read(tmp_path, monkeypatch):
    write_sparse(tmp_path / "model.safetensors", [2**28] * 4)
    pread, lengths = weights.os.pread, []
    monkeypatch.setattr(weights.os, "pread", lambda *given: lengths.append(given[1]) or pread(*given))
    model_digest(tmp_path)
    assert 0 < sum(lengths) < 2**16


@given(st.binary(max_size=40) | st.sampled_from([b"[]", b'{"a":1}', b'{"a":{"data_offsets":[-99,"x"]}}']))
def test_a_large_file_in_any_other_format_is_sampled_too(tmp_path_factory, head):
    write_sparse(file := tmp_path_factory.getbasetemp() / "pytorch_model.bin")
    poke(file, 0, len(head).to_bytes(8, "little") + head)
    before = model_digest(file)
    poke(file, file.stat().st_size - 1)
    assert model_digest(file) != before


def test_only_the_content_of_what_an_engine_reads_counts(tmp_path):
    model = tmp_path / "model"
    for name in ("model.safetensors", "config.json", "1_Pooling/config.json", "checkpoint-5/config.json"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text("1")
    first = model_digest(model)
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    for name in ("README.md", "._config.json", "checkpoint-5/config.json"):
        (copy / name).write_text("2")
    assert model_digest(copy) == first
    digests = {first}
    for name in ("model.safetensors", "config.json", "1_Pooling/config.json"):
        (copy / name).write_text("2")
        digests.add(model_digest(copy))
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("flag", "file", "value"),
    [("chat_template", "t.jinja", "t.jinja"), ("generation_config", "generation_config.json", "")],
)
def test_a_file_that_a_flag_names_counts_by_its_content(tmp_path, flag, file, value):
    def fingerprint(content):
        (tmp_path / file).write_text(content)
        return Identity.of("weights", {flag: str(tmp_path / value)}).fingerprint(ModelCard())

    assert fingerprint("1") == fingerprint("1") != fingerprint("2")


def test_vllm_rs_matches_nobody_if_its_files_changed_after_it_began_to_load(tmp_path):
    (tmp_path / "model.safetensors").write_text("1")
    now = time.time_ns()
    later, earlier = ([str(now + sign * n * 10**11) for n in (1, 2)] for sign in (1, -1))
    assert {loaded_weights(tmp_path, instance) for instance in later} == {model_digest(tmp_path)}
    assert len({model_digest(tmp_path), *(loaded_weights(tmp_path, instance) for instance in earlier)}) == 3
