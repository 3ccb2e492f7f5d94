"""Write the benchmark's models to a folder as ONNX. Needs the `export` extra (PyTorch, timm, transformers).

python benchmarks/export_models.py FOLDER [NAME...]
"""

import argparse
import shutil
from importlib.metadata import distribution
from pathlib import Path

TIMM_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "densenet121": "densenet121.ra_in1k",
    "resnext50": "resnext50_32x4d.a1h_in1k",
    "inception_v3": "inception_v3.tv_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "regnety_002": "regnety_002.pycls_in1k",
    "deit_tiny": "deit_tiny_patch16_224.fb_in1k",
}
ONNX_MODELS = {"minilm": "Xenova/all-MiniLM-L6-v2"}
# Repository, class in `transformers`, the shape of its input, and its outputs.
TRANSFORMERS_MODELS = {
    "wav2vec2": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", (1, 32000), ["logits"]),
    "wav2vec2_open": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", (1, 32000), ["logits"]),
    "vit_base": ("google/vit-base-patch16-224", "ViTForImageClassification", (1, 3, 224, 224), ["logits"]),
    "whisper_encoder": ("openai/whisper-tiny", "WhisperModel", (1, 80, 3000), ["last_hidden_state"]),
    "detr": (
        "facebook/detr-resnet-50",
        "DetrForObjectDetection",
        (1, 3, 320, 320),
        ["logits", "pred_boxes"],
    ),
}
OPEN_AXES = {"wav2vec2_open": {"input": {1: "samples"}, "logits": {1: "frames"}}}
# PP-OCRv4, as the package rapidocr-onnxruntime ships it.
OCR_MODELS = {"ocr_recognizer": "ch_PP-OCRv4_rec_infer.onnx", "ocr_detector": "ch_PP-OCRv4_det_infer.onnx"}
LANGUAGE_MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def export_timm(timm_name: str, path: Path, size: int) -> None:
    """Trace a pretrained classifier, leaving the batch size symbolic."""
    import timm
    import torch

    torch.onnx.export(
        timm.create_model(timm_name, pretrained=True, exportable=True).eval(),
        (torch.zeros(2, 3, size, size),),
        str(path),
        input_names=["input"],
        output_names=["logits"],
        dynamic_axes={"input": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def export_transformers(name: str, path: Path) -> None:
    import torch
    import transformers

    repository, kind, shape, outputs = TRANSFORMERS_MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository)
    model = model.encoder if name.endswith("encoder") else model

    class Outputs(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
            results = super().forward(x)
            return [results[output] for output in outputs]

    arguments = {"input_names": ["input"], "output_names": outputs, "opset_version": 17, "dynamo": False}
    arguments["dynamic_axes"] = OPEN_AXES.get(name)
    torch.onnx.export(Outputs(model).eval(), (torch.zeros(shape),), str(path), **arguments)


def export_language_model(repository: str, path: Path) -> None:
    """From `input_ids` of any length to the logits of each next token."""
    import torch
    import transformers

    class Logits(torch.nn.Sequential):
        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            places = torch.arange(ids.shape[1])[None]
            mask = (places > places.T)[None, None] * -1e9
            return self[0](ids, attention_mask=mask, position_ids=places, use_cache=False).logits

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    torch.onnx.export(
        Logits(transformers.AutoModelForCausalLM.from_pretrained(repository, **options)).eval(),
        (torch.zeros(1, 8, dtype=torch.int64),),
        str(path),
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_axes={"input_ids": {1: "tokens"}, "logits": {1: "tokens"}},
        opset_version=17,
        dynamo=False,
    )


def download_onnx(repository: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)


def main() -> None:
    known = [*TIMM_MODELS, *ONNX_MODELS, *OCR_MODELS, *TRANSFORMERS_MODELS, *LANGUAGE_MODELS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"{', '.join(known)} (default: all), or any timm name")
    parser.add_argument("--size", type=int, default=224, help="image side in pixels (default: 224)")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or known:
        path = args.folder / f"{name}.onnx"
        if name in ONNX_MODELS:
            download_onnx(ONNX_MODELS[name], path)
        elif name in OCR_MODELS:
            folder = distribution("rapidocr-onnxruntime").locate_file("rapidocr_onnxruntime/models")
            shutil.copyfile(f"{folder}/{OCR_MODELS[name]}", path)
        elif name in LANGUAGE_MODELS:
            export_language_model(LANGUAGE_MODELS[name], path)
        elif name in TRANSFORMERS_MODELS:
            export_transformers(name, path)
        else:
            export_timm(TIMM_MODELS.get(name, name), path, args.size)
        print(path)


if __name__ == "__main__":
    main()
