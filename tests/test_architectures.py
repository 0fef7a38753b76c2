"""Architectures of torchvision, timm and transformers: tiny, random, and with no edit."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from toy_models import relative_error

import approx_linear as al


def vision(path, *arguments, shape=(2, 3, 32, 32), **keywords):
    build = pytest.importorskip("torchvision").models
    for name in path.split("."):
        build = getattr(build, name)
    return build(*arguments, **keywords), {"x": torch.randn(shape)}


def timm(name, **keywords):
    model = pytest.importorskip("timm").create_model(name, num_classes=0, **keywords)
    return model, {"x": torch.randn(2, 3, 32, 32)}


def hugging_face(kind, head="AutoModel", inputs=None, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, head).from_config(config)
    return model, {"input_ids": torch.randint(3, 50, (2, 12))} if inputs is None else inputs()


TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def encoder(kind, head="AutoModel", inputs=None, **settings):
    return hugging_face(kind, head, inputs, **{**SIZES, "intermediate_size": 32, **settings})


def decoder(kind, **settings):
    return encoder(kind, "AutoModelForCausalLM", **TOKENS, num_key_value_heads=1, **settings)


def with_decoder_ids(**inputs):
    return {"decoder_input_ids": torch.randint(3, 50, (2, 6)), **inputs}


def pair_of_texts():
    return with_decoder_ids(input_ids=torch.randint(3, 50, (2, 12)))


def two_segments():
    segments = (torch.arange(12) > 5).long().expand(2, -1)
    return {"input_ids": torch.randint(3, 50, (2, 12)), "token_type_ids": segments}


def small_resnet():
    models = pytest.importorskip("torchvision").models
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 16)
    return model, {"x": torch.randn(2, 3, 32, 32)}


def video_resnet():
    video = pytest.importorskip("torchvision").models.video.resnet
    makers = [video.Conv3DSimple, video.Conv2Plus1D, video.Conv3DNoTemporal, video.Conv3DNoTemporal]
    model = video.VideoResNet(video.BasicBlock, makers, [1, 1, 1, 1], video.BasicStem)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 16)
    return model, {"x": torch.randn(1, 3, 4, 16, 16)}


def vision_transformer():
    model, inputs = vision("VisionTransformer", 32, 8, 1, 2, 16, 32)
    model.heads.head.reset_parameters()  # It starts at zero.
    return model, inputs


def multiscale_transformer():
    mvit = pytest.importorskip("timm.models.mvitv2")
    config = mvit.MultiScaleVitCfg(depths=(1, 1), embed_dim=16, stride_q=((1, 1), (2, 2)))
    return mvit.MultiScaleVit(config, 32, num_classes=16), {"x": torch.randn(2, 3, 32, 32)}


def normaliser_free_net():
    nfnet = pytest.importorskip("timm.models.nfnet")
    config = nfnet.NfCfg(depths=(1,), channels=(32,), stem_chs=16, same_padding=True)
    return nfnet.NormFreeNet(config, num_classes=0), {"x": torch.randn(2, 3, 32, 32)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, 2, 1)
        self.up, self.out = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.down(x).relu()
        return self.out(torch.cat([skip, self.up(self.middle(skip).relu())], 1))


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(50, 16), nn.LSTM(16, 16, 2, batch_first=True)

    def forward(self, ids):
        return self.lstm(self.words(ids))[0] @ self.words.weight.T


ONE_BLOCK = {"img_size": 32, "depth": 1}
ONE_STAGE = {"layers": [1], "patch_sizes": [7], "embed_dims": [16], "hidden_sizes": [8]}
ONE_STAGE |= {"mlp_ratios": [1.0]}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SEQUENCES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 1}
SEQUENCES |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
SEQUENCES |= {f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")} | TOKENS
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], **TOKENS}
ARCHITECTURES = {
    "ResNet": small_resnet,
    "ShuffleNet": partial(vision, "ShuffleNetV2", [1, 1, 1], [8, 16, 16, 16, 32]),
    "ViT": vision_transformer,
    "Swin": partial(vision, "SwinTransformer", [4, 4], 8, [2], [2], [4, 4]),
    "video ResNet": video_resnet,
    "video Swin": partial(
        vision, "video.SwinTransformer3d", [2, 4, 4], 8, [2], [2], [2, 2, 2], shape=(1, 3, 4, 8, 8)
    ),
    "U-Net": lambda: (UNet(), {"x": torch.randn(2, 3, 16, 16)}),
    "LSTM": lambda: (WordModel(), {"ids": torch.randint(50, (2, 12))}),
    "Sequencer": partial(timm, "sequencer2d_s", **ONE_STAGE),
    "ConvNeXt": partial(timm, "test_convnext"),
    "NFNet": normaliser_free_net,
    "MViTv2": multiscale_transformer,
    "BEiT": partial(timm, "beit_base_patch16_224", embed_dim=24, init_values=1.0, **ONE_BLOCK),
    "CaiT": partial(timm, "cait_xxs24_224", embed_dim=16, init_values=1.0, **ONE_BLOCK),
    "XCiT": partial(timm, "xcit_nano_12_p16_224", embed_dim=32, **ONE_BLOCK),
    "ConViT": partial(timm, "convit_tiny", embed_dim=8, local_up_to_layer=1, img_size=32, depth=2),
    "Swin V2": partial(
        timm, "swinv2_tiny_window8_256", img_size=32, embed_dim=8, depths=[1], num_heads=[2]
    ),
    "GPT-2": partial(decoder, "gpt2"),
    "Llama": partial(decoder, "llama"),
    "Llama, eager": partial(decoder, "llama", attn_implementation="eager"),
    "Falcon": partial(decoder, "falcon"),
    "Mixtral": partial(decoder, "mixtral", num_local_experts=3),
    "Qwen3-MoE": partial(decoder, "qwen3_moe", num_experts=3, **MIXTURE),
    "GPT-OSS": partial(decoder, "gpt_oss", num_local_experts=3, head_dim=16, **MIXTURE),
    "Mamba": partial(decoder, "mamba", state_size=4),
    "BERT": partial(encoder, "bert", "AutoModelForMaskedLM", **TOKENS),
    "DeBERTa": partial(encoder, "deberta", **RELATIVE),
    "DeBERTa V2": partial(encoder, "deberta-v2", "AutoModelForMaskedLM", legacy=False, **RELATIVE),
    "XLNet": partial(
        hugging_face, "xlnet", inputs=two_segments, d_model=32, n_layer=1, n_head=2, **TOKENS
    ),
    "T5": partial(
        hugging_face,
        "t5",
        inputs=pair_of_texts,
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        **TOKENS,
    ),
    "BART": partial(hugging_face, "bart", inputs=pair_of_texts, **SEQUENCES),
    "Whisper": partial(
        hugging_face,
        "whisper",
        inputs=lambda: with_decoder_ids(input_features=torch.randn(2, 80, 16)),
        max_source_positions=8,
        **SEQUENCES,
    ),
    "Wav2Vec2": partial(
        encoder,
        "wav2vec2",
        inputs=lambda: {"input_values": torch.randn(2, 200)},
        conv_dim=[16, 16],
        conv_stride=[5, 2],
        conv_kernel=[10, 3],
        num_conv_pos_embeddings=4,
    ),
}
COMPILED = ("Mixtral", "XLNet", "DeBERTa V2")


def run(model, inputs):
    return tree_leaves(model(**inputs))[0]


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_no_mac_stays_exact(name, device):
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    model, inputs = model.to(device).eval(), {k: v.to(device) for k, v in inputs.items()}
    expected, macs = run(model, inputs), al.coverage(model, **inputs).exact_macs
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="approx_linear|test_architectures")
        # Rotary angles, where a product gives them, need more than 8 bits.
        al.convert(
            model, "exact_int8", attention="exact_int8", matmul="exact_int16", example=inputs
        )
        report = al.coverage(al.freeze(model), **inputs)
    assert [row for row in report.rows if row.multiplier is None] == []
    assert (report.approximate_macs, report.uncounted) == (macs, ())
    assert 1e-5 < relative_error(run(model, inputs), expected) < 0.06


@pytest.mark.parametrize("name", COMPILED)
@torch.no_grad()
def test_compiled_and_eager_runs_use_the_same_sites(name):
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    al.convert(model.eval(), "mitchell", attention="drum", matmul="exact_int8")
    al.calibrate(model, [inputs], forward=lambda m, batch: m(**batch), progress=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="approx_linear")
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert torch.equal(run(compiled, inputs), run(model, inputs))
