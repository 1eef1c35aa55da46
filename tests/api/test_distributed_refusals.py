"""Ranks' files that are not one whole save are refused, with the cause."""

import io
import pickle
import zipfile

import pytest
import torch
from support.checkpoints import randn, saved, saved_by_ranks, state
from support.client import problem, version_path, warning_codes
from support.deployment import statehouse
from support.ranks import dcp_files, write_files, zero_3_files

OPTIMIZER = "global_step3/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
# Each case's file of one rank.
RANK_FILES = [
    ("dcp-grid", "__{}_0.distcp"),
    ("dcp-even", "__{}_0.distcp"),
    ("dcp-hybrid-own-metadata", "__{}.metadata"),
    ("megatron", "__{}_0.distcp"),
    ("ranks-grid", "model_world_size_6_rank_{}.pt"),
    ("ranks-hybrid", "optim_world_size_6_rank_{}.pt"),
    ("ranks-flat", "model_world_size_6_rank_{}.pt"),
    ("zero-1", OPTIMIZER),
    ("zero-3", OPTIMIZER),
    ("zero-3", "global_step3/zero_pp_rank_{}_mp_rank_00_model_states.pt"),
]


def without(files, *names):
    assert set(names) <= set(files)
    return {name: data for name, data in files.items() if name not in names}


def replaced(data, old, new):
    """A `torch.save` with other bytes in its pickle."""
    source, buffer = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            contents = source.read(name)
            assert old in contents or not name.endswith("data.pkl")
            target.writestr(name, contents.replace(old, new) if name.endswith("data.pkl") else contents)
    return buffer.getvalue()


@pytest.fixture
def refused(embedded, model):
    def check(files, code, *mentions):
        problem(embedded.upload_files(model, files), 422, *mentions, code=code)
        problem(embedded.get(version_path(model)), 404)

    return check


@pytest.mark.parametrize(("case", "name"), RANK_FILES)
def test_a_missing_or_empty_rank_is_named(refused, case, name):
    files = saved_by_ranks(case).files
    for rank in (0, 5):
        refused(without(files, name.format(rank)), "incomplete_weights", f"rank {rank}", name.format(rank))
    refused(files | {name.format(2): b""}, "incomplete_weights", "rank 2", name.format(2), "empty")


@pytest.mark.parametrize(("case", "name"), [it for it in RANK_FILES if "metadata" not in it[1]])
def test_a_rank_in_the_place_of_another_is_named(refused, case, name):
    files = saved_by_ranks(case).files
    refused(files | {name.format(3): files[name.format(1)]}, "mismatched_ranks", "repeated", name.format(3))


@pytest.mark.parametrize(("case", "name"), [it for it in RANK_FILES if "metadata" not in it[1]])
def test_one_rank_too_many_is_named(refused, case, name):
    files = saved_by_ranks(case).files
    refused(files | {name.format(6): files[name.format(5)]}, "mismatched_ranks", name.format(6))


@pytest.mark.parametrize(
    ("case", "name", "cause"),
    [("ranks-hybrid", "model_world_size_6_rank_4.pt", "replicas"), ("zero-2", OPTIMIZER.format(1), "disagree")],
)
def test_a_rank_of_another_run_is_named(refused, case, name, cause):
    run = saved_by_ranks(case)
    refused(run.files | {name: run.other_run[name]}, "mismatched_ranks", name, cause)


def test_safetensors_ranks_are_checked_as_far_as_their_form_allows(refused):
    files = saved_by_ranks("dcp-safetensors").files
    name = "shard-0000{}-model-00001-of-00001.safetensors".format
    refused(without(files, name(3)), "incomplete_weights", "rank 2")
    refused(without(files, name(6)), "incomplete_weights", "gap", "rank 5")
    refused(files | {name(3): files[name(2)]}, "mismatched_ranks", "overlap")
    first_of_two = {name.replace("of-00001", "of-00002"): data for name, data in files.items()}
    refused(first_of_two, "incomplete_weights", "model-00002-of-00002")
    second = {name.replace("model-00001", "model-00002"): data for name, data in first_of_two.items()}
    last = "shard-00006-model-00002-of-00002.safetensors"
    refused(first_of_two | without(second, last), "incomplete_weights", "rank 5", last)


def test_ranks_without_a_stated_world_are_known_by_their_shards(embedded, model, refused):
    run = saved_by_ranks("ranks-grid")
    files = {f"rank_{rank}/net.pt": run.files[f"model_world_size_6_rank_{rank}.pt"] for rank in range(6)}
    refused(without(files, "rank_5/net.pt"), "incomplete_weights", "rank 5", "rank_5/net.pt")
    assert embedded.publish_files(model, files)["format"] == "torch-ranks"


def test_dcp_needs_its_hidden_file(refused, embedded, model, tmp_path):
    files = without(saved_by_ranks("dcp-grid").files, ".metadata")
    refused(files, "incomplete_weights", "`.metadata`", "hidden")
    folder = write_files(tmp_path / "saved", files)
    assert statehouse("push", folder, model, "--url", embedded.url, "--state-dir", tmp_path).returncode == 3
    assert statehouse("convert", folder, tmp_path / "model.pt").returncode == 3


@pytest.mark.parametrize(
    ("edit", "code", "cause"),
    [(list.pop, "incomplete_weights", "gap"), (None, "mismatched_ranks", "overlap")],
)
def test_pieces_must_tile_their_tensor(refused, edit, code, cause):
    files = dcp_files({"w": randn(6, 2)}, ranks=3)
    metadata = pickle.loads(files[".metadata"])
    chunks = metadata.state_dict_metadata["w"].chunks
    if edit:
        edit(chunks)
    else:
        index = next(index for index in metadata.storage_data if index.offset == chunks[2].offsets)
        chunks[2].offsets = torch.Size([3, 0])
        metadata.storage_data[type(index)("w", chunks[2].offsets)] = metadata.storage_data.pop(index)
    refused(files | {".metadata": pickle.dumps(metadata)}, code, "`w`", cause)


def test_plain_tensors_and_steps_must_agree(refused):
    def ranks(*saves):
        return {f"model_world_size_2_rank_{rank}.pt": saved(save) for rank, save in enumerate(saves)}

    refused(ranks(state(0), state(1)), "mismatched_ranks", "conv.weight", "disagree", "rank_1.pt")
    refused(ranks(*({"model": state(), "step": step} for step in (1, 2))), "mismatched_ranks", "`step` is 1")
    refused(ranks(state(), {}), "incomplete_weights", "rank 1", "empty")


def test_a_layout_that_is_not_joined_is_named(refused):
    files = saved_by_ranks("ranks-hybrid").files
    name = "model_world_size_6_rank_0.pt"
    refused(files | {name: replaced(files[name], b"\nReplicate\n", b"\nPartial\n")}, "incomplete_weights", "Partial")
    files = saved_by_ranks("ranks-grid").files
    old = replaced(files[name], b"torch.distributed.tensor\nDTensor", b"torch.distributed._tensor.api\nDTensor")
    refused(files | {name: old}, "incomplete_weights", "before PyTorch 2.5")
    files = saved_by_ranks("zero-1").files
    for other in ("mp_rank_01_model_states.pt", "layer_01-model_00-model_states.pt"):
        refused(files | {f"global_step3/{other}": saved(state())}, "incomplete_weights", other, "parallelism")
    files = saved_by_ranks("dcp-zstd").files
    refused(files | {".metadata": files[".metadata"].replace(b"zstd/1", b"rot0/1")}, "incomplete_weights", "rot0")


@pytest.mark.parametrize("write", [dcp_files, zero_3_files])
def test_a_damaged_piece_fails_its_checksum(refused, tmp_path, write):
    weights = {"a": randn(40), "b": randn(40, seed=1)}
    value = weights["b"][30].numpy().tobytes()
    files = {name: data.replace(value, bytes(4)) for name, data in write(weights, ranks=2).items()}
    refused(files, "checksum_mismatch")
    result = statehouse("convert", write_files(tmp_path / "saved", files), tmp_path / "model.safetensors")
    assert result.returncode == 3 and "checksum" in result.stderr
    assert not (tmp_path / "model.safetensors").exists()


def test_equal_shards_are_a_repeated_rank_only_if_they_look_learned(embedded, model, refused):
    refused(dcp_files({"a": randn(4).repeat(2)}, ranks=2), "mismatched_ranks", "repeated")
    constant = {"a": torch.ones(8), "positions": torch.arange(4).repeat(2)}
    assert warning_codes(embedded.publish_files(model, dcp_files(constant, ranks=2))) == []


def test_a_broken_save_beside_a_whole_one_is_not_passed_over(refused):
    files = {f"model/{name}": data for name, data in saved_by_ranks("dcp-even").files.items()}
    files |= {f"optimizer/{name}": data for name, data in saved_by_ranks("dcp-grid").files.items()}
    refused(without(files, "optimizer/__1_0.distcp"), "ambiguous_checkpoint", "rank 1", "optimizer/__1_0.distcp")
