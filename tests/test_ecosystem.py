"""Converted models under transformers, accelerate, weight averaging and distributed checkpoints."""

import copy
import json

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.hooks import remove_hook_from_module
from layers import Network, assert_same, layers_of, noisy, ranges_of, repeatable, values  # noqa: F401
from safetensors.torch import load_file, save_file
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel

import approx_linear as al
import approx_linear.huggingface
from approx_linear import distributed
from approx_linear.models.sites import products

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:torch.distributed")

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT = {**SMALL, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32}
IDS = torch.arange(48).view(4, 12) * 7 % 32


def vit():
    config = transformers.ViTConfig(**SMALL, num_attention_heads=2, image_size=8, patch_size=4)
    return transformers.ViTForImageClassification(config), {"pixel_values": values(2, 3, 8, 8)}


def llama():
    config = transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config), {"input_ids": IDS}


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_local_experts=3)
    return transformers.MixtralForCausalLM(config), {"input_ids": IDS}


def prepared(model, batch):
    al.convert(model.eval(), noisy(True), attention="drum:k=3")
    return al.calibrate(model, [batch], progress=False)


def settings_of(model):
    found = products(model).items()
    return {name: (m.arithmetic, m.ranges is not None and m.ranges.tolist()) for name, m in found}


@pytest.mark.parametrize("build", [vit, llama, mixtral])
def test_from_pretrained_brings_back_what_was_saved(build, tmp_path):
    model, batch = build()
    prepared(model, batch)
    al.convert(model, {next(iter(products(model))): None})
    model.save_pretrained(tmp_path / "first", max_shard_size="10KB")
    loaded, report = type(model).from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(report.values())
    assert settings_of(loaded) == settings_of(model)
    assert_same(loaded(**batch).logits, model(**batch).logits)

    al.convert(loaded.half().float(), "mitchell").save_pretrained(tmp_path / "second")
    assert settings_of(type(model).from_pretrained(tmp_path / "second")) == settings_of(loaded)
    al.convert(loaded, None).save_pretrained(tmp_path / "float")
    assert "quantization_config" not in json.loads((tmp_path / "float/config.json").read_text())


def test_a_base_model_and_one_with_a_head_load_each_other(tmp_path):
    model = prepared(*llama())
    model.save_pretrained(tmp_path / "whole")
    base = transformers.AutoModel.from_pretrained(tmp_path / "whole")
    assert settings_of(base) == settings_of(model.model)
    base.save_pretrained(tmp_path / "base")
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert settings_of(whole.model) == settings_of(model.model)


def test_a_folder_that_would_load_in_float_is_refused(tmp_path):
    model = prepared(*llama())
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks, such as 'model\.layers\.1"):
        type(model).from_pretrained(tmp_path, num_hidden_layers=1)
    path = tmp_path / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(state | {"approx_packed": state["approx_packed"][:-1]}, path)
    with pytest.raises(ValueError, match="is damaged"):
        type(model).from_pretrained(tmp_path)
    del state["approx_packed"]
    save_file(state, path)
    with pytest.raises(ValueError, match="weights lack"):
        type(model).from_pretrained(tmp_path)


def test_a_trainer_resumes_with_the_ranges_that_it_saved(tmp_path):
    prepared(*llama()).save_pretrained(tmp_path / "start")

    def train(checkpoint):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": IDS[0], "labels": IDS[0]}]
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model

    whole, resumed = train(None), train(tmp_path / "checkpoint-2")
    assert_same(resumed.state_dict(), whole.state_dict())
    start = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    assert not start.lm_head.ranges.equal(whole.lm_head.ranges)


@pytest.mark.parametrize("build", [llama, mixtral])
@pytest.mark.parametrize("converts_first", [False, True])
def test_an_offloaded_model_gives_the_same_bits(build, converts_first):
    model, batch = build()
    expected = prepared(copy.deepcopy(model), batch)
    if converts_first:
        al.convert(model, noisy(True), attention="drum:k=3")
    accelerate.cpu_offload(model.eval(), execution_device=torch.device("cpu"), offload_buffers=True)
    al.freeze(prepared(model, batch))
    assert_same(model(**batch).logits, expected(**batch).logits)
    assert all(layer._approx.weight_codes is None for layer in layers_of(model))

    remove_hook_from_module(model, recurse=True)
    assert_same(al.convert(model, None)(**batch).logits, al.convert(expected, None)(**batch).logits)


def test_from_pretrained_takes_a_device_map(tmp_path):
    model, batch = llama()
    prepared(model, batch).save_pretrained(tmp_path)
    places = dict.fromkeys(("embed_tokens", "rotary_emb", "norm", "layers.0"), "cpu")
    places = {f"model.{name}": to for name, to in (places | {"layers.1": "disk"}).items()}
    loaded = type(model).from_pretrained(
        tmp_path, device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "offloaded"
    )
    assert loaded.model.layers[1].mlp.up_proj.weight.is_meta
    assert_same(loaded(**batch).logits, model(**batch).logits)


def test_calibrate_passes_the_labels_that_a_decoder_reads():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    model = al.convert(transformers.T5ForConditionalGeneration(config), "exact_int8")
    twin, batch = copy.deepcopy(model), {"input_ids": IDS, "labels": IDS.flip(1)}
    al.calibrate(model, [batch], progress=False)
    al.calibrate(twin, [batch], forward=lambda m, batch: m(**batch), progress=False)
    assert_same(ranges_of(model), ranges_of(twin))


@pytest.mark.parametrize("build", [vit, llama])
def test_calibrating_changes_no_key_or_shape(build):
    def layout(model):
        tensors = (*model.state_dict().items(), *model.named_buffers())
        return [(key, tensor.shape, tensor.dtype) for key, tensor in tensors]

    model, batch = build()
    before = layout(al.convert(model, noisy(True), attention="drum:k=3"))
    assert layout(al.calibrate(model, [batch], progress=False)) == before


@pytest.mark.parametrize(
    "average",
    [
        AveragedModel,
        lambda model: AveragedModel(model, use_buffers=True),
        lambda model: ModelEmaV2(model, decay=0.9),
        lambda model: ModelEmaV3(model, decay=0.9),
    ],
)
def test_an_average_that_was_made_before_calibrating_gets_the_ranges(average):
    model, x = Network(multiplier=noisy(True)).eval(), values(3, 2, 4, 4)
    averaged = average(model)
    update = getattr(averaged, "update", None) or averaged.update_parameters
    update(model)
    assert ranges_of(averaged.module) == ranges_of(model)
    al.calibrate(model, [x], progress=False)
    update(model)
    update(model)
    loaded = Network()
    loaded.load_state_dict(averaged.module.state_dict())
    for each in (loaded, averaged.module):
        torch.testing.assert_close(ranges_of(each), ranges_of(model))


@torch.no_grad()
def test_a_frozen_average_follows_its_updates(device):
    model, x = Network(multiplier=noisy(True)).to(device), values(3, 2, 4, 4, device=device)
    averaged = AveragedModel(al.freeze(al.calibrate(model, [x], progress=False)))
    averaged(x)
    for parameter in al.calibrate(model.train(), [2 * x], progress=False).parameters():
        parameter.mul_(1.5)
    averaged.update_parameters(model)
    assert_same(copy.deepcopy(averaged)(x), model.eval()(x))
    assert_same([averaged(x), averaged(x)], [model(x)] * 2)


def test_a_distributed_checkpoint_loads_into_a_model_that_was_never_calibrated(tmp_path):
    (model, batch), (fresh, _) = llama(), llama()
    dcp.save(get_model_state_dict(prepared(model, batch)), checkpoint_id=tmp_path)
    al.convert(fresh.eval(), noisy(False), attention="mitchell", range_momentum=0.125)
    state = get_model_state_dict(fresh)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(fresh, state)
    assert_same(fresh(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("build", [llama, mixtral])
def test_a_matched_state_takes_any_checkpoint_through_wrappers(build, tmp_path):
    (model, batch), (fresh, _) = build(), build()
    al.recover(prepared(model, batch), [batch], progress=False)
    al.convert(model, {"lm_head": None})
    dcp.save({"model": get_model_state_dict(model), "step": {1: 2}}, checkpoint_id=tmp_path)

    al.convert(fresh.eval(), "float_mitchell", accumulator="float:format=bf16")
    layers = fresh.model.layers
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]))
    layers[1] = checkpoint_wrapper(layers[1])
    wrapped = torch.compile(fresh)
    state = {"model": get_model_state_dict(wrapped), "step": {1: 0}}
    distributed.match_checkpoint(state, tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    assert not any(distributed.set_model_state_dict(wrapped, state["model"]))
    layers[0] = layers[0]._orig_mod
    assert_same(fresh(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("wraps_root", [False, True])
def test_sites_and_floats_load_through_a_checkpoint_wrapper(wraps_root):
    (model, batch), (fresh, _) = llama(), llama()
    al.convert(prepared(model, batch), {"*.up_proj": None})
    fresh.model.layers[0] = checkpoint_wrapper(fresh.model.layers[0])
    fresh = al.convert(checkpoint_wrapper(fresh) if wraps_root else fresh, "mitchell").eval()
    fresh.load_state_dict(model.state_dict())
    assert_same(fresh(**batch).logits, model(**batch).logits)


def test_products_that_were_in_float_become_exact_however_the_model_was_built():
    def build():
        return nn.ModuleList(
            [nn.MultiheadAttention(4, 2), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4)]
        )

    saved, loaded = build(), build()
    al.convert(saved[2], "drum")
    loaded[0] = al.ApproxMultiheadAttention(4, 2, multiplier="mitchell")
    for part in loaded[1:]:
        al.convert(part, "mitchell")
    loaded.load_state_dict(build().state_dict())
    assert {layer.multiplier.name for layer in layers_of(loaded)} == {"mitchell"}
    loaded.load_state_dict(saved.state_dict())
    assert [layer.multiplier.name for layer in layers_of(loaded)] == ["exact"] * 7 + ["drum"]
