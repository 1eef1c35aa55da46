"""A version's step, metrics and goals, as Lightning and transformers' Trainer state them."""

import argparse
import json

import pytest
from support.checkpoints import saved, state, written_by
from support.client import ok, problem, warned, warning_codes
from support.deployment import statehouse


def gate(server, model, metric):
    ok(server.put(f"/v1/models/{model}/aliases/prod/gate", json={"metrics": [{"name": metric}]}))


@pytest.mark.parametrize("run", ["lightning", "lightning-by-epoch", "lightning-mid-epoch"])
def test_lightnings_score_counts_only_for_the_checkpoint_that_earned_it(embedded, model, run):
    """The best checkpoint scored 0.25. The final one scored 0.875, which Lightning does not record."""
    files = written_by(run)
    final = files.pop("final.ckpt")
    version = embedded.publish_files(model, files)
    assert (version["metrics"]["drift"], version["warnings"]) == (0.25, [])

    gate(embedded, model, "drift")
    problem(embedded.upload(model, final, alias="prod"), 422, "no finite value", code="gate_failed")
    version = embedded.publish(model, final)
    assert "drift" not in version["metrics"] and "`drift`" in warned(version)
    assert warning_codes(version) == ["stale_metrics", "best_so_far"]


@pytest.mark.parametrize(
    ("run", "known"), [("lightning", 0.25), ("lightning-by-epoch", 0.25), ("lightning-mid-epoch", None)]
)
def test_a_checkpoint_without_its_name_is_known_by_its_step_or_a_whole_epoch(embedded, model, run, known):
    [best] = [data for name, data in written_by(run).items() if name != "final.ckpt"]
    assert embedded.publish(model, best)["metrics"].get("drift") == known


@pytest.mark.parametrize("run", ["lightning-by-step", "lightning-unvalidated-epoch"])
def test_a_score_that_lightning_files_under_a_later_step_is_left_out(embedded, model, run):
    """Each run validates once, and files the same score for the checkpoint that it saves next."""
    version = embedded.publish_files(model, written_by(run))
    assert "drift" not in version["metrics"] and "stale_metrics" in warning_codes(version)


def test_timms_metric_has_the_goal_of_what_it_stands_for(embedded, model):
    embedded.publish(model, {"state_dict": state(), "metric": 0.5, "args": argparse.Namespace(eval_metric="loss")})
    assert embedded.json(f"/v1/models/{model}")["goals"] == {"metric": "min"}


def scored(seed, score, mode):
    callback = {"monitor": "drift", "best_model_score": score, "current_score": score}
    key = f"ModelCheckpoint{ {'monitor': 'drift', 'mode': mode} }"
    return saved({"state_dict": state(seed), "callbacks": {key: callback}})


@pytest.mark.parametrize("metric", ["drift", "best_model_score"])
def test_lightnings_mode_is_the_metrics_goal(server, model, metric):
    gate(server, model, metric)
    server.publish(model, state(), alias="prod", **{f"metric.{metric}": 0.5})
    problem(server.upload(model, scored(1, 0.75, "min"), alias="prod"), 422, code="gate_failed")
    server.publish(model, scored(2, 0.25, "min"), alias="prod")
    summary = server.json(f"/v1/models/{model}/metrics/summary")["metrics"][metric]
    assert (summary["goal"], summary["best"]["version"]) == ("min", 2)


def test_a_goal_that_the_model_has_stays_and_the_conflict_is_named(embedded, model):
    embedded.publish(model, scored(0, 0.5, "min"))
    assert warning_codes(embedded.publish(model, scored(1, 0.5, "max"))) == ["goal_conflict"]
    assert embedded.json(f"/v1/models/{model}")["goals"]["drift"] == "min"


def logged_at(files, step):
    rows = [row for row in json.loads(files["trainer_state.json"])["log_history"] if row["step"] == step]
    return {name: value for row in rows for name, value in row.items() if name != "step"}


def test_a_trainer_folder_has_its_step_metrics_and_goal(server, model):
    files = written_by("trainer-4")
    version = server.publish_files(model, files)
    assert (version["step"], version["metrics"], version["warnings"]) == (4, logged_at(files, 4), [])
    assert {"loss", "eval_drift"} <= version["metrics"].keys()
    assert server.json(f"/v1/models/{model}")["goals"] == {"eval_drift": "min"}


def test_a_trainers_evaluation_of_an_earlier_step_is_left_out(embedded, model):
    files = written_by("trainer-3")
    version = embedded.publish_files(model, files)
    assert (version["step"], version["metrics"]) == (3, logged_at(files, 3))
    assert "eval_loss" not in version["metrics"] and "`eval_loss`" in warned(version)


@pytest.mark.parametrize(("loads_best", "step", "loss"), [(True, 2, 0.25), (False, 4, 0.5), (None, None, None)])
def test_at_the_end_of_a_run_the_weights_may_be_the_best_checkpoints(embedded, model, loads_best, step, loss):
    history = [{"step": 2, "eval_loss": 0.25}, {"step": 4, "eval_loss": 0.5}, {"step": 4, "train_runtime": 9}]
    run = {"global_step": 4, "best_model_checkpoint": "out/checkpoint-2", "log_history": history}
    arguments = {} if loads_best is None else {"training_args.bin": saved({"load_best_model_at_end": loads_best})}
    files = {"pytorch_model.bin": saved(state()), "trainer_state.json": json.dumps(run)} | arguments
    version = embedded.publish_files(model, files)
    assert (version["step"], version["metrics"].get("eval_loss")) == (step, loss)


def test_sorting_by_a_metric_that_nothing_has_warns(embedded, model):
    embedded.publish(model, state(), **{"metric.top1": 0.5})
    for scope in ([model], ["--search", model]):
        notes = [
            statehouse("ls", *scope, "--sort", f"-metric.{name}", "--url", embedded.url).stderr
            for name in ("top1", "topl")
        ]
        assert notes[0] == "" and "warning" in notes[1] and "metric.topl" in notes[1]
    assert warning_codes(embedded.json(f"/v1/models/{model}/versions", sort="step")) == ["unranked"]
