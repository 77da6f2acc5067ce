"""Inference-time compute: controllers decide what to generate and keep, workers run models, a scheduler joins them."""

from scaffolding.budget import Budget
from scaffolding.candidate import Candidate
from scaffolding.context import Context, Controller
from scaffolding.errors import (
    BudgetExceeded,
    ConfigError,
    Overloaded,
    PromptError,
    PromptTooLong,
    ScaffoldClosed,
    ScaffoldingError,
    WorkerError,
    WorkerLost,
    WorkerUnavailable,
)
from scaffolding.images import Image
from scaffolding.prompt import Message, Prompt, ToolCall, ToolSpec
from scaffolding.result import Result
from scaffolding.sampling import Sampling
from scaffolding.scaffold import Scaffold
from scaffolding.stream import Stream
from scaffolding.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.tools import Tool
from scaffolding.trace import Trace, Usage
from scaffolding.worker import Capabilities, Emit, Worker

__all__ = [
    "Budget",
    "BudgetExceeded",
    "Candidate",
    "Capabilities",
    "ConfigError",
    "Context",
    "Controller",
    "Delta",
    "Emit",
    "GenerateTask",
    "Image",
    "Message",
    "Overloaded",
    "Prompt",
    "PromptError",
    "PromptTooLong",
    "Result",
    "Sampling",
    "Scaffold",
    "ScaffoldClosed",
    "ScaffoldingError",
    "Score",
    "ScoreTask",
    "Stream",
    "Tool",
    "ToolCall",
    "ToolSpec",
    "Trace",
    "Usage",
    "Worker",
    "WorkerError",
    "WorkerLost",
    "WorkerUnavailable",
]
