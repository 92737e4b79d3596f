"""Traces a training step of many library models, and counts those that trace with under 1% of their time unmodelled.

It takes every torchvision classifier, one model of every timm family, and the transformers architectures below at
their default configurations. Exits with 1 if fewer than 98% pass.
"""

import argparse
import gc
import random
import sys
import warnings

import steptime
import timm
import torchvision
import transformers
from steptime._named_models import build_step, parse_options

ARCHITECTURES = {
    "dense": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt bloom falcon olmo2 "
    "starcoder2 cohere granite bert roberta distilbert albert electra deberta-v2 modernbert",
    "mixture of experts": "mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe deepseek_v3 gpt_oss switch_transformers",
    "encoder-decoder": "t5 mt5 bart mbart pegasus marian m2m_100",
    "vision": "vit deit beit swin convnext resnet dinov2 segformer clip siglip videomae",
    "speech": "whisper wav2vec2 hubert wavlm speech_to_text audio-spectrogram-transformer",
}
MOST_UNMODELLED = 0.01
LEAST_PASSING = 0.98


def all_models() -> list[str]:
    # A family is a module of timm; its model is the first by name.
    families = (timm.list_models(module=module) for module in timm.list_modules())
    return [
        *(f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)),
        *(f"timm:{names[0]}" for names in families if names),
        *(f"hf:{name}" for names in ARCHITECTURES.values() for name in names.split()),
    ]


def fault_of(model: str) -> str | None:
    try:
        with steptime.VirtualGpu("h100") as gpu:
            trace = gpu.trace(build_step(model, parse_options([model, "--batch-size=2"])))
        result = steptime.estimate(trace).to_dict()["results"][0]
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    unmodelled = sum(row["share"] for row in result["unmodelled"])
    if unmodelled >= MOST_UNMODELLED:
        return f"{unmodelled:.1%} unmodelled: {', '.join(row['name'] for row in result['unmodelled'])}"
    return None if result["phases_ms"]["backward"] > 0 else "no backward pass"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="only these, as in hf:llama")
    parser.add_argument("--sample", type=int, metavar="N", help="a seeded sample of N from each library")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    models = args.models or all_models()
    passed = tried = 0
    for library in "torchvision", "timm", "hf":
        chosen = [model for model in models if model.startswith(f"{library}:")]
        if args.sample:
            chosen = random.Random(0).sample(chosen, min(args.sample, len(chosen)))
        faults = 0
        for model in chosen:
            if fault := fault_of(model):
                faults += 1
                print(f"  {model}: {fault}", flush=True)
            gc.collect()
        print(f"{library}: {len(chosen) - faults} of {len(chosen)}", flush=True)
        passed, tried = passed + len(chosen) - faults, tried + len(chosen)
    print(f"all: {passed} of {tried} ({passed / tried:.1%})")
    return 0 if passed >= LEAST_PASSING * tried else 1


if __name__ == "__main__":
    sys.exit(main())
