"""The built-in methods. Each is a frozen value that takes a prompt or a candidate, so any nests in any."""

from scaffolding.controllers.beam_search import BeamSearch
from scaffolding.controllers.best_of_n import BestOfN
from scaffolding.controllers.majority_vote import MajorityVote
from scaffolding.controllers.sample import Sample
from scaffolding.controllers.trtllm_adapter import TensorRTLLMController

__all__ = ["BeamSearch", "BestOfN", "MajorityVote", "Sample", "TensorRTLLMController"]
