"""Metrics found in checkpoints, weighted meters, and the summaries of versions and models."""

import csv
import io
import json
import math

import numpy as np
import pytest
import torch
from support.checkpoints import randn, state
from support.client import ok, problem, version_path


def send(server, model, records, ref="latest", **options):
    return server.post(f"{version_path(model, ref)}/metrics", data=json.dumps(records), **options)


def summary(server, model, ref="latest"):
    return server.json(f"{version_path(model, ref)}/metrics/summary")


def publish_runs(server, model, **series):
    """One version for each position in the series; None leaves a metric out."""
    for index, values in enumerate(zip(*series.values(), strict=True)):
        metrics = {name: value for name, value in zip(series, values, strict=True) if value is not None}
        server.publish(model, {"model": {"w": randn(2, seed=index)}, "global_step": 25 * (index + 1), **metrics})


@pytest.mark.parametrize(
    ("values", "step", "metrics"),
    [
        ({"epoch": 3, "loss": 0.5, "arch": "resnet", "done": True}, 3, {"loss": 0.5}),
        ({"epoch": 3, "global_step": 900}, 900, {"epoch": 3}),
        ({"epoch": np.int64(3), "loss": np.float32(0.25), "f1": np.float64(0.5)}, 3, {"loss": 0.25, "f1": 0.5}),
        ({"epoch": np.array(3), "loss": torch.tensor(0.25).numpy()}, 3, {"loss": 0.25}),
        ({"step": torch.tensor(7), "best_acc1": torch.tensor(76.5)}, 7, {"best_acc1": 76.5}),
        ({"loss": torch.tensor(0.5, requires_grad=True).bfloat16()}, None, {"loss": 0.5}),
        ({"metrics": {"top1": 0.75, "val": {"loss": torch.tensor(2.0)}}}, None, {"top1": 0.75, "val.loss": 2}),
        ({"loss": math.nan}, None, {"loss": "NaN"}),
        (
            {
                "global_step": 40,
                "callbacks": {
                    "ModelCheckpoint{'monitor': 'val_loss', 'mode': 'min'}": {
                        "monitor": "val_loss",
                        "best_model_score": torch.tensor(0.25),
                        "current_score": torch.tensor(0.5),
                    }
                },
            },
            40,
            {"best_model_score": 0.25, "val_loss": 0.5},
        ),
    ],
    ids=["python", "step over epoch", "numpy", "numpy array", "tensors", "bf16", "nested", "nan", "lightning"],
)
def test_scalars_in_the_checkpoint_become_the_step_and_metrics(embedded, model, values, step, metrics):
    version = embedded.publish(model, {"state_dict": state(), **values})
    assert (version["step"], version["metrics"], version["weights"]["tensors"]) == (step, metrics, 9)


def test_what_the_publisher_passes_wins_over_the_file_and_the_log(server, model):
    checkpoint = {"state_dict": state(), "epoch": 3, "loss": 0.5, "top1": 0.25}
    version = server.publish(model, checkpoint, step=9, **{"metric.loss": 0.125})
    assert (version["step"], version["metrics"]) == (9, {"loss": 0.125, "top1": 0.25})
    ok(send(server, model, [{"step": 1, "loss": 4, "lr": 2}]))
    assert server.version(model)["metrics"] == {"loss": 0.125, "top1": 0.25, "lr": 2}
    assert summary(server, model)["metrics"]["loss"]["last"] == 4

    ok(server.patch(version_path(model), json={"metrics": {"loss": None}}))
    assert server.version(model)["metrics"]["loss"] == 4


@pytest.mark.parametrize(("mean", "spread"), [(2.0, 1.0), (1e9, 1e-3)])
def test_weighted_meters_agree_with_numpy(server, model, mean, spread):
    random = np.random.default_rng(0)
    values, counts = random.normal(mean, spread, (200, 4)), random.integers(1, 64, (200, 4))
    server.publish(model, state())
    for rank in range(4):
        records = [
            {"name": "loss", "value": values[step, rank], "count": int(counts[step, rank]), "step": step, "rank": rank}
            for step in random.permutation(200).tolist()
        ]
        assert ok(send(server, model, records)).json()["records"] == 200
    centred = values - mean
    expected = {
        "last": np.average(values[-1], weights=counts[-1]),
        "mean": np.average(values, weights=counts),
        "sum": (values * counts).sum(),
        "count": counts.sum(),
        "min": values.min(),
        "max": values.max(),
        "std": np.sqrt(np.cov(centred.ravel(), aweights=counts.ravel(), ddof=0)),
        "non_finite": 0,
    }
    assert summary(server, model)["metrics"]["loss"] == pytest.approx(expected, rel=1e-13, abs=0)
    assert server.version(model)["metrics"]["loss"] == pytest.approx(expected["last"], rel=1e-13)


def test_a_record_replaces_its_like_and_one_without_a_step_is_appended(server, model):
    server.publish(model, state())
    for value in (8, 2):
        ok(send(server, model, [{"name": "stepped", "value": value, "step": 1}, {"name": "loose", "value": value}]))
    meters = summary(server, model)["metrics"]
    assert {name: (m["count"], m["sum"], m["last"]) for name, m in meters.items()} == {
        "stepped": (1, 2, 2),
        "loose": (2, 10, 2),
    }
    assert [row["value"] for row in server.items(f"{version_path(model)}/metrics", name="loose", limit=1)] == [8, 2]


def test_an_idempotency_key_makes_the_retry_of_an_append_safe(server, model):
    server.publish(model, state())
    key = {"Idempotency-Key": "k"}
    for _ in range(2):
        ok(send(server, model, [{"name": "loss", "value": 1}], headers=key))
    problem(send(server, model, [{"name": "loss", "value": 2}], headers=key), 422, "Idempotency-Key")
    assert summary(server, model)["metrics"]["loss"]["count"] == 1


def test_non_finite_values_are_counted_apart_and_a_diverged_run_ends_on_one(server, model):
    server.publish(model, state())
    values = [1, math.inf, 3, -math.inf, math.nan]
    ok(send(server, model, [{"step": step, "loss": value, "dead": math.nan} for step, value in enumerate(values)]))
    meters = summary(server, model)["metrics"]
    finite = {"mean": 2, "sum": 4, "count": 2, "min": 1, "max": 3, "std": 1}
    assert meters["loss"] == finite | {"last": "NaN", "non_finite": 3}
    assert (meters["dead"]["mean"], meters["dead"]["count"], meters["dead"]["non_finite"]) == (None, 0, 5)


def test_the_summary_gives_the_health_of_the_weights(embedded, model):
    weights = {
        "fine": torch.tensor([65504.0, 0.0]),
        "broken": torch.tensor([math.nan, math.nan, math.inf, 1.0]),
        "dead": torch.zeros(3),
        "large": torch.tensor([1.0, -65520.0]),
        "count": torch.tensor([100_000, 1]),
    }
    embedded.publish(model, weights)
    assert summary(embedded, model)["health"] == {
        "nan": 2,
        "inf": 1,
        "non_finite_tensors": ["broken"],
        "all_zero_tensors": ["dead"],
        "fp16_overflow": True,
        "fp16_overflow_tensors": ["large"],
    }
    text = ok(embedded.get(f"{version_path(model)}/metrics/summary", format="text")).text
    assert "2 NaN, 1 infinite" in text and "would overflow fp16: `large`" in text


def test_the_best_version_follows_each_metrics_goal(server, model):
    publish_runs(server, model, val_loss=[3.0, 1.0, math.nan, 2.0], top1=[0.5, 0.25, 0.75, None])
    path = f"/v1/models/{model}/metrics/summary"
    loss, top1 = (server.json(path)["metrics"][name] for name in ("val_loss", "top1"))
    assert (loss["goal"], loss["best"]) == ("min", {"version": 2, "step": 50, "value": 1})
    assert (top1["goal"], top1["best"]["version"], top1["latest"]["version"]) == ("max", 3, 3)
    assert [(point["step"], point["value"]) for point in loss["series"]] == [(25, 3), (50, 1), (75, "NaN"), (100, 2)]

    ok(server.patch(f"/v1/models/{model}", json={"goals": {"top1": "min"}}))
    ok(server.delete(version_path(model, 2)), 204)
    assert {name: row["best"]["version"] for name, row in server.json(path)["metrics"].items()} == {
        "val_loss": 4,
        "top1": 1,
    }


def test_the_goal_is_guessed_from_the_name(embedded, model):
    lower, higher = ["eval_loss", "val/Loss", "top1_err", "wer", "perplexity"], ["accuracy", "mAP", "power", "bleu"]
    embedded.publish(model, state(), **{f"metric.{name}": 1 for name in lower + higher})
    goals = {name: row["goal"] for name, row in embedded.json(f"/v1/models/{model}/metrics/summary")["metrics"].items()}
    assert goals == dict.fromkeys(lower, "min") | dict.fromkeys(higher, "max")


def test_versions_are_ranked_and_filtered_by_logged_and_set_values(server, model):
    publish_runs(server, model, loss=[3.0, math.nan, None, 1.0, None])
    ok(send(server, model, [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 2}], ref=3))
    ok(server.patch(version_path(model, 1), json={"tags": {"data": "v2"}}))

    def listed(**query):
        return [row["version"] for row in server.items(f"/v1/models/{model}/versions", **query)]

    assert listed(sort="metric.loss")[:3] == [4, 3, 1]
    assert listed(sort="-metric.loss")[:3] == [1, 3, 4]
    assert listed(**{"max.loss": 2}) == [4, 3]
    assert listed(**{"min.loss": 2}) == [3, 1]
    assert listed(**{"min.loss": 2, "tag.data": "v2"}) == [1]


def test_summaries_come_as_text_and_as_csv_with_every_digit(embedded, model):
    publish_runs(embedded, model, loss=[1 / 3, 0.5])
    ok(send(embedded, model, [{"name": "=a,b", "value": 1}]))

    def table(path, **query):
        response = ok(embedded.get(f"{path}/metrics/summary", format="csv", **query))
        assert response.headers["Content-Type"].startswith("text/csv")
        return list(csv.DictReader(io.StringIO(response.text)))

    series = table(f"/v1/models/{model}", name="loss")
    assert [(row["version"], float(row["value"]), row["best"]) for row in series] == [
        ("1", 1 / 3, "true"),
        ("2", 0.5, "false"),
    ]
    assert [(row["metric"], row["last"]) for row in table(version_path(model))] == [("'=a,b", "1"), ("loss", "0.5")]
    text = ok(embedded.get(f"/v1/models/{model}/metrics/summary", format="text", name="loss")).text
    name, goal, best, *rest = text.splitlines()[1].split()
    assert (name, goal, float(best), rest) == ("loss", "min", pytest.approx(1 / 3, rel=1e-3), ["1", "0.5", "2", "2"])


def test_a_page_of_records_can_be_posted_as_it_came(server, model):
    records = [
        {"name": "loss", "value": 0.5, "count": 32, "step": 1, "rank": 1},
        {"name": "loss", "value": "NaN", "step": 2},
        {"name": "items", "value": "-Infinity"},
    ]
    for seed in range(3):
        server.publish(model, state(seed))
    ok(send(server, model, records, ref=1))
    page = server.json(f"{version_path(model, 1)}/metrics")
    for ref, body in ((2, page), (3, page["items"])):
        assert ok(send(server, model, body, ref=ref)).json()["records"] == 3
        assert server.json(f"{version_path(model, ref)}/metrics") == page


def test_a_summary_of_a_mistyped_metric_says_so(embedded, model):
    embedded.publish(model, state(), **{"metric.val_loss": 0.5, "metric.top1": 0.9})
    for path in (f"/v1/models/{model}/metrics/summary", f"{version_path(model)}/metrics/summary"):
        [warning] = embedded.json(path, name="val_los")["warnings"]
        assert warning["message"].endswith("has no metric `val_los`; the closest is `val_loss`")
        text = ok(embedded.get(path, name="val_los", format="text")).text
        assert warning["message"] in text and "has no metrics" not in text
        assert "warnings" not in embedded.json(path, name="top1")
