"""What the pages say of versions that are unusual, related or gone, in a real browser."""

import json
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support.checkpoints import cast, prefixed, randn, saved, state
from support.client import ok, version_path
from support.models import derive
from support.pages import PHONE, PLAIN_HOST, tile


def dead_links(page):
    links = set(page.locator("main a").evaluate_all("links => links.map(link => link.getAttribute('href'))"))
    origin = page.evaluate("location.origin")
    assert links
    return [link for link in links if not page.request.get(origin + link).ok]


def test_no_link_is_dead_and_relatives_are_named(embedded_deployment, page):
    server = embedded_deployment.serve()
    for seed in range(3):
        server.publish("m", state(seed), alias="prod")
    derive(server, "mean", {"op": "average", "from": ["m@1", "m@2"]})
    server.stop()
    server = embedded_deployment.serve("--workers", "0")
    jobs = [server.upload("m", state(seed), dtype="fp16", wait=False).json()["job"] for seed in (4, 5)]
    ok(server.delete(f"/v1/jobs/{jobs[0]['id']}"))
    ok(server.delete(version_path("m", 1)), 204)
    for path in ["m", "m/aliases/prod", "m/versions/4", "m/versions/3", "mean/versions/1", "m/versions/2"]:
        page.goto(f"{server.url}/models/{path}/")
        assert dead_links(page) == [], path
    expect(page.locator(".facts")).to_contain_text(re.compile("Parentm@1 deleted.*Parent ofm@3.*Made intomean@1"))
    page.get_by_role("link", name="mean@1").click()
    expect(page.locator(".facts")).to_contain_text("Made fromm@1 deletedm@2")
    page.goto(f"{server.url}/models/m")
    expect(page.locator("td.actions")).to_have_text(["", "", "Diff", "vs prod"])


def test_only_downloads_and_snippets_that_work_are_offered(embedded, model, page):
    def with_config(**config):
        return {"model.pt": saved(state()), "config.json": json.dumps(config).encode()}

    quantized = {"w": torch.quantize_per_tensor(randn(4), 0.1, 0, torch.qint8)}
    usual = ["curl", "Command line", "PyTorch", "huggingface_hub"]
    every = ["safetensors", "pt", "npz"]
    for files, downloads, ways in [
        ({"w.pt": saved(cast(state(), torch.bfloat16))}, ["safetensors", "pt", "original"], usual),
        ({"w.pt": saved(quantized)}, ["original"], usual[:2]),
        ({"w.pt": saved(quantized), "notes.txt": b"x"}, [], ["Command line"]),
        (with_config(architecture="resnet18"), every, [*usual, "timm"]),
        (with_config(width=3), every, usual),
        (with_config(model_type="bert", architectures=["BertForMaskedLM"]), every, [*usual, "transformers"]),
    ]:
        embedded.publish_files(model, files)
        page.goto(f"{embedded.url}/models/{model}/versions/latest")
        expect(page.locator("#downloads a")).to_have_text(downloads)
        expect(page.locator(".tabs label")).to_have_text(ways)
        assert dead_links(page) == []
    expect(page.locator("pre").last).to_contain_text(f'BertForMaskedLM.from_pretrained("{model}", revision="latest")')


def test_metrics_are_chosen_and_sorted_and_the_first_is_in_view_on_a_phone(embedded, model, page):
    long = "validation/exact_match_after_normalization"
    for seed, score in enumerate([0.5, 0.9, 0.7]):
        metrics = {f"metric.{name}": seed for name in "abcd"} | {f"metric.{long}": score, "tag.commit": "f" * 40}
        embedded.publish(model, state(seed), alias="production-europe", step=10**6, **metrics)
    page.goto(f"{embedded.url}/models/{model}")
    page.get_by_text("Choose metrics").click()
    page.get_by_label("a", exact=True).uncheck()
    page.get_by_role("checkbox", name=long).check()
    page.get_by_role("button", name="Show").click()
    expect(page.locator("th code")).to_have_text(["b", "c", long])
    for order in (["v2", "v3", "v1"], ["v1", "v3", "v2"]):
        page.get_by_role("link", name=long).click()
        expect(page.locator("tbody td:first-child")).to_have_text(order)
    page.set_viewport_size(PHONE)
    row = page.locator("tbody tr", has_text="v3")
    for shown in (
        row.get_by_text("production-europe"),
        row.get_by_text("0.7", exact=True),
        page.locator("th code").first,
    ):
        box = shown.bounding_box()
        assert box["x"] + box["width"] < PHONE["width"]


def test_a_mistyped_reference_is_kept_with_suggestions(embedded, model, page):
    for seed in (0, 1):
        embedded.publish(model, state(seed), alias=["prod"] * (seed == 0))
    for typed in (f"{model}@prdo", f"{model[:-1]}@prod"):
        assert page.goto(f"{embedded.url}/diff?from={typed}&to={model}@2").status == 404
        expect(page.get_by_label("From")).to_have_value(typed)
        expect(page.get_by_label("To", exact=True)).to_have_value(f"{model}@2")
        page.locator("#suggestions").get_by_role("link", name=f"{model}@prod").click()
        expect(page.locator("h1")).to_have_text(f"{model}@1 → {model}@2")


def test_a_diff_has_a_figure_for_each_layer_or_says_that_nothing_was_compared(embedded, model, page):
    names = [f"blocks.{index}.{part}" for index in (10, *range(10), *range(11, 20)) for part in ("attn", "mlp")]
    before = {name: randn(8, seed=seed) for seed, name in enumerate(names)}
    after = before | {"blocks.10.mlp": before["blocks.10.mlp"] * 1.5}
    for weights in (before, after, {"other": randn(3)}):
        embedded.publish(model, weights)
    page.goto(f"{embedded.url}/diff?from={model}@1&to={model}@2")
    expect(page.locator("#layers dt")).to_have_text([f"blocks.{index}" for index in range(20)])
    old, new = (torch.cat([weights["blocks.10.attn"], weights["blocks.10.mlp"]]) for weights in (before, after))
    figures = [float(text.strip("% \n")) for text in page.locator("#layers dd").all_inner_texts()]
    assert figures == pytest.approx(np.eye(20)[10] * 100 * ((new - old).norm() / old.norm()).item(), rel=5e-3)
    expect(page.locator("main")).to_contain_text(re.compile("‖to − from‖ ÷ ‖from‖.*logarithmic.*\\+ added"))

    page.goto(f"{embedded.url}/diff?from={model}@1&to={model}@3")
    expect(page.locator(".warning")).to_contain_text("No values were compared")
    expect(page.locator(".tiles dt")).to_have_text(["Added", "Removed"])
    query = {"from": f"{model}@1", "to": f"{model}@3"}
    assert embedded.json("/v1/diff", **query)["compared"] == 0
    assert "no values were compared" in embedded.get("/v1/diff", format="text", **query).text


def test_a_cast_and_a_renaming_are_told_in_percent_and_with_names(embedded, model, page):
    weights = {"embed.weight": randn(64), "tiny.weight": torch.tensor([1.0, 1e-12])}
    weights["head.weight"] = weights["embed.weight"]
    embedded.publish(model, {"state_dict": prefixed("module._orig_mod.", weights)}, dtype="fp16")
    page.goto(f"{embedded.url}/models/{model}/versions/1")
    assert re.fullmatch(r"0\.0\d+%", tile(page, "Relative L2 error").inner_text())
    expect(page.locator(".cast tbody td:nth-child(3)").first).to_contain_text("%")
    expect(page.locator(".cast")).to_contain_text("Values were flushed to zero in tiny.weight")
    example = "from 3 names, as in module._orig_mod.embed.weight → embed.weight"
    expect(page.locator(".facts")).to_contain_text(f"_orig_mod {example}module {example}")


def test_copy_works_on_plain_http_and_publishing_stays_explained(embedded_deployment, page):
    server = embedded_deployment.serve("--allow-host", PLAIN_HOST)
    server.publish("m", state())
    url = server.url.replace("127.0.0.1", PLAIN_HOST)
    for path, name in (("/", "my-model"), ("/models/m/", "m")):
        page.goto(url + path)
        assert not page.evaluate("isSecureContext")
        page.locator("summary", has_text="Publish").click()
        page.get_by_role("button", name="Copy").click()
        page.goto(server.url)
        assert page.evaluate("navigator.clipboard.readText()").endswith(f"'{url}/v1/models/{name}/versions'")
