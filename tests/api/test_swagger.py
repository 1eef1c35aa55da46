"""Swagger UI at `/docs`, in a real browser."""

import re

import safetensors.torch
import torch
from playwright.sync_api import expect
from support.checkpoints import assert_same, cast, prefixed, state


def try_out(page, method, path):
    operation = page.locator(f".opblock-{method}", has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-control").click()
    return operation


def parameter(operation, name):
    return operation.locator(f'tr[data-param-name="{name}"]').locator("input, select")


def answer(operation):
    return operation.locator(".live-responses-table tbody")


def execute(operation, status):
    operation.get_by_role("button", name="Execute").click()
    expect(answer(operation).locator(".response-col_status")).to_have_text(status, timeout=60_000)


def test_publish_with_the_file_picker_then_add_a_log_and_download(embedded, model, page, tmp_path):
    torch.save({"state_dict": prefixed("module.", state())}, tmp_path / "epoch_12.pt")
    torch.save(state(1), tmp_path / "wrong.pt")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "log.csv").write_text("step,loss\n1,0.25\n")
    page.goto(f"{embedded.url}/docs")

    publish = try_out(page, "post", "/v1/models/{model}/versions")
    picker = publish.locator("input[type=file]")
    assert picker.bounding_box()["y"] < parameter(publish, "model").bounding_box()["y"]
    picker.set_input_files(tmp_path / "wrong.pt")
    publish.get_by_role("button", name="Reset").click()
    expect(picker).to_have_value("")
    parameter(publish, "model").fill(model)
    parameter(publish, "dtype").select_option("fp16")
    execute(publish, "400")
    expect(answer(publish)).to_contain_text("no file")
    expect(answer(publish)).not_to_contain_text(re.compile("Undocumented|curl"))
    picker.set_input_files(tmp_path / "wrong.pt")
    picker.set_input_files([tmp_path / "epoch_12.pt", tmp_path / "config.json"])
    publish.locator('tr[data-param-name="alias"]').get_by_role("button", name="Add string item").click()
    expect(parameter(publish, "alias")).to_have_value("")
    parameter(publish, "alias").fill("prod")
    execute(publish, "201")
    assert sorted(file["name"] for file in embedded.version(model, "prod")["files"]) == ["config.json", "epoch_12.pt"]

    log = try_out(page, "post", "/v1/models/{model}/versions/{ref}/metrics")
    parameter(log, "model").fill(model)
    log.locator("input[type=file]").set_input_files(tmp_path / "log.csv")
    execute(log, "200")
    assert embedded.version(model)["metrics"] == {"loss": 0.25}
    log.get_by_label("Request content type").select_option("text/csv")
    expect(log.locator("textarea")).to_have_value(re.compile("2,0.7"))
    log.get_by_role("button", name="Execute").click()
    embedded.wait_until(lambda: embedded.version(model)["metrics"] == {"loss": 0.7}, "the text that is shown")

    download = try_out(page, "get", "/v1/models/{model}/versions/{ref}/download")
    parameter(download, "model").fill(model)
    execute(download, "200")
    with page.expect_download() as saving:
        download.get_by_role("link", name="Download file").click()
    assert saving.value.suggested_filename.endswith(".safetensors")
    assert_same(safetensors.torch.load_file(saving.value.path()), cast(state(), torch.float16))

    expect(page.locator("nav")).to_contain_text("Signing in to the pages is separate")
    page.get_by_role("link", name="← Statehouse").click()
    expect(page.locator("h1")).to_have_text("Models")
