"""Swagger UI at `/docs`, in a real browser."""

import shutil

import safetensors.torch
import torch
from playwright.sync_api import expect, sync_playwright
from support.checkpoints import assert_same, cast, prefixed, state


def try_out(page, method, path):
    operation = page.locator(f".opblock-{method}", has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-control").click()
    return operation


def parameter(operation, name):
    return operation.locator(f'tr[data-param-name="{name}"]').locator("input, select")


def execute(operation, status):
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table tbody .response-col_status")).to_have_text(status, timeout=60_000)


def test_publish_with_the_file_picker_then_download(embedded, model, tmp_path):
    torch.save({"state_dict": prefixed("module.", state())}, tmp_path / "epoch_12.pt")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(f"{embedded.url}/docs")

        publish = try_out(page, "post", "/v1/models/{model}/versions")
        parameter(publish, "model").fill(model)
        parameter(publish, "dtype").select_option("fp16")
        content_type = publish.get_by_label("Request content type")
        offered = content_type.input_value()
        content_type.select_option("multipart/form-data")
        with page.expect_file_chooser() as chooser:
            publish.locator("input[type=file]").click()
        chooser.value.set_files(tmp_path / "epoch_12.pt")
        execute(publish, "201")

        download = try_out(page, "get", "/v1/models/{model}/versions/{ref}/download")
        parameter(download, "model").fill(model)
        parameter(download, "ref").fill("latest")
        execute(download, "200")
        with page.expect_download() as saving:
            download.get_by_role("link", name="Download file").click()
        assert saving.value.suggested_filename.endswith(".safetensors")
        weights = safetensors.torch.load_file(saving.value.path())
        assert_same(weights, cast(state(), torch.float16))

    assert [file["name"] for file in embedded.version(model)["files"]] == ["epoch_12.pt"]
    assert offered == "multipart/form-data", "only a form keeps the file's name, and takes several files"
    assert errors == []
    assert [url for url in requested if not url.startswith((embedded.url, "data:", "blob:"))] == []
