"""What many ranks saved is one model, equal to what its framework gathers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.checkpoints import assert_same, cast, loaded, randn, saved, saved_by_ranks, state
from support.client import ok, problem, version_path, warning_codes
from support.deployment import statehouse
from support.ranks import dcp_files, write_files, zero_3_files
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

# The format, the key of the optimizer's state, and the warnings.
CASES = {
    "dcp-grid": ("dcp", "app.optim.state", []),
    "dcp-hybrid-own-metadata": ("dcp", "app.optim.state", []),
    "dcp-zstd": ("dcp", "app.optim.state", []),
    "dcp-even": ("dcp", None, []),
    "dcp-safetensors": ("dcp-safetensors", None, ["ranks_unverified"]),
    "ranks-grid": ("torch-ranks", "optim.state", []),
    "ranks-hybrid": ("torch-ranks", "optim.state", []),
    "ranks-flat": ("torch-ranks", None, ["unsafe_pickle"]),
    "megatron": ("megatron-dist", "optimizer.state", []),
    "zero-1": ("deepspeed-zero", "optimizer.state", []),
    "zero-2": ("deepspeed-zero", "optimizer.state", []),
    "zero-3": ("deepspeed-zero", "optimizer.state", []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tensors_are_those_that_the_framework_gathers(embedded, model, case):
    format, optimizer, warnings = CASES[case]
    run = saved_by_ranks(case)
    version = embedded.publish_files(model, run.files)
    assert (version["format"], warning_codes(version)) == (format, warnings)
    assert_same(embedded.weights(model), run.weights)
    if optimizer:
        found = embedded.weights(model, key=optimizer)
        assert_same({name: found[name] for name in run.moments}, run.moments)
    whole = ok(embedded.upload(model, safetensors.torch.save(run.weights), dry_run=True)).json()
    assert version["weights"]["digest"] == whole["weights"]["digest"]
    assert version["step"] == (3 if case.startswith(("zero", "megatron")) or optimizer == "app.optim.state" else None)


@pytest.mark.parametrize("case", ["dcp-zstd", "zero-3"])
def test_a_folder_is_pushed_converted_and_pulled_back(embedded, model, tmp_path, case):
    run = saved_by_ranks(case)
    folder = write_files(tmp_path / "saved", run.files)
    remote = ["--url", embedded.url]
    assert statehouse("push", folder, model, "--state-dir", tmp_path / "state", *remote).returncode == 0
    assert statehouse("pull", model, "--format", "original", "-o", f"{tmp_path}/back/", *remote).returncode == 0
    back = tmp_path / "back"
    assert {str(it.relative_to(back)): it.read_bytes() for it in back.rglob("*") if it.is_file()} == run.files
    for format in ("safetensors", "pt", "npz") if case == "dcp-zstd" else ("pt",):
        assert statehouse("convert", folder, tmp_path / f"model.{format}").returncode == 0
        assert (tmp_path / f"model.{format}").read_bytes() == ok(embedded.download(model, format=format)).content
    assert_same(torch.load(tmp_path / "model.pt"), run.weights)
    described = json.loads(statehouse("inspect", folder, "--json").stdout)
    assert described["weights"] == embedded.version(model)["weights"]


def large(seed=0):
    """Pieces of more than a chunk, and of less, that end in the middle of one."""
    return {
        "rows": randn(1031, 701, seed=seed),
        "columns": randn(701, 1031, seed=seed + 1),
        "bias": randn(5, seed=seed),
    }


LAYOUTS = {
    "dcp": lambda weights: dcp_files(weights, ranks=2, axes={"columns": 1}),
    "zero": lambda weights: zero_3_files(weights, ranks=3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_everything_works_on_the_whole_tensors(embedded, model, layout):
    weights = large()
    files = LAYOUTS[layout](weights)
    version = embedded.publish_files(model, files | {"config.json": "{}"}, alias="prod")
    assert version["stored_bytes"] < sum(map(len, files.values()))
    whole = ok(embedded.download(model)).content
    assert_same(safetensors.torch.load(whole), weights)
    for start, end in [(1_400_001, 1_500_002), (len(whole) - 1_100_003, len(whole) - 30)]:
        part = embedded.download(model, headers={"Range": f"bytes={start}-{end}"})
        assert ok(part, 206).content == whole[start : end + 1]
    half = ok(embedded.download(model, format="pt", dtype="fp16", include="columns")).content
    assert_same(loaded(half), {"columns": weights["columns"].half()})
    assert ok(embedded.get(f"/hf/{model}/resolve/prod/model.safetensors")).content == whole
    name = max(files, key=lambda name: len(files[name]))
    assert ok(embedded.get(f"{version_path(model)}/files/{name}")).content == files[name]

    changed = weights | {"columns": weights["columns"].index_fill(1, torch.tensor([1030]), 0)}
    embedded.publish(model, changed)
    assert embedded.tensors(model, 1)["rows"] == embedded.tensors(model, 2)["rows"]
    diff = embedded.json("/v1/diff", **{"from": f"{model}@1", "to": f"{model}@2"})
    [row] = [row for row in diff["tensors"] if row["status"] == "changed"]
    assert (row["name"], row["l2"]) == ("columns", pytest.approx(weights["columns"][:, 1030].norm().item()))
    embedded.publish_files(model, files, dtype="bf16")
    assert_same(embedded.weights(model), cast(weights, torch.bfloat16))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_next_step_is_stored_as_a_delta_of_each_piece(embedded, model, layout):
    before = {name: tensor[:300] for name, tensor in large(seed=10 + len(layout)).items()}
    after = {name: tensor * (1 + 1e-6) for name, tensor in before.items()}
    first, second = (embedded.publish_files(model, LAYOUTS[layout](weights)) for weights in (before, after))
    assert second["stored_bytes"] < 0.4 * first["stored_bytes"]
    assert_same(embedded.weights(model), after)


def test_a_tensor_in_more_columns_than_a_reader_holds(embedded, model):
    weights = {"wide": torch.arange(33 << 18, dtype=torch.int32).remainder(251).reshape(-1, 33 << 6)}
    embedded.publish_files(model, dcp_files(weights, ranks=33, axes={"wide": 1}))
    whole = ok(embedded.download(model, headers={"Range": "bytes=-2000000"}), 206).content
    assert whole == weights["wide"].numpy().tobytes()[-2_000_000:]


def test_ranks_fill_one_draft_through_two_replicas(cluster, model):
    replicas = [cluster.serve(), cluster.serve()]
    run = saved_by_ranks("dcp-grid")
    draft = f"/v1/models/{model}/drafts/step-3"
    *early, last = sorted(run.files)

    def add(index, name):
        ok(replicas[index % 2].put(f"{draft}/files/{name}", data=run.files[name]), 201)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(len(early)), early))
    problem(replicas[0].post(f"{draft}/publish"), 422, "rank 5", last, code="incomplete_weights")
    add(0, last)
    ok(replicas[1].post(f"{draft}/publish"), 201)
    assert_same(replicas[0].weights(model), run.weights)


def test_more_files_than_one_address_can_list_are_pushed(embedded, model, tmp_path):
    weights = {"column": randn(501)}
    folder = write_files(tmp_path / "saved", dcp_files(weights, ranks=501))
    result = statehouse("push", folder, model, "--url", embedded.url, "--state-dir", tmp_path / "state")
    assert result.returncode == 0, result.stderr
    assert_same(embedded.weights(model), weights)
    assert embedded.items(f"/v1/models/{model}/drafts") == []


@pytest.mark.filterwarnings("ignore")
def test_one_process_saves_what_torch_save_would(embedded, model, tmp_path):
    weights = state() | {"turned": randn(3, 4).T, "nothing": torch.empty(0, 3)}
    dcp.save(
        {"model": weights, "train_state": {"step": torch.tensor(4)}, "sizes": [1, 2]},
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    version = embedded.publish_files(model, {file.name: file.read_bytes() for file in tmp_path.iterdir()})
    assert (version["step"], version["provenance"]["values"]["sizes"]) == (4, [1, 2])
    assert warning_codes(version) == ["empty_tensors"]
    assert list(loaded(ok(embedded.download(model, format="pt")).content)) == list(weights)
    assert_same(embedded.weights(model), weights)


def moved(files, old, new):
    return {name.replace(old, new): data for name, data in files.items()}


def test_latest_chooses_among_deepspeeds_folders_unless_one_is_named(embedded, model):
    run = saved_by_ranks("zero-2")
    files = moved(run.other_run, "global_step3", "global_step9") | run.files
    assert warning_codes(embedded.publish_files(model, files)) == ["other_weights"]
    assert_same(embedded.weights(model), run.weights)
    earlier = {name: data for name, data in files.items() if "step3" not in name}
    assert warning_codes(embedded.publish_files(model, earlier)) == ["not_latest"]
    embedded.publish_files(model, files, weights="global_step9")
    assert not embedded.weights(model)["mix.weight"].equal(run.weights["mix.weight"])


def test_zeros_model_in_training_precision_can_be_had_too(embedded, model):
    run = saved_by_ranks("zero-2")
    name = "global_step3/mp_rank_00_model_states.pt"
    module = loaded(run.files[name])["module"]
    embedded.publish_files(model, run.files)
    assert_same(embedded.weights(model, key="module"), module)
    assert loaded(ok(embedded.download(model, format="pt")).content)["logits.weight"].dtype == torch.float32
    assert embedded.version(model)["normalization"]["ties"] == [["table.weight", "logits.weight"]]
    embedded.publish_files(model, run.files, weights=name)
    assert_same(embedded.weights(model), module)


def test_a_whole_model_beside_the_ranks_files_is_the_model(embedded, model):
    files = saved_by_ranks("zero-3").files | {"model.safetensors": safetensors.torch.save(state())}
    assert warning_codes(embedded.publish_files(model, files)) == ["other_weights"]
    assert_same(embedded.weights(model), state())


def test_ranks_that_each_saved_the_whole_model_are_one(embedded, model):
    def own(rank):
        return saved({"model": state(), "rng": torch.full((16,), rank, dtype=torch.uint8), "seen": randn(2, seed=rank)})

    files = {f"model_world_size_2_rank_{rank}.pt": own(rank) for rank in range(2)}
    [warning] = embedded.publish_files(model, files | {"model_world_size_2_rank_0.pt.md5": "0"})["warnings"]
    assert warning["message"].endswith("differ among ranks: `seen`")
    assert_same(embedded.weights(model), state())


def test_zeros_parameters_are_not_served_twice_if_the_module_renames_them(embedded, model):
    run = saved_by_ranks("zero-2")
    name = "global_step3/mp_rank_00_model_states.pt"
    states = loaded(run.files[name])
    states["module"]["blend.weight"] = states["module"].pop("mix.weight")
    assert warning_codes(embedded.publish_files(model, run.files | {name: saved(states)})) == ["unmatched_parameters"]
    assert_same(embedded.weights(model), run.weights)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_mesh_may_list_its_ranks_in_any_order(embedded, model, zipped):
    weights, files = {"w": randn(6, 2)}, {}
    for rank in range(3):
        # Its other ranks are imagined, so it opens no socket.
        dist.init_process_group("fake", rank=rank, world_size=3, store=FakeStore())
        try:
            shard = DTensor.from_local(
                weights["w"].chunk(3)[2 - rank].clone(), DeviceMesh("cpu", [2, 1, 0]), [Shard(0)]
            )
            files[f"shard-0000{rank}-of-00003.pt"] = saved({"w": shard}, _use_new_zipfile_serialization=zipped)
        finally:
            dist.destroy_process_group()
    embedded.publish_files(model, files)
    assert_same(embedded.weights(model), weights)
