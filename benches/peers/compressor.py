"""llm-compressor without calibration: `oneshot|model_free SCHEME GROUP FOLDER OUT`, for weights alone. Prints the
seconds of its work, without the imports."""

import sys
import time

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM


def with_model(scheme: QuantizationScheme, folder: str, out: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(out, save_compressed=True)


def model_free(scheme: QuantizationScheme, folder: str, out: str) -> None:
    model_free_ptq(folder, out, scheme=scheme, ignore=["lm_head", "re:.*embed_tokens"], device="cpu")


if __name__ == "__main__":
    way, name, group, folder, out = sys.argv[1:]
    grouping = {"strategy": "group", "group_size": int(group)} if name == "int4" else {"strategy": "channel"}
    weights = QuantizationArgs(num_bits=int(name[-1]), type="float" if name == "fp8" else "int", **grouping)
    start = time.perf_counter()
    {"oneshot": with_model, "model_free": model_free}[way](
        QuantizationScheme(targets=["Linear"], weights=weights), folder, out
    )
    print(f"\n{time.perf_counter() - start}")
