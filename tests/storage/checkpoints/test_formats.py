import datetime
import functools
import importlib
import json
import pickle
import random
import sys
import zipfile
from collections import defaultdict, deque
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.testing import assert_close
from torch.utils.serialization import config as serialization_config

from talweg import average_checkpoints
from talweg.errors import InputError
from talweg.storage.checkpoints import (
    Checkpoint,
    LazyTensor,
    load_torch_file,
    load_weights,
    open_checkpoint,
    preserve_weights,
    registry,
    save_weights,
    write_checkpoint,
)
from tests.storage.checkpoints.formats import FORMATS, create_small_network, save_run


def read_tensors(source, **options):
    return {name: t.read() for name, t in open_checkpoint(source, **options).tensors.items()}


def assert_equal(actual, expected):
    assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def create_unusual_tensors():
    return {
        "half": torch.randn(3, 5).bfloat16(),
        "flags": torch.tensor([True, False, True]),
        "double": torch.randn(2, dtype=torch.float64),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "complex": torch.randn(2, dtype=torch.complex64),
    }


def create_tied_network(seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    net[1].weight = net[0].weight
    return net


@pytest.mark.parametrize("format_name", FORMATS)
def test_each_format_is_read_and_written_as_its_own_library_does(tmp_path, format_name):
    suffix, _, load = FORMATS[format_name]
    old, new = create_unusual_tensors(), create_unusual_tensors()
    (path,) = save_run(tmp_path, [old], format_name)
    assert_equal(read_tensors(path), old)
    tensors = {name: LazyTensor.from_tensor(t) for name, t in new.items()}
    write_checkpoint(tmp_path / f"new{suffix}", tensors, open_checkpoint(path))
    assert_equal(load(tmp_path / f"new{suffix}"), new)
    assert_equal(load(path), old)


def test_views_and_ties_survive_rewriting(tmp_path):
    def create_views(flat):
        return {
            "a": flat[2:8].view(2, 3).T,
            "b": flat[8:],
            "tied": flat[8:],
            "expanded": flat[:2].expand(3, 2),
            "channels_last": flat.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        }

    old, new = create_views(torch.randn(12)), create_views(torch.randn(12))
    (path,) = save_run(tmp_path, [old])
    tensors = {name: LazyTensor.from_tensor(t) for name, t in new.items()}
    write_checkpoint(tmp_path / "new.pt", tensors, open_checkpoint(path))
    written = torch.load(tmp_path / "new.pt", mmap=True)
    assert_equal(written, new)
    assert_equal(read_tensors(tmp_path / "new.pt"), new)
    assert_equal(read_tensors(path), old)
    assert written["b"].data_ptr() == written["tied"].data_ptr()
    assert zipfile.ZipFile(tmp_path / "new.pt").testzip() is None


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_archive_is_read(tmp_path, method):
    state = create_small_network().state_dict()
    (path,) = save_run(tmp_path, [state])
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new.pt", "w", method) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_equal(read_tensors(tmp_path / "new.pt"), state)


@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.5, 0.99])
@pytest.mark.parametrize("format_name", FORMATS)
def test_a_truncated_file_is_named(tmp_path, format_name, kept_fraction):
    (path,) = save_run(tmp_path, [create_small_network().state_dict()], format_name)
    file = max(path.iterdir(), key=lambda p: p.stat().st_size) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: int(kept_fraction * file.stat().st_size)])
    with pytest.raises(InputError, match=f"{file.name} is truncated"):
        open_checkpoint(path)


@pytest.mark.parametrize("format_name", ["torch", "distributed"])
def test_a_file_that_would_run_code_does_not(tmp_path, format_name):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    if format_name == "distributed":
        (path,) = save_run(tmp_path, [{"w": torch.ones(2)}], format_name)
        (path / ".metadata").write_bytes(pickle.dumps(CreatesFile()))
    else:
        (path,) = save_run(tmp_path, [{"w": torch.ones(2), "x": CreatesFile()}], format_name)
    with pytest.raises(InputError, match=r"step-8.* would run code.*open"):
        open_checkpoint(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shard", ["gone.safetensors", "../outside.safetensors"])
def test_an_index_names_only_files_of_its_directory(tmp_path, shard):
    save_file({"w": torch.ones(2)}, tmp_path / "outside.safetensors")
    (tmp_path / "m").mkdir()
    index = json.dumps({"weight_map": {"w": shard}})
    (tmp_path / "m/model.safetensors.index.json").write_text(index)
    with pytest.raises(InputError, match="incomplete"):
        open_checkpoint(tmp_path / "m")


def test_two_sets_that_match_the_model_need_a_key(tmp_path):
    a, b = create_small_network(0).state_dict(), create_small_network(1).state_dict()
    (path,) = save_run(tmp_path, [{"generator": a, "critic": b}])
    with pytest.raises(InputError, match=r"'generator', 'critic'.*--key"):
        load_weights(create_small_network(), path)
    assert_equal(read_tensors(path, key="critic"), b)
    with pytest.raises(InputError, match="no weights under 'ema'"):
        open_checkpoint(path, key="ema")


def test_the_sets_that_match_the_model_are_loaded(tmp_path):
    parts = nn.ModuleDict({"model": create_small_network(1), "generator": create_tied_network(1)})
    (path,) = save_run(tmp_path, [{key: part.state_dict() for key, part in parts.items()}])
    combined = nn.ModuleDict(
        {"model": create_small_network(0), "generator": create_tied_network(0)}
    )
    for actual, expected in (combined, parts), (create_tied_network(0), parts["generator"]):
        load_weights(actual, path)
        assert_equal(actual.state_dict(), expected.state_dict())


def test_the_legacy_format_is_named_with_a_conversion_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = create_small_network().state_dict()
    torch.save(state, "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="legacy non-zip format") as raised:
        open_checkpoint("old.pt")
    exec(str(raised.value).partition("convert it: ")[2])
    assert_equal(read_tensors("converted.pt"), state)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"net": model, "epoch": 1}])
def test_a_pickled_module_is_refused_with_an_export_that_works(tmp_path, monkeypatch, wrap):
    monkeypatch.chdir(tmp_path)
    torch.save(wrap(create_small_network()), "module.pt")
    with pytest.raises(InputError, match="pickled module") as raised:
        open_checkpoint("module.pt")
    exec(str(raised.value).partition("export its weights: ")[2])
    assert_equal(read_tensors("weights.pt"), create_small_network().state_dict())


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_metadata_beside_the_weights_is_read_past_and_preserved(tmp_path, protocol):
    metadata = {
        "version": torch.__version__,
        "started": datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC),
        "paths": [Path("a"), PureWindowsPath("b")],
        "history": defaultdict(list, loss=deque([0.5], maxlen=3)),
        "by_index": {1: {torch.float16, torch.device("cpu")}},
        "activation": nn.functional.gelu,
        "bytes": b"\xff",
    }
    incomparable = {
        "numpy": [np.arange(3.0), np.array(["a", None]), np.random.default_rng(0)],
        "states": [np.random.get_state(), random.getstate(), torch.get_rng_state()],
        "factory": functools.partial(torch.optim.Adam, lr=0.1),
        "criterion": nn.CrossEntropyLoss(),
        "enum": torch.ao.quantization.QuantType.QAT,
    }
    old, new = create_small_network(0).state_dict(), create_small_network(1).state_dict()
    tree = {"model": old, "metadata": metadata, "other": incomparable}
    torch.save(tree, tmp_path / "old.pt", pickle_protocol=protocol)
    with serialization_config.patch({"load.mmap": True}):
        checkpoint = open_checkpoint(tmp_path / "old.pt")
    write_checkpoint(tmp_path / "new.pt", open_checkpoint(new).tensors, checkpoint)
    written = torch.load(tmp_path / "new.pt", weights_only=False)
    assert_equal(written["model"], new)
    assert written["metadata"] == metadata
    assert_equal(load_torch_file(tmp_path / "new.pt")["model"], new)


def test_no_class_that_a_file_names_is_imported_or_called(tmp_path, monkeypatch):
    (tmp_path / "recorded_module.py").write_text("class Config(dict): pass")
    monkeypatch.syspath_prepend(tmp_path)
    config = importlib.import_module("recorded_module").Config(width=3)
    torch.save({"model": create_small_network().state_dict(), "config": config}, tmp_path / "a.pt")
    del sys.modules["recorded_module"]
    assert load_torch_file(tmp_path / "a.pt")["config"] == {"width": 3}
    assert "recorded_module" not in sys.modules


def test_an_array_built_on_the_files_bytes_is_refused(tmp_path):
    class ObjectArray:
        def __reduce__(self):
            return np.ndarray, ((1,), "O", bytearray(8))

    (path,) = save_run(tmp_path, [{"weight": torch.ones(2), "extra": ObjectArray()}])
    with pytest.raises(InputError, match=r"calls numpy\.ndarray"):
        open_checkpoint(path)


@pytest.mark.parametrize("format_name", ["torch", "safetensors"])
def test_floats_of_eight_bits_or_fewer_keep_their_bytes(tmp_path, format_name):
    dtypes = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
    codes = torch.arange(8, dtype=torch.uint8).view(2, 4)
    state = {str(d): codes.clone().view(d) for d in (*dtypes, torch.float4_e2m1fn_x2)}
    (path,) = save_run(tmp_path, [state], format_name)
    checkpoint = open_checkpoint(path)
    write_checkpoint(tmp_path / "new.safetensors", checkpoint.tensors, checkpoint)
    for name, tensor in load_file(tmp_path / "new.safetensors").items():
        assert tensor.dtype == state[name].dtype and torch.equal(tensor.view(torch.uint8), codes)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("variant", ["safetensors", "rank_index"])
def test_variants_of_distributed_checkpoints_are_rewritten(tmp_path, variant):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    formats = {"safetensors": SerializationFormat.SAFETENSORS}
    writer = dcp.FileSystemWriter(
        tmp_path / "old", serialization_format=formats.get(variant, SerializationFormat.TORCH_SAVE)
    )
    old, new = create_small_network(0).state_dict(), create_small_network(1).state_dict()
    tree = {"model": old, "optimizer": {"m": torch.ones(2)}, "step": 3}
    dcp.save(tree, storage_writer=writer, no_dist=True, use_collectives=variant != "rank_index")
    assert_equal(read_tensors(tmp_path / "old"), old)
    checkpoint = open_checkpoint(tmp_path / "old")
    write_checkpoint(tmp_path / "new", open_checkpoint(new).tensors, checkpoint)
    dcp.load(tree, checkpoint_id=tmp_path / "new", no_dist=True)
    assert_equal(tree["model"], new)


def test_a_new_format_is_one_class_and_one_registration(tmp_path, monkeypatch):
    class NumpyFile(Checkpoint):
        suffixes = (".npz",)

        def __init__(self, path):
            self.path = path
            tensors = {n: LazyTensor.from_tensor(torch.tensor(a)) for n, a in np.load(path).items()}
            super().__init__(str(path), tensors)

        @classmethod
        def write_tensors(cls, output_path, tensors):
            np.savez(output_path, **{name: t.read().numpy() for name, t in tensors.items()})

        def write_with_replacements(self, output_path, replacements):
            self.write_tensors(
                output_path, {name: replacements.get(t, t) for name, t in self.tensors.items()}
            )

    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, NumpyFile])
    for step in 1, 2:
        np.savez(tmp_path / f"step-{step}.npz", weight=np.full(2, float(step)))
    average_checkpoints(tmp_path, tmp_path / "mean.npz")
    assert np.load(tmp_path / "mean.npz")["weight"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_saved_tied_weights_load_into_the_plain_model(tmp_path, name):
    save_weights(create_tied_network(0), tmp_path / name)
    other = create_tied_network(1)
    other.load_state_dict((torch.load if name == "m.pt" else load_file)(tmp_path / name))
    assert_equal(other.state_dict(), create_tied_network(0).state_dict())


def test_a_file_with_one_name_of_a_tied_weight_loads(tmp_path):
    save_model(create_tied_network(0), tmp_path / "m.safetensors")
    other = create_tied_network(1)
    load_weights(other, tmp_path / "m.safetensors")
    assert_equal(other.state_dict(), create_tied_network(0).state_dict())


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "net.", "net._orig_mod."])
def test_prefixes_are_matched_and_the_model_is_restored(prefix):
    net, state = create_small_network(0), create_small_network(1).state_dict()
    with pytest.raises(KeyError), preserve_weights(net):
        load_weights(net, {prefix + name: t for name, t in state.items()})
        assert_equal(net.state_dict(), state)
        raise KeyError
    assert_equal(net.state_dict(), create_small_network(0).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.bias": None}, "lacks the model's '3.bias'"),
        ({"4.bias": torch.ones(1)}, "has '4.bias', but"),
        ({"3.bias": torch.ones(1)}, r"'3.bias' as \(1,\), but the model has it as \(3,\)"),
    ],
)
def test_a_checkpoint_that_does_not_match_changes_nothing(change, message):
    net = create_small_network(0)
    with pytest.raises(InputError, match=message):
        load_weights(net, create_small_network(1).state_dict() | change)
    assert_equal(net.state_dict(), create_small_network(0).state_dict())
