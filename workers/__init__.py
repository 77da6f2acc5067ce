"""The built-in workers. Each is imported on first use, so that nobody loads torch who does not need it."""

from importlib import import_module
from typing import TYPE_CHECKING

from scaffolding.workers.specs import connect

if TYPE_CHECKING:
    from scaffolding.workers.classifier_worker import ClassifierWorker
    from scaffolding.workers.judge_worker import JudgeWorker
    from scaffolding.workers.mcp_tools.source import McpTools
    from scaffolding.workers.mqtt.worker import MqttWorker
    from scaffolding.workers.process_reward_worker import ProcessRewardWorker
    from scaffolding.workers.ray_replicas.worker import RayWorker
    from scaffolding.workers.remote.openai_worker import OpenAIWorker
    from scaffolding.workers.remote.reward_worker import RemoteRewardWorker
    from scaffolding.workers.remote.triton import TritonWorker
    from scaffolding.workers.replay_worker import ReplayWorker
    from scaffolding.workers.torch_worker import TorchWorker
    from scaffolding.workers.transformers_backend.worker import TransformersWorker
    from scaffolding.workers.trtllm_worker import TensorRTLLMWorker

__all__ = [
    "ClassifierWorker",
    "JudgeWorker",
    "McpTools",
    "MqttWorker",
    "OpenAIWorker",
    "ProcessRewardWorker",
    "RayWorker",
    "RemoteRewardWorker",
    "ReplayWorker",
    "TensorRTLLMWorker",
    "TorchWorker",
    "TransformersWorker",
    "TritonWorker",
    "connect",
]

_MODULES = {
    "ClassifierWorker": "classifier_worker",
    "JudgeWorker": "judge_worker",
    "McpTools": "mcp_tools.source",
    "MqttWorker": "mqtt.worker",
    "OpenAIWorker": "remote.openai_worker",
    "ProcessRewardWorker": "process_reward_worker",
    "RayWorker": "ray_replicas.worker",
    "RemoteRewardWorker": "remote.reward_worker",
    "ReplayWorker": "replay_worker",
    "TensorRTLLMWorker": "trtllm_worker",
    "TorchWorker": "torch_worker",
    "TransformersWorker": "transformers_backend.worker",
    "TritonWorker": "remote.triton",
}

if not TYPE_CHECKING:  # type checkers would accept any name once they saw this

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
