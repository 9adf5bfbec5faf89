"""other_exports.py FOLDER NAME...: exports text, audio, detection and segmentation networks with random weights.

Each becomes an .onnx and a .tflite file, where its exporter manages. With no name, it lists those that it knows.
It runs in an environment of its own: pip install torch torchvision transformers onnxscript litert-torch
"""

import sys
from pathlib import Path

import litert_torch
import torch
import transformers
from torchvision import models

SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
DECODER = {**SMALL, "num_key_value_heads": 2, "vocab_size": 16000, "use_cache": False, "pad_token_id": 0}
SPEECH = {**SMALL, "conv_dim": [256] * 7, "num_conv_pos_embeddings": 64}


class Results(torch.nn.Module):
    """Gives the first result of a model as a plain tensor, or its first two."""

    def __init__(self, model, count=1):
        super().__init__()
        self.model, self.count = model, count

    def forward(self, *inputs):
        results = self.model(*inputs)
        results = results.values() if isinstance(results, dict) else results
        return tuple(results)[: self.count]


class Detector(torch.nn.Module):
    """Up to its boxes and scores, since neither exporter takes torchvision's selection of them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return tuple(self.model.head(list(self.model.backbone(image).values())).values())


def configured(kind, head="AutoModel", count=1, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return Results(getattr(transformers, head).from_config(config), count)


def text(kind, tokens, head="AutoModel", masked=True, **settings):
    words = torch.randint(5, 1000, (1, tokens))
    return lambda: (configured(kind, head, **settings), (words, torch.ones_like(words))[: 1 + masked])


def fed(kind, shape, head="AutoModel", count=1, **settings):
    return lambda: (configured(kind, head, count, **settings), (torch.rand(*shape),))


def vision(wrap, name, side):
    return lambda: (wrap(models.get_model(name, weights_backbone=None)), (torch.rand(1, 3, side, side),))


LANGUAGE, SEGMENTS, BOXES = "AutoModelForCausalLM", "AutoModelForSemanticSegmentation", "AutoModelForObjectDetection"
DEPTHS = "AutoModelForDepthEstimation"
DENSE = {"backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [32, 64, 128, 256]}
NETWORKS = {
    "albert": text("albert", 96, **SMALL),
    "convbert": text("convbert", 128, embedding_size=256, **SMALL),
    "deberta": text("deberta-v2", 96, vocab_size=30000, relative_attention=True, position_buckets=256, **SMALL),
    "distilbert": text("distilbert", 64, n_layers=3),
    "electra": text("electra", 200, num_hidden_layers=6),
    "ernie": text("ernie", 144, vocab_size=18000, **SMALL),
    "funnel": text("funnel", 96, "AutoModelForMaskedLM", d_model=256, n_head=4, d_inner=1024, block_sizes=[2, 2]),
    "mobilebert": text("mobilebert", 128, num_hidden_layers=8),
    "modernbert": text("modernbert", 160, **SMALL),
    "mpnet": text("mpnet", 80, **SMALL),
    "roformer": text("roformer", 256, **SMALL),
    "squeezebert": text("squeezebert", 100, embedding_size=256, **SMALL),
    "t5_encoder": text("t5", 128, "AutoModelForTextEncoding", num_layers=4),
    "bloom": text(
        "bloom", 72, LANGUAGE, False, hidden_size=384, n_layer=4, n_head=6, vocab_size=16000, use_cache=False
    ),
    "gemma": text("gemma", 48, LANGUAGE, False, head_dim=64, **DECODER),
    "gpt2": text("gpt2", 64, LANGUAGE, False, n_embd=384, n_layer=4, n_head=6, vocab_size=16000, use_cache=False),
    "gpt_neox": text("gpt_neox", 96, LANGUAGE, False, **DECODER),
    "olmo2": text("olmo2", 56, LANGUAGE, False, **DECODER),
    "opt": text("opt", 112, LANGUAGE, False, ffn_dim=1024, word_embed_proj_dim=256, **DECODER),
    "phi": text("phi", 32, LANGUAGE, False, **DECODER),
    "qwen3": text("qwen3", 80, LANGUAGE, False, head_dim=64, **DECODER),
    "stablelm": text("stablelm", 40, LANGUAGE, False, **DECODER),
    "ast": fed("audio-spectrogram-transformer", (1, 256, 128), max_length=256, **SMALL),
    "data2vec_audio": fed("data2vec-audio", (1, 20000), **SMALL, conv_dim=[256] * 7),
    "hubert": fed("hubert", (1, 24000), **SPEECH),
    "sew": fed("sew", (1, 28000), **SMALL),
    "wav2vec2": fed("wav2vec2", (1, 32000), **SPEECH),
    "wav2vec2_bert": fed("wav2vec2-bert", (1, 150, 160), **SMALL),
    "wav2vec2_conformer": fed("wav2vec2-conformer", (1, 18000), **SPEECH),
    "wavlm": fed("wavlm", (1, 16000), **SPEECH),
    "segformer": fed("segformer", (1, 3, 256, 256), SEGMENTS, num_labels=19),
    "beit_segments": fed("beit", (1, 3, 224, 224), SEGMENTS, out_indices=[1, 2, 3, 4], num_labels=21, **SMALL),
    "mobilevit_segments": fed("mobilevitv2", (1, 3, 256, 256), SEGMENTS, num_labels=21, width_multiplier=0.5),
    "mobilenet_segments": fed("mobilenet_v2", (1, 3, 257, 257), SEGMENTS, num_labels=21, output_stride=16),
    "yolos": fed("yolos", (1, 3, 256, 320), BOXES, 2, **SMALL),
    "depth_anything": fed("depth_anything", (1, 3, 154, 154), DEPTHS),
    "dpt": fed("dpt", (1, 3, 192, 192), DEPTHS, image_size=192, fusion_hidden_size=64, **DENSE, **SMALL),
    "glpn": fed("glpn", (1, 3, 224, 224), DEPTHS),
    "upernet": fed("upernet", (1, 3, 192, 192), SEGMENTS, hidden_size=64, use_auxiliary_head=False),
    "deeplabv3": vision(Results, "deeplabv3_mobilenet_v3_large", 256),
    "fcn": vision(Results, "fcn_resnet50", 128),
    "fcos": vision(Detector, "fcos_resnet50_fpn", 192),
    "retinanet": vision(Detector, "retinanet_resnet50_fpn", 160),
    "ssd": vision(Detector, "ssd300_vgg16", 300),
    "ssdlite": vision(Detector, "ssdlite320_mobilenet_v3_large", 320),
}


def to_onnx(model, inputs, path):
    torch.onnx.export(model, inputs, path.with_suffix(".onnx"), external_data=False, verbose=False)


def to_tflite(model, inputs, path):
    narrow = tuple(each.int() if each.dtype == torch.int64 else each for each in inputs)
    litert_torch.convert(model, narrow).export(str(path.with_suffix(".tflite")))


def export(name, folder):
    model, inputs = NETWORKS[name]()
    for weights in model.parameters():  # an exporter would drop a bias of zeros and a scale of ones
        weights.requires_grad_(False).add_(torch.randn_like(weights) / 100)
    for exporter in (to_onnx, to_tflite):
        try:
            exporter(model.eval(), inputs, folder / name)
        except Exception as error:
            print("could not export", name, exporter.__name__, type(error).__name__, flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(" ".join(NETWORKS))
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:]:
        export(each, Path(sys.argv[1]))
