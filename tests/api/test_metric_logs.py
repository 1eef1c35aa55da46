"""Training logs as tools write them and people save them: the clean file's records, or an error that names the line."""

import json
import math

import pytest
from support.checkpoints import randn, written_by
from support.client import curl, ok, problem, version_path, warned, warning_codes
from transformers import TrainerState

LIGHTNING = "epoch,step,train_loss,val_loss\n0,49,0.9,\n0,49,,0.85\n1,99,0.5,\n1,99,,0.625\n"
RECORDS = {
    ("epoch", 49): 0,
    ("epoch", 99): 1,
    ("train_loss", 49): 0.9,
    ("train_loss", 99): 0.5,
    ("val_loss", 49): 0.85,
    ("val_loss", 99): 0.625,
}
ROWS = [{"step": step, name: value} for (name, step), value in RECORDS.items()]
SAVED = {
    "as written": LIGHTNING,
    "byte-order mark": "\ufeff" + LIGHTNING,
    "crlf": LIGHTNING.replace("\n", "\r\n"),
    "no final newline": LIGHTNING.strip(),
    "semicolons": LIGHTNING.replace(",", ";"),
    "decimal commas": LIGHTNING.replace(",", ";").replace(".", ","),
    "tabs": LIGHTNING.replace(",", "\t"),
    "excel hint": "sep=;\n" + LIGHTNING.replace(",", ";"),
    "Step": LIGHTNING.replace("step", "Step"),
    "STEP": LIGHTNING.replace("step", "STEP"),
    "spaces": LIGHTNING.replace(",", ", "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in LIGHTNING.splitlines()),
    "empty rows": "\n" + LIGHTNING.replace("\n1,", "\n\n,,,\n1,"),
    "float steps": LIGHTNING.replace(",49,", ",49.0,"),
    "data frame index": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(LIGHTNING.splitlines())),
    "two logs joined": LIGHTNING + LIGHTNING,
    "title": "Run 7, second try\n\n" + LIGHTNING,
    "title in a spreadsheet": "Run 7,,,\n,,,\n" + LIGHTNING,
    "title in brackets": "[run 7]\n" + LIGHTNING,
    "title above semicolons": "Run 7, second try\n" + LIGHTNING.replace(",", ";").replace(".", ","),
    "export details": "# Exported: 2026-01-02\nSeed,42\nHost,gpu\n" + LIGHTNING,
    "group names": "when,when,train,val\n" + LIGHTNING,
    "units": LIGHTNING.replace("\n", "\n-,-,nats,[nats]\n", 1),
    "unusual units": LIGHTNING.replace("\n", "\npasses,updates,per token,per token\n", 1),
    "N/A": LIGHTNING.replace(",\n", ",N/A\n").replace(",,", ",#N/A,"),
    "dashes": LIGHTNING.replace(",\n", ",-\n").replace(",,", ",None,"),
    "numpy's header": "# " + LIGHTNING,
    "a comment": LIGHTNING.replace("\n1,", "\n# resumed\n1,"),
    "W&B's step": LIGHTNING.replace("step", "trainer/global_step"),
    "tags": ",step,tag,value\n" + "".join(f"0,{step},{name},{v}\n" for (name, step), v in RECORDS.items()),
    "code fence": f"```csv\n{LIGHTNING}```\n",
    "json": json.dumps(ROWS, indent=2),
    "json lines": "\ufeff" + "\r\n".join(map(json.dumps, ROWS)),
    "records": json.dumps([{"name": name, "step": step, "value": value} for (name, step), value in RECORDS.items()]),
    "csv records": "name,step,value\n" + "".join(f"{name},{step},{v}\n" for (name, step), v in RECORDS.items()),
}


@pytest.fixture
def path(embedded, model):
    embedded.publish(model, {"w": randn(2)})
    return f"{version_path(model)}/metrics"


def stored(server, path):
    return {(row["name"], row["step"]): row["value"] for row in server.items(path)}


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_gives_the_clean_files_records(embedded, path, form):
    answer = ok(embedded.post(path, data=SAVED[form].encode())).json()
    assert (answer["records"], answer["metrics"], answer["ignored"]) == (6, ["epoch", "train_loss", "val_loss"], [])
    assert stored(embedded, path) == RECORDS


@pytest.mark.parametrize("flags", [["-T", "metrics.csv"], ["--data-binary", "@metrics.csv"]], ids=" ".join)
def test_curl_sends_a_log_as_it_is(embedded, model, path, tmp_path, flags):
    (tmp_path / "metrics.csv").write_text(LIGHTNING)
    assert curl(*flags, embedded.url + path, cwd=tmp_path)[0] == 200
    assert embedded.version(model)["metrics"] == {"epoch": 1, "train_loss": 0.5, "val_loss": 0.625}


def test_a_trainers_state_gives_its_history_and_none_of_its_settings(embedded, path, tmp_path):
    history = [
        {"epoch": 0.5, "loss": 2.0, "grad_norm": math.inf, "step": 10},
        {"epoch": 1.0, "loss": math.nan, "step": 20},
        {"epoch": 1.0, "eval_loss": 1.5, "step": 20},
    ]
    TrainerState(global_step=20, max_steps=20, best_metric=1.5, log_history=history).save_to_json(tmp_path / "state")
    ok(embedded.post(path, data=(tmp_path / "state").read_bytes()))
    assert stored(embedded, path) == {
        ("epoch", 10): 0.5,
        ("epoch", 20): 1,
        ("loss", 10): 2,
        ("loss", 20): "NaN",
        ("grad_norm", 10): "Infinity",
        ("eval_loss", 20): 1.5,
    }


def test_chainers_log_is_stepped_by_iteration(embedded, path):
    log = [{"main/loss": 0.5, "epoch": 1, "iteration": 600}, {"main/loss": 0.25, "epoch": 2, "iteration": 1200}]
    ok(embedded.post(path, data=json.dumps(log, indent=4)))
    expected = {("main/loss", 600): 0.5, ("main/loss", 1200): 0.25, ("epoch", 600): 1, ("epoch", 1200): 2}
    assert stored(embedded, path) == expected


@pytest.mark.parametrize("epochs", [(0.25, 0.5, 1.0, 1.25), (0, 0, 1, 1)], ids=["fractional", "repeated"])
def test_epochs_that_cannot_be_steps_lose_no_row(embedded, path, epochs):
    rows = zip(epochs, (3, 2, 1, 0.5), strict=True)
    ok(embedded.post(path, data="epoch,loss\n" + "".join(f"{epoch},{loss}\n" for epoch, loss in rows)))
    loss = embedded.json(f"{path}/summary")["metrics"]["loss"]
    assert (loss["count"], loss["mean"], loss["last"]) == (4, 1.625, 0.5)


def test_lines_that_are_no_data_are_named(embedded, path):
    answer = ok(embedded.post(path, data="Run,baseline\nloss,top1\n(nats),%\n0.5,70\n")).json()
    assert warned(answer) == "line 2 names the columns; these lines are no data: 1, 3"
    assert stored(embedded, path) == {("loss", None): 0.5, ("top1", None): 70}


@pytest.mark.parametrize(
    ("rows", "steps"),
    [
        ([(1, 50), (1, 100), (2, 50)], [50, 100, 150]),
        ([(0, 0), (0, 9), (1, 0)], [0, 9, 10]),
        ([(1, 100), (2, 100), (3, 100)], [100, 200, 300]),
    ],
    ids=["from one", "from zero", "once an epoch"],
)
def test_steps_that_start_again_each_epoch_are_counted_on(embedded, model, path, rows, steps):
    log = [{"epoch": epoch, "iter": step, "loss": loss} for (epoch, step), loss in zip(rows, [3, 2, 1], strict=True)]
    assert warning_codes(ok(embedded.post(path, json=log)).json()) == ["steps_restart"]
    assert [stored(embedded, path)["loss", step] for step in steps] == [3, 2, 1]
    assert embedded.version(model)["metrics"]["loss"] == 1


def test_a_resumed_run_replaces_its_steps(embedded, path):
    answer = ok(embedded.post(path, data="epoch,step,loss\n0,10,4\n1,20,3\n2,30,9\n1,20,2\n2,30,1\n")).json()
    assert (answer["warnings"], answer["replaced"], stored(embedded, path)["loss", 30]) == ([], 2, 1)


def test_rows_that_only_a_text_tells_apart_are_not_merged_in_silence(embedded, path):
    answer = ok(embedded.post(path, data="step,corpus,loss\n1,wiki,0.5\n1,code,0.25\n")).json()
    assert warning_codes(answer) == ["values_replaced"] and "`corpus`" in warned(answer)


@pytest.mark.parametrize(
    ("log", "codes"),
    [
        ("step,loss\n10,4\n20,3\n30,9\n20,2\n", ["steps_go_back"]),
        ("step,loss\n30,2\n20,3\n10,4\n", []),
        ("step,corpus,loss\n1,wiki,4\n2,code,3\n3,wiki,2\n", ["mixed_rows"]),
        ("step,run,loss\n1,first,4\n2,first,3\n3,resumed,2\n", []),
    ],
    ids=["an abandoned step", "newest first", "alternating", "one after another"],
)
def test_signs_of_several_runs_in_one_log_are_named(embedded, path, log, codes):
    assert warning_codes(ok(embedded.post(path, data=log)).json()) == codes


def test_a_metric_of_several_phases_is_kept_apart(embedded, model, path):
    log = "mode,epoch,iter,loss,top1\ntrain,1,10,4,\nval,1,3,3,0.5\ntrain,2,10,2,\nval,2,3,2.5,0.75\n"
    assert warning_codes(ok(embedded.post(path, data=log)).json()) == ["steps_restart", "several_phases"]
    assert embedded.version(model)["metrics"] == {"epoch": 2, "loss": 2, "val_loss": 2.5, "top1": 0.75}


def test_columns_of_text_are_left_out_and_named(embedded, path):
    log = "epoch,loss,time,run\n1,nan,2024-01-02 10:00:00,NaN hunt\n2,1e-3,2024-01-02 11:00:00,NaN hunt\n"
    assert ok(embedded.post(path, data=log)).json()["ignored"] == ["run", "time"]
    assert stored(embedded, path) == {("loss", 1): "NaN", ("loss", 2): 0.001}


@pytest.mark.parametrize(
    ("log", "line", "cause"),
    [
        (b"step,loss\n1,0.5\n2,oops\n", 3, "oops"),
        (b"step,loss\r\n\r\n1,0.5\r\n\r\n2,tensor(0.4)\r\n", 5, "tensor(0.4)"),
        (b"step,top1\n1,76%\n", 2, "76%"),
        (b"step,loss\n1,0.5\n2,0,4\n", 3, "3 cells"),
        (b"step,loss,lr\n1,0.5,1\n2,0.", 3, "2 cells"),
        (b"step;loss\n1;1,234\n", 2, "thousands"),
        (b"step,loss\n1,0.5\n1.5,0.4\n", 3, "whole number"),
        (b"step,loss,loss\n1,2,3\n", 1, "two columns"),
        (b"1,0.5\n2,0.4\n", 1, "name the columns"),
        (LIGHTNING.encode("utf-16"), 1, "UTF-8"),
        (written_by("other-formats")["events.out.tfevents.0"], 1, "TensorBoard"),
        (b"Run 7\nstep,loss\n1,0.5\n2,#DIV/0!\n", 4, "#DIV/0!"),
        (b"", 1, "no metric"),
        (b'{"step": 1, "loss": 1}\n{"step": 2, "loss": ', 2, "invalid JSON"),
        (b'[{"name": "a", "value": 1},\n{"name": "a"}]', 2, "`value`"),
        (b'{"name": "a", "value": 1}\n{"name": "a", "value": 1, "count": 0}', 2, "`count`"),
        (b'{"name": "a", "value": 1, "setp": 3}', 1, "setp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_line_and_the_cause_and_stores_nothing(embedded, model, path, log, line, cause):
    problem(embedded.post(path, data=log), 422, f"line {line}:", cause)
    assert stored(embedded, path) == embedded.version(model)["metrics"] == {}


def test_a_long_log_is_stored_whole_or_not_at_all(server, model):
    server.publish(model, {"w": randn(2)})
    path = f"{version_path(model)}/metrics"
    log = "step,loss\n" + "".join(f"{step},{step}\n" for step in range(21_000))
    problem(server.post(path, data=log + "21000,oops\n"), 422, "line 21002:")
    assert server.items(path) == []
    ok(server.post(path, data=log))
    loss = server.json(f"{path}/summary")["metrics"]["loss"]
    assert (loss["count"], loss["sum"], loss["last"]) == (21_000, sum(range(21_000)), 20_999)
