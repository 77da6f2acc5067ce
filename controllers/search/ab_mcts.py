import inspect
import math
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from random import Random
from typing import Literal

from scaffolding.controllers.common.requirements import need_generator, unit_score
from scaffolding.controllers.sample import Sample
from scaffolding.controllers.search.pipeline import Pipeline
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count, check_type
from scaffolding.types.candidate import Candidate, best
from scaffolding.types.prompt import Prompt

_FEEDBACK = "That answer scored {score} out of 1. Look for mistakes in it, then write a better answer in full."


@dataclass
class _Arm:
    """The scores that one choice has led to."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, score: float) -> None:
        self.count, self.total, self.squares = self.count + 1, self.total + score, self.squares + score**2


def _beta(random: Random, arm: _Arm) -> float:
    return random.betavariate(0.5 + arm.total, 0.5 + arm.count - arm.total)


def _gaussian(random: Random, arm: _Arm) -> float:
    """A mean from the normal-inverse-chi-squared posterior, for the prior m = 0, kappa = nu = 1, tau^2 = 0.1."""
    kappa = nu = 1 + arm.count
    scatter = 0.1 + arm.squares - arm.total**2 / kappa  # the posterior's nu * tau^2, simplified for this prior
    variance = scatter / random.gammavariate(nu / 2, 2)  # the divisor is chi-squared
    return random.normalvariate(arm.total / kappa, math.sqrt(variance / kappa))


_PRIORS = {"gaussian": _gaussian, "beta": _beta}


@dataclass(eq=False)
class _Node:
    answer: Candidate | None = None  # None at the root
    parent: "_Node | None" = None
    children: list["_Node"] = field(default_factory=list)
    wider: _Arm = field(default_factory=_Arm)  # the paper's GEN: the scores of its children
    deeper: _Arm = field(default_factory=_Arm)  # the paper's CONT: the scores below its children
    subtree: _Arm = field(default_factory=_Arm)  # its own score and all below it

    def select(self, draw: Callable[[_Arm], float]) -> "_Node":
        node = self
        while node.children and draw(node.wider) <= draw(node.deeper):
            node = max(node.children, key=lambda child: draw(child.subtree))
        return node

    def add(self, answer: Candidate, score: float) -> None:
        self.children.append(child := _Node(answer, self))
        child.subtree.add(score)
        self.wider.add(score)
        node = self
        while node.parent:
            node.subtree.add(score)
            node.parent.deeper.add(score)
            node = node.parent


@dataclass(frozen=True)
class ABMCTS:
    """Adaptive branching tree search, in its variant AB-MCTS-A (Inoue et al., 2025, arXiv:2503.04412).

    `controller` writes `n` whole answers, up to `batch` at once. For each, Thompson sampling chooses between a fresh
    answer and a revision of an earlier one, and among the models in `roles`. The best-scored answer wins. Scores are
    from 0 to 1.

    A revision replies to its parent with `feedback`: a text, in which `{score}` stands for the parent's score, or a
    function of the parent that returns one.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 16
    feedback: str | Callable[[Candidate], str | Awaitable[str]] = _FEEDBACK
    roles: tuple[str, ...] = ("generator",)
    prior: Literal["gaussian", "beta"] = "gaussian"
    batch: int = 5

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)
        check_count("batch", self.batch)
        if not (callable(self.feedback) or (isinstance(self.feedback, str) and self.feedback.strip())):
            raise ConfigError(f"feedback must be a text or a function of a candidate, got {self.feedback!r:.60}")
        if not (isinstance(self.roles, tuple | list) and self.roles and all(isinstance(r, str) for r in self.roles)):
            raise ConfigError(f"roles must list names of roles, such as ('generator', 'large'); got {self.roles!r:.60}")
        object.__setattr__(self, "roles", tuple(self.roles))
        if self.prior not in tuple(_PRIORS):
            raise ConfigError(f"prior must be 'gaussian' or 'beta', got {self.prior!r:.60}")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        if (prompt.prompt if isinstance(prompt, Candidate) else prompt).messages is None:
            raise ConfigError("ABMCTS revises an answer by replying to it, so it needs a chat, not raw text or ids.")
        for role in self.roles:
            need_generator(ctx, self.controller, role=role)
        draw = partial(_PRIORS[self.prior], ctx.random)
        root, models = _Node(), {role: _Arm() for role in self.roles}
        async with Pipeline[tuple[_Node, str]]() as pipeline:
            while True:
                if pipeline.launched < self.n and len(pipeline) < self.batch and not pipeline.out_of_budget:
                    node, role = root.select(draw), max(models, key=lambda role: draw(models[role]))
                    write = partial(self._answer, parent=node.answer, role=role)
                    pipeline.launch((node, role), ctx.run(write, prompt, **ctx.for_scoring))
                elif pipeline:
                    (node, role), answer = await pipeline.oldest()
                    if answer and (score := unit_score(ctx, answer, self)) is not None:
                        node.add(answer, score)
                        models[role].add(score)
                else:
                    return best(pipeline.results())

    async def _answer(
        self, ctx: Context, start: Prompt | Candidate, *, parent: Candidate | None, role: str
    ) -> Candidate:
        question = start.prompt if isinstance(start, Candidate) else start
        if parent:
            reply = parent.reply(await self._feedback_on(ctx, parent))
            start = start.model_copy(update={"prompt": reply}) if isinstance(start, Candidate) else reply
        answer = await ctx.run(self.controller, start, role=role)
        # The reward must judge it as an answer to the question, not to the feedback. This also bounds the context.
        return await ctx.score(answer.model_copy(update={"prompt": question}))

    async def _feedback_on(self, ctx: Context, parent: Candidate) -> str:
        if isinstance(self.feedback, str):
            return self.feedback.replace("{score}", f"{unit_score(ctx, parent, self):.2f}")
        pending = self.feedback(parent)
        text = await pending if inspect.isawaitable(pending) else pending
        check_type("What feedback returns", text, str)
        return text
