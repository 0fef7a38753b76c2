"""Importing this makes `save_pretrained` and `from_pretrained` keep a model's conversion.

docs/ecosystem.md describes the files.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import safetensors
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from approx_linear.models.checkpoints import load_into_float
from approx_linear.models.packing import PACKED, pack, unpack
from approx_linear.models.sites import products

__all__: list[str] = []

_METHOD = "approx_linear"


@register_quantization_config(_METHOD)
@dataclass
class _Config(QuantizationConfigMixin):
    """It only names the quantiser. The arithmetic is stored with the weights."""

    quant_method: Any = _METHOD


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """Lets transformers load and place the float weights, and converts the model afterwards."""

    requires_calibration = True

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        self._files = keywords.get("checkpoint_files") or []
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, f"{PACKED}$"}

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """Leaves no mark: transformers would refuse to cast a quantised model, or to compile it."""
        del model.hf_quantizer, model.quantization_method, model.is_quantized
        del model.config.quantization_config
        if (model._tp_size or 1) > 1:
            raise NotImplementedError(
                "approximate products do not support tensor parallelism; load the model without a "
                "tp_plan, and shard it with fully_shard"
            )
        load_into_float(model, _for_class_of(model, _read(self._files)))
        return model

    def is_serializable(self, *_: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _read(paths: list[str]) -> dict[str, Tensor]:
    for path in paths:
        with safetensors.safe_open(path, framework="pt") as file:
            keys = file.keys()
            for key in keys:
                if key.rpartition(".")[2] == PACKED:  # Some models give every key a prefix.
                    state = {PACKED: file.get_tensor(key)}
                    unpack(state)
                    return state
    raise ValueError(
        f"config.json says that the model is approximate, but its weights lack {PACKED!r}; save "
        "it again, or delete quantization_config to load it in float"
    )


def _for_class_of(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """As with weights, a base model and the models that add a head to it load each other's."""
    name = model.base_model_prefix
    was_base = not any(key.startswith(f"{name}.") for key in state)
    if model.base_model is model and not was_base:
        own = (key for key in state if key.startswith(f"{name}."))
        return {key.removeprefix(f"{name}."): state[key] for key in own}
    if model.base_model is not model and was_base:
        inner = {key: f"{name}.{key}" for key in state if _holds(model.base_model, key)}
        state = {inner.get(key, key): tensor for key, tensor in state.items()}
    # What belongs to another head is left out, and transformers has reported that head's weights.
    is_other = model.config.architectures not in (None, [type(model).__name__])
    return {key: tensor for key, tensor in state.items() if not is_other or _holds(model, key)}


def _holds(model: Any, key: str) -> bool:
    return key.partition(".")[0] in model._modules or "." not in key


_save_pretrained = PreTrainedModel.save_pretrained


@functools.wraps(_save_pretrained)
def _save(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """A quantiser takes part in saving only if it loaded the model, but `convert` comes later."""
    if not products(model) or getattr(model, "_hf_peft_config_loaded", False):
        return _save_pretrained(model, *arguments, **keywords)
    call = inspect.signature(_save_pretrained).bind(model, *arguments, **keywords)
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError("the model has another quantiser, and can name only one; dequantize() it")
    if call.arguments.get("distributed_checkpoint"):
        raise ValueError(
            "from_pretrained would load distributed_checkpoint=True in float; leave that out, or "
            "save with torch.distributed.checkpoint"
        )
    state = call.arguments.get("state_dict")
    call.arguments["state_dict"] = state = pack(model.state_dict() if state is None else state)
    try:
        if PACKED in state:
            model.config.quantization_config = _Config()
        return _save_pretrained(*call.args, **call.kwargs)
    finally:
        vars(model.config).pop("quantization_config", None)


PreTrainedModel.save_pretrained = _save  # type: ignore[method-assign,assignment]
