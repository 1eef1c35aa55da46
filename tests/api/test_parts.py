"""A part of a model is never published as the whole, and a refusal's advice leads to the whole."""

import argparse
import io
import json
import tarfile
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoints import Net, assert_same, randn, saved, state, written_by
from support.client import ok, problem, warned, warning_codes
from torch import nn

A, B = {"a": randn(2)}, {"b": randn(3)}
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
SHARDS = {FIRST: safetensors.torch.save(A), SECOND: safetensors.torch.save(B)}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST, "b": SECOND}})}
SINGLE = {"model.safetensors": safetensors.torch.save(state())}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def assert_part(response, *mentions):
    return problem(response, 422, *mentions, code="incomplete_weights")["detail"]


@pytest.mark.parametrize(("present", "missing"), [(FIRST, SECOND), (SECOND, FIRST)])
@pytest.mark.parametrize("beside", [{}, {"config.json": "{}"}], ids=["alone", "with a configuration"])
def test_one_numbered_shard_is_refused(embedded, model, present, missing, beside):
    assert_part(embedded.upload_files(model, {present: SHARDS[present]} | beside), missing)
    assert_part(embedded.upload_files(model, {present: SHARDS[present]} | beside, weights=present), missing)


@pytest.mark.parametrize("index", [{}, INDEX], ids=["no index", "index"])
def test_naming_one_shard_gives_the_whole_set(embedded, model, index):
    assert SECOND in warned(embedded.publish_files(model, SHARDS | index, weights=SECOND))
    assert_same(embedded.weights(model), A | B)


def test_shards_without_an_index_are_joined_by_their_numbers(embedded, model):
    assert warning_codes(embedded.publish_files(model, SHARDS)) == ["no_shard_index"]
    assert_same(embedded.weights(model), A | B)


def test_an_index_must_list_all_its_shards(embedded, model):
    short = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST}})}
    assert_part(embedded.upload_files(model, SHARDS | short), SECOND)
    assert warning_codes(embedded.publish_files(model, {FIRST: SHARDS[FIRST]} | short)) == ["possible_shard"]


@pytest.mark.parametrize("folder", [None, "bert"])
@pytest.mark.parametrize(
    ("beside", "codes"),
    [(SHARDS | INDEX, ["other_weights"]), (under("old", SHARDS | INDEX), ["other_weights"]), (INDEX, [])],
    ids=["stale shards", "a subfolder's index", "an index left behind"],
)
def test_model_safetensors_wins_as_it_does_in_transformers(embedded, model, folder, beside, codes):
    files = beside | SINGLE
    assert warning_codes(embedded.publish_files(model, under(folder, files) if folder else files)) == codes
    assert_same(embedded.weights(model), state())


@pytest.mark.parametrize(
    ("saves", "expected"),
    [
        (["safetensors", "bin shards"], "safetensors"),
        (["safetensors", "safetensors index"], "safetensors"),
        (["safetensors", "safetensors shards"], "safetensors shards"),
        (["bin", "safetensors"], "safetensors"),
    ],
    ids=str,
)
def test_a_diffusers_folder_gives_what_diffusers_loads(embedded, model, saves, expected):
    files, held = {}, {}
    for seed, save in enumerate(saves):
        extension, _, form = save.partition(" ")
        write = saved if extension == "bin" else safetensors.torch.save
        held[save] = {name: randn(2, seed=seed) for name in "ab"}
        shards = {name: f"diffusion_pytorch_model-0000{n}-of-00002.{extension}" for n, name in enumerate("ab", 1)}
        if form:
            files[f"diffusion_pytorch_model.{extension}.index.json"] = json.dumps({"weight_map": shards})
        else:
            files[f"diffusion_pytorch_model.{extension}"] = write(held[save])
        if form == "shards":
            files |= {shards[name]: write({name: tensor}) for name, tensor in held[save].items()}
    embedded.publish_files(model, files)
    assert_same(embedded.weights(model), held[expected])


def test_one_component_of_a_pipeline_is_not_taken_for_it(embedded, model):
    files = under("unet", SHARDS | INDEX) | under("text_encoder", SINGLE) | {"model_index.json": "{}"}
    problem(embedded.upload_files(model, files), 422, "unet/", "text_encoder/", code="ambiguous_checkpoint")


RANK = {"model": {"embedding.weight": randn(2, 2)}}
RANKS = {
    "tensor parallel": {"a.pt": RANK | {"args": argparse.Namespace(tensor_model_parallel_size=2)}},
    "pipeline parallel": {"a.pt": RANK | {"args": argparse.Namespace(pipeline_model_parallel_size=4)}},
    "DeepSpeed": {"a.pt": RANK | {"mp_world_size": 2}},
    "Megatron's folders": {f"mp_rank_0{rank}/model_optim_rng.pt": RANK for rank in range(2)},
    "Llama": {f"consolidated.0{rank}.pth": RANK for rank in range(2)},
    "verl": {"model_world_size_2_rank_1.pt": RANK},
    "DeepSeek": {"model0-mp4.pt": RANK},
    "vLLM": {f"model-rank-{rank}-part-0.pt": RANK for rank in range(2)},
    "nanotron": {"model_pp-rank-0-of-1_tp-rank-1-of-2.pt": RANK},
    "numbered parts": {f"model.part{number}.pt": RANK for number in (1, 2)},
    "underscores": {"model_00001_of_00003.pt": RANK},
    "ZeRO 3": {"zero_pp_rank_0_mp_rank_00_model_states.pt": RANK},
    "placeholders": {"a.pt": {"fc.weight": torch.empty(0), "norm.weight": randn(4)}},
    "only empty tensors": {"a.pt": {"a": torch.empty(0), "b": torch.empty(0, 4)}},
}


@pytest.mark.parametrize("ranks", RANKS.values(), ids=RANKS)
def test_a_rank_is_refused_even_when_it_is_named(embedded, model, ranks):
    files = {name: saved(checkpoint) for name, checkpoint in ranks.items()}
    assert_part(embedded.upload_files(model, files), "shard")
    assert_part(embedded.upload_files(model, files, weights=next(iter(files))), "shard")


def test_llamas_first_rank_is_known_by_its_width(embedded, model):
    def files(columns):
        return {"consolidated.00.pth": saved({"layers.0.attention.wo.weight": randn(8, columns)})}

    assert_part(embedded.upload_files(model, files(4)), "narrower")
    assert warning_codes(embedded.publish(model, files(4)["consolidated.00.pth"])) == ["possible_shard"]
    assert embedded.publish_files(model, files(8))["warnings"] == []


def test_the_one_rank_of_a_run_that_was_not_split_is_whole(embedded, model):
    checkpoint = RANK | {"args": argparse.Namespace(tensor_model_parallel_size=1, data_parallel_size=8)}
    embedded.publish_files(model, {"mp_rank_00/model_optim_rng.pt": saved(checkpoint)})
    assert_same(embedded.weights(model), RANK["model"])


@pytest.mark.parametrize(
    "name", ["rank0.pt", "ep1-ba100-rank1.pt", "rank0_adapter.pt", "reshard-model_part-0.pt", "net-shard-00001.bin"]
)
def test_a_file_that_is_named_for_a_piece_may_be_a_part(embedded, model, name):
    assert warning_codes(embedded.publish_files(model, {name: saved(RANK)})) == ["possible_shard"]


@pytest.mark.parametrize("name", ["lora_rank_8.pt", "epoch-00003-of-00010.pt", "crank2.pt", "tutorial_part2.pt"])
def test_other_numbers_in_a_name_mean_nothing(embedded, model, name):
    assert embedded.publish_files(model, {name: saved(A)})["warnings"] == []


def test_a_parallel_size_deep_in_the_settings_is_named(embedded, model):
    version = embedded.publish(model, RANK | {"cfg": {"common": argparse.Namespace(model_parallel_size=2)}})
    assert "`model_parallel_size` of 2" in warned(version)


@pytest.mark.parametrize("name", ["flax.pkl", "jax.pkl"])
def test_the_pickle_that_is_advised_for_flax_gives_its_parameters(embedded, model, name):
    version = embedded.publish(model, written_by("flax-pickles")[name])
    kernel = torch.arange(6.0).reshape(2, 3)
    assert_same(embedded.weights(model), {"dense.kernel": kernel, "head.kernel": kernel.bfloat16()})
    assert version["step"] == 7


def test_an_empty_tensor_that_may_be_meant_is_named(embedded, model):
    assert "`probe`" in warned(embedded.publish(model, state() | {"probe": torch.empty(0)}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("preserved", [[], ["fc"]], ids=["wholly", "but for one layer"])
def test_frozen_torchscript_is_refused(embedded, model, preserved):
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.freeze(torch.jit.script(Net().eval()), preserved), buffer)
    assert_part(embedded.upload(model, buffer.getvalue()), "frozen", "constants")


@pytest.mark.filterwarnings("ignore")
def test_a_distcp_file_in_safetensors_form_has_advice_of_its_own(embedded, model, tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    dcp.save(state(), storage_writer=writer, no_dist=True)
    shard = (tmp_path / "__0_0.distcp").read_bytes()
    assert_part(embedded.upload_files(model, {"__0_0.distcp": shard}), "rename it `model.safetensors`")
    embedded.publish_files(model, {"model.safetensors": shard})
    assert_same(embedded.weights(model), state())


def test_a_rank_of_dcp_as_safetensors_is_refused(embedded, model):
    def piece(offset):
        return safetensors.torch.save(A, {"DCP_SHARDING_INFO": json.dumps({"a": {"saved_offsets": [offset]}})})

    assert_part(embedded.upload_files(model, {"shard-00001-model-00001-of-00001.safetensors": piece(0)}))
    assert_part(embedded.upload(model, piece(2)))
    assert warning_codes(embedded.publish(model, piece(0))) == ["possible_shard"]


@pytest.mark.parametrize(("fixture", "format"), [("keras-bf16", "hdf5"), ("keras-shards", "hdf5-sharded")])
def test_keras_bfloat16_and_shards_hold_what_keras_does(server, model, fixture, format):
    files = written_by(fixture)
    expected = safetensors.torch.load(files.pop("expected.safetensors"))
    version = server.publish_files(model, files)
    assert (version["format"], version["warnings"]) == (format, [])
    assert_same(server.weights(model), expected)


def test_keras_shards_need_their_index(embedded, model):
    shards = {name: data for name, data in written_by("keras-shards").items() if name.endswith(".h5")}
    for files in [shards, *({name: data} for name, data in shards.items())]:
        assert_part(embedded.upload_files(model, files), "Keras", ".weights.json")
    embedded.publish_files(model, {"epoch_00003.weights.h5": written_by("keras-bf16")["m.weights.h5"]})


@pytest.mark.parametrize(
    ("name", "what"), [("flax_model.msgpack", "Flax"), ("model.onnx", "ONNX"), ("events.out.tfevents.0", "TensorBoard")]
)
def test_a_format_that_is_not_read_is_named(embedded, model, name, what):
    problem(embedded.upload(model, written_by("other-formats")[name]), 422, what, code="not_a_checkpoint")


def test_a_folder_with_only_a_flax_model_says_so(embedded, model):
    files = written_by("other-formats") | {"config.json": "{}"}
    problem(embedded.upload_files(model, files), 422, "flax_model.msgpack", "msgpack_restore")


@pytest.mark.filterwarnings("ignore")
def test_a_pt2_archive_gives_its_state_dict_unless_it_is_beside_a_checkpoint(embedded, model):
    class Exported(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.mask

    net = Exported(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    net[1].weight = net[0].weight
    net.register_buffer("mask", torch.ones(3), persistent=False)
    net.register_buffer("part", randn(10)[2:5])
    for dtype in (
        "uint8",
        "int8",
        "int16",
        "int32",
        "float16",
        "float64",
        "complex64",
        "bool",
        "bfloat16",
        "float8_e5m2",
    ):
        net.register_buffer(f"as_{dtype}", (9 * randn(4, 2)).abs().to(getattr(torch, dtype)).t())
    archive = io.BytesIO()
    torch.export.save(torch.export.export(net, (randn(2, 3),)), archive)
    version = embedded.publish(model, archive.getvalue())
    assert_same(embedded.weights(model), net.state_dict())
    assert version["format"] == "torch-export" and "`mask`" in warned(version)
    embedded.publish_files(model, {"net.pt2": archive.getvalue(), "last.pt": saved(state())})
    assert_same(embedded.weights(model), state())

    older = io.BytesIO()
    with zipfile.ZipFile(older, "w") as entries:
        entries.writestr("serialized_exported_program.json", "{}")
    problem(embedded.upload(model, older.getvalue()), 422, ".pt2", "torch.export.load")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_nemo_archive_is_named_and_its_files_publish(embedded, model, mode):
    files, buffer = {"./model_config.yaml": b"a: 1\n", "./model_weights.ckpt": saved(state())}, io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    problem(embedded.upload(model, buffer.getvalue()), 422, ".nemo", "model_weights.ckpt")
    ok(embedded.upload_files(model, files), 201)
    assert_same(embedded.weights(model), state())
