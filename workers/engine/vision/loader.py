"""`find_tower`: decides whether a checkpoint's images run on the engine, before its weights are fetched."""

from pathlib import Path
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers.engine.vision.families import VISION_FAMILIES
from scaffolding.workers.engine.vision.processor import load_processor
from scaffolding.workers.engine.vision.template import shows_images, use_multimodal_template
from scaffolding.workers.engine.vision.tower import VisionTower


def find_tower(
    folder: Path, hf_config: Any, name: str, options: dict[str, Any], dtype: torch.dtype
) -> tuple[VisionTower | None, str | None]:
    """The tower, if the model takes images. If it would but its processor cannot load, None and the error's message.

    That error is kept for the first image, so that text needs no image library. With `options` it is raised at once.
    """
    if hf_config.model_type in VISION_FAMILIES:
        try:
            if processor := load_processor(folder, hf_config, name, options):
                use_multimodal_template(processor.tokenizer, hf_config, folder, name)
                if shows_images(processor.tokenizer, hf_config.image_token_id):
                    return VisionTower(hf_config, processor, options, name, dtype), None
        except ConfigError as error:
            if options:
                raise
            return None, str(error)
    if options:
        raise ConfigError(f"{name} takes no images on the engine: drop image_options.")
    return None, None
