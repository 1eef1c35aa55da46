"""A user of Hugging Face's libraries, unchanged. They read HF_ENDPOINT on import, so this is a process of its own.

Each line of input starts a round, with a token that writes and one that reads. An empty registry must then be at
HF_ENDPOINT, with shards of 2500 KB. The libraries take long to import, so one process does all rounds.
"""

import contextlib
import copy
import json
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import diffusers
import huggingface_hub as hub
import lightning
import peft
import sentence_transformers as st
import timm
import torch
import transformers as tf
from huggingface_hub.cli.hf import main as hf_main

from .checkpoints import assert_same, cast, prefixed, randn, saved
from .client import Client, warning_codes
from .models import TOKENS, derive, files_in, files_of, tiny, trained, with_fields
from .recipes import blocks

URL = os.environ["HF_ENDPOINT"].removesuffix("/hf")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]


class User:
    def __init__(self, writer, reader):
        self.registry = Client(URL, writer)
        self.writer, self.reader = writer, reader
        self.home = Path(tempfile.mkdtemp(dir="."))

    @contextlib.contextmanager
    def writing(self):
        os.environ["HF_TOKEN"] = os.environ["STATEHOUSE_TOKEN"] = self.writer
        yield
        os.environ["HF_TOKEN"] = os.environ["STATEHOUSE_TOKEN"] = self.reader


def hf(*arguments):
    sys.argv = ["hf", *map(str, arguments)]
    try:
        hf_main()
    except SystemExit as end:
        return end.code or 0
    return 0


def tokenizer():
    return tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def logits(network):
    return network.eval()(TOKENS).logits


def assert_loads(source, name, **options):
    network, info = tf.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    assert [key for keys in info.values() for key in keys] == []
    assert network.dtype == source.dtype and torch.equal(logits(network), logits(source)), (name, options)
    assert (network.lm_head.weight is network.get_input_embeddings().weight) == source.config.tie_word_embeddings


def transformers_loads_what_curl_published(user):
    def gpt(seed, name, width):
        network = tiny("gpt2", seed=seed, hidden_size=width)
        files = files_of(network) | files_of(tokenizer())
        del files["model.safetensors"]
        files["epoch_3.pt"] = saved({"state_dict": prefixed("module.", network.state_dict()), "epoch": 3})
        user.registry.publish_files(name, files, alias="prod" if seed == 1 else "staging")
        return network

    first, second, large = gpt(1, "gpt", 8), gpt(2, "gpt", 8), gpt(1, "large", 384)
    assert not torch.equal(logits(first), logits(second))
    assert_loads(first, "gpt", revision="prod")
    assert_loads(second, "_/gpt")
    assert_loads(large, "large")
    assert_loads(first.half().float(), "gpt", revision="prod", variant="fp16", dtype=torch.float32)
    assert_loads(large.half().float(), "large", variant="fp16", dtype=torch.float32)
    assert tf.AutoTokenizer.from_pretrained("gpt", revision="prod")("a b")["input_ids"] == [2, 5, 6, 3]
    fetched = {path.name for path in Path(hub.constants.HF_HUB_CACHE).glob("models--large/snapshots/*/*")}
    assert {"model.safetensors.index.json", "model.safetensors.index.fp16.json"} <= fetched

    user.registry.publish_files("half", files_of(second), dtype="bf16")
    assert_loads(second.bfloat16(), "half")
    llama = tiny()
    user.registry.publish_files("llama", files_of(llama))
    derive(user.registry, "llama-int8", {"op": "quantize", "from": ["llama"], "scheme": "int8"})
    quantized = logits(tf.AutoModelForCausalLM.from_pretrained("llama-int8"))
    assert torch.allclose(quantized, logits(llama), atol=0.01) and not torch.equal(quantized, logits(llama))


def transformers_pushes(user):
    first, second = tiny(seed=1), tiny(seed=2)
    with user.writing():
        tokenizer().push_to_hub("team/llm")
        first.push_to_hub("team/llm")
        second.push_to_hub("team/llm", revision="staging", max_shard_size="10KB")
    assert user.registry.version("team%2Fllm", "staging")["format"] == "safetensors-sharded"
    assert_loads(first, "team/llm", revision="v1")
    assert_loads(second, "team/llm", revision="staging")
    assert tf.AutoTokenizer.from_pretrained("team/llm", revision="v1")("a b")["input_ids"] == [2, 5, 6, 3]


def timm_pushes_and_loads(user):
    vision, image = timm.create_model("test_resnet", num_classes=3).eval(), randn(1, 3, 32, 32)
    with user.writing():
        timm.models.push_to_hf_hub(vision, "team/vision", safe_serialization="both")
    assert torch.equal(timm.create_model("hf-hub:team/vision", pretrained=True).eval()(image), vision(image))


def an_adapter_stays_on_its_base(user):
    base = tiny(seed=3)
    user.registry.publish_files("base", files_of(base), alias="prod")
    files = trained(base, task_type="CAUSAL_LM")
    user.registry.publish_files("stated", files, parent="base@prod")
    named = with_fields(files, "adapter_config.json", base_model_name_or_path="base")
    assert "base_not_pinned" in warning_codes(user.registry.publish_files("named", named))
    expected = logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), "stated"))
    with user.writing():
        peft.AutoPeftModelForCausalLM.from_pretrained("stated").push_to_hub("pushed")
    user.registry.publish_files("base", files_of(tiny(seed=4)), alias="prod")
    for name in ("stated", "named", "pushed"):
        assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(name)), expected), name

    heard = []
    listener = logging.Handler()
    listener.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("huggingface_hub").addHandler(listener)
    user.registry.publish_files("base", files_of(tiny(seed=5)))
    hub.utils._http._WARNED_TOPICS.clear()
    tf.AutoModelForCausalLM.from_pretrained("named")
    assert any("would load it on `base@3`" in message for message in heard), heard


def sentence_transformers_keeps_its_modules(user):
    tiny("bert", "AutoModel").save_pretrained(user.home / "bert")
    tokenizer().save_pretrained(user.home / "bert")
    modules = st.sentence_transformer.modules
    encoder = modules.Transformer(str(user.home / "bert"))
    width = encoder.get_embedding_dimension()
    source = st.SentenceTransformer(modules=[encoder, modules.Pooling(width), modules.Dense(width, 4)])
    with user.writing():
        source.push_to_hub("team/embed")
    assert torch.equal(
        *(it.encode(["a b"], convert_to_tensor=True) for it in (st.SentenceTransformer("team/embed"), source))
    )
    source.save(str(user.home / "embed"), create_model_card=False)
    user.registry.publish_files("embed", files_in(user.home / "embed"), dtype="bf16")
    assert_same(st.SentenceTransformer("_/embed").state_dict(), cast(source.state_dict(), torch.bfloat16))


def diffusers_loads_each_component(user):
    torch.manual_seed(0)
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(**sizes, **blocks)
    source = diffusers.LDMPipeline(diffusers.VQModel(**sizes), unet, diffusers.DDIMScheduler())
    with user.writing():
        source.push_to_hub("team/ldm")
    for options, dtype in (({}, torch.float32), ({"variant": "fp16", "dtype": torch.float16}, torch.float16)):
        pipeline = diffusers.DiffusionPipeline.from_pretrained("team/ldm", **options)
        for name in ("unet", "vqvae"):
            assert_same(getattr(pipeline, name).state_dict(), cast(getattr(source, name).state_dict(), dtype))
    fetched = {path.name for path in Path(hub.constants.HF_HUB_CACHE).glob("models--team--ldm/snapshots/*/vqvae/*")}
    assert "diffusion_pytorch_model.fp16.safetensors" in fetched


def the_hf_command_uploads_and_verifies(user):
    network = tiny(seed=6)
    network.save_pretrained(user.home / "upload")
    with user.writing():
        assert hf("upload", "team/cli", user.home / "upload", ".", "--revision", "dev") == 0
    assert hf("download", "team/cli") == 0
    assert hf("cache", "verify", "team/cli", "--fail-on-missing-files", "--fail-on-extra-files") == 0
    assert_loads(network, "team/cli", revision="dev")
    cached = Path(hub.hf_hub_download("team/cli", "model.safetensors")).resolve()
    cached.chmod(0o644)
    content = bytearray(cached.read_bytes())
    content[-1] ^= 1
    cached.write_bytes(content)
    assert hf("cache", "verify", "team/cli") != 0


def the_file_system_reads_and_writes(user):
    with user.writing():
        hub.HfFileSystem(skip_instance_cache=True).write_text("team/cli/notes/a.txt", "hello")
    files = hub.HfFileSystem(skip_instance_cache=True)
    assert files.read_text("team/cli/notes/a.txt") == "hello"
    assert files.glob("team/cli@dev/*.safetensors") == ["team/cli@dev/model.safetensors"]
    assert json.loads(files.read_text("_/half/config.json"))["dtype"] == "bfloat16"
    with files.open("_/gpt/model.safetensors") as file:
        file.seek(8)
        assert file.read(1) == b"{"


def recipe(index):
    names = {}
    exec(blocks("docs/training.md", "python")[index], names)
    return names["train"]


class Crash(Exception):
    pass


def a_trainer_resumes_where_it_was(user):
    rows = [{"input_ids": TOKENS[0] + index, "labels": TOKENS[0] + index} for index in range(4)]

    def run(index, name, crash_at=None):
        network, steps = tiny(seed=7), []

        def count(*_):
            if len(steps) == crash_at:
                raise Crash
            steps.append(None)

        network.register_forward_pre_hook(count)
        settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 2, "per_device_train_batch_size": 1}
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
        with user.writing():
            with contextlib.suppress(Crash):
                recipe(index)(network, rows, name, output_dir=tempfile.mkdtemp(dir=user.home), **settings, **quiet)
            # The Trainer's pushes go on in the background.
            tf.utils.hub.hf_api().run_as_future(lambda: None).result()
        return network.state_dict(), len(steps)

    expected, _ = run(1, "unbroken")
    for index, name in enumerate(("team/pushed", "called")):
        run(index, name, crash_at=3)
        assert user.registry.version(name.replace("/", "%2F"))["step"] == 2
        weights, steps = run(index, name)
        assert steps == 2
        assert_same(weights, expected)
        assert user.registry.version(name.replace("/", "%2F"))["step"] == 4
        assert_same(tf.AutoModelForCausalLM.from_pretrained(name).state_dict(), expected)
    assert "loss" in user.registry.version("called")["metrics"]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = torch.nn.Linear(2, 1)
        self.steps = 0

    def training_step(self, batch):
        self.steps += 1
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def lightning_resumes_where_it_was(user):
    def run(name, epochs):
        module, loader = Regression(), torch.utils.data.DataLoader(randn(3, 2))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        with user.writing():
            recipe(2)(
                module, loader, name, max_epochs=epochs, default_root_dir=tempfile.mkdtemp(dir=user.home), **quiet
            )
        return module

    expected = run("lit-unbroken", 2).model.state_dict()
    run("team/lit", 1)
    assert run("team/lit", 2).steps == 3
    assert_same(user.registry.weights("team%2Flit"), expected)
    assert user.registry.version("team%2Flit")["step"] == 6


STEPS = [
    transformers_loads_what_curl_published,
    transformers_pushes,
    timm_pushes_and_loads,
    an_adapter_stays_on_its_base,
    sentence_transformers_keeps_its_modules,
    diffusers_loads_each_component,
    the_hf_command_uploads_and_verifies,
    the_file_system_reads_and_writes,
    a_trainer_resumes_where_it_was,
    lightning_resumes_where_it_was,
]


def main():
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        user = User(*json.loads(line))
        os.environ["HF_TOKEN"] = os.environ["STATEHOUSE_TOKEN"] = user.reader
        for step in STEPS:
            step(user)
        shutil.rmtree(hub.constants.HF_HUB_CACHE)
        print(len(STEPS), "steps passed", file=results, flush=True)


if __name__ == "__main__":
    main()
