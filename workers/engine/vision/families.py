"""The families whose images run on the engine, and what is particular to each."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from scaffolding.workers.engine.scheduler.radix_cache import Ints


class VisionFamily:
    """The language model must attend causally to an image, and take its embeddings only at the first layer."""

    text_model: str  # the attribute of transformers' base model that holds the language model

    def max_patches(self, hf_config: Any, settings: Mapping[str, Any]) -> int:
        """The most patches that the tower gets for one image, given the image processor's settings."""
        raise NotImplementedError

    def rope_axes(self, hf_config: Any) -> tuple[int, ...] | None:
        """`VisionConfig.rope_axes`."""
        return None

    def rope_grid(self, hf_config: Any, pixels: Mapping[str, Any]) -> Ints | None:
        """With M-RoPE, the time, row and column [N, 3] of each token of an image, from the processor's output."""
        return None


class Idefics3(VisionFamily):
    """SmolVLM and Idefics3 cut an image into square tiles, and add a scaled-down copy as one more."""

    text_model = "text_model"

    def max_patches(self, hf_config: Any, settings: Mapping[str, Any]) -> int:
        edge, tile = settings["size"]["longest_edge"], settings["max_image_size"]["longest_edge"]
        tiles = math.ceil(edge / tile) ** 2 + 1 if settings["do_image_splitting"] else 1
        return int(tiles * (tile // hf_config.vision_config.patch_size) ** 2)


class Qwen35(VisionFamily):
    text_model = "language_model"

    def max_patches(self, hf_config: Any, settings: Mapping[str, Any]) -> int:
        pixels = settings.get("max_pixels") or settings["size"]["longest_edge"]  # despite its name, this is an area
        return int(pixels // hf_config.vision_config.patch_size**2)

    def rope_axes(self, hf_config: Any) -> tuple[int, ...]:
        """The axes take turns (interleaved M-RoPE), and time gets the frequencies that are left over."""
        text = hf_config.text_config
        sections = text.rope_parameters.get("mrope_section", (11, 11, 10))
        return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(text.head_dim // 2))

    def rope_grid(self, hf_config: Any, pixels: Mapping[str, Any]) -> Ints:
        frames, rows, columns = pixels["image_grid_thw"][0].tolist()
        merge = hf_config.vision_config.spatial_merge_size
        return np.indices((frames, rows // merge, columns // merge), np.int32).reshape(3, -1).T


VISION_FAMILIES: dict[str, VisionFamily] = {"idefics3": Idefics3(), "qwen3_5": Qwen35(), "qwen3_5_moe": Qwen35()}
