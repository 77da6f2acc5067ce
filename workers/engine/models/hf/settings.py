"""Configures a transformers model for use in the engine."""

from typing import Any

from transformers import PreTrainedModel


def for_inference(model: Any) -> Any:
    """Put the model in eval mode, and switch off the extra outputs that a config saved in training may ask for."""
    for config in (module.config for module in model.modules() if isinstance(module, PreTrainedModel)):
        config.return_dict = True
        for name in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(config, name, False):
                setattr(config, name, False)
    if model._can_set_experts_implementation():
        model.set_experts_implementation("grouped_mm")  # this neither copies the experts' weights nor loops over them
    return model.eval().requires_grad_(False)


def skip_checks(model: Any) -> None:
    """Disable two checks that synchronize with the device in every step, and so would rule out CUDA graphs."""
    for module in model.modules():
        # Their frequencies are constant within the context that `inspect_model` allows.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *_: None
