"""The built-in methods. Each is a frozen value that takes a prompt or a candidate, so any nests in any."""

from scaffolding.controllers.ab_mcts import ABMCTS
from scaffolding.controllers.adaptive_vote import AdaptiveVote
from scaffolding.controllers.agent import Agent
from scaffolding.controllers.beam_search import BeamSearch
from scaffolding.controllers.best_of_n import BestOfN
from scaffolding.controllers.budget_forcing import BudgetForcing
from scaffolding.controllers.cascade import Cascade
from scaffolding.controllers.deep_conf import DeepConf
from scaffolding.controllers.dvts import DVTS
from scaffolding.controllers.dynasor import Dynasor
from scaffolding.controllers.early_stopping_vote import EarlyStoppingVote
from scaffolding.controllers.majority_vote import MajorityVote
from scaffolding.controllers.mcts import MCTS
from scaffolding.controllers.online_deep_conf import OnlineDeepConf
from scaffolding.controllers.particle_filter import ParticleFilter
from scaffolding.controllers.rebase import Rebase
from scaffolding.controllers.refine import Refine
from scaffolding.controllers.sample import Sample
from scaffolding.controllers.trtllm_adapter import TensorRTLLMController
from scaffolding.controllers.weighted_vote import WeightedVote
from scaffolding.controllers.with_adapters import WithAdapters

__all__ = [
    "ABMCTS",
    "DVTS",
    "MCTS",
    "AdaptiveVote",
    "Agent",
    "BeamSearch",
    "BestOfN",
    "BudgetForcing",
    "Cascade",
    "DeepConf",
    "Dynasor",
    "EarlyStoppingVote",
    "MajorityVote",
    "OnlineDeepConf",
    "ParticleFilter",
    "Rebase",
    "Refine",
    "Sample",
    "TensorRTLLMController",
    "WeightedVote",
    "WithAdapters",
]
