import re
from dataclasses import KW_ONLY, dataclass

from scaffolding.answers.statements import without_reasoning
from scaffolding.controllers.common.arguments import check_role_name
from scaffolding.controllers.common.overrides import ASIDE, UNFORMATTED, attempt
from scaffolding.controllers.sample import Sample
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt

_CRITICISE = (
    "Check the answer above step by step, and say what is wrong with it and how to mend it. "
    "If nothing is wrong, end with this line:\nNO ISSUES"
)
_REVISE = "A reviewer wrote this about your answer:\n\n{}\n\nAnswer the question again in full, mending what is wrong."
_CRITIQUE = ASIDE | UNFORMATTED
_APPROVAL = re.compile(r"(?:^|[.:!] )[*_ ]{0,4}no issues(?: found)?[*_.! ]{0,5}\Z", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Refine:
    """Draft, criticise and revise: Self-Refine (Madaan et al., 2023, arXiv:2303.17651).

    `controller` writes the draft and each revision, and the role `critic` writes the critiques. Both see the earlier
    rounds. It ends after `rounds` revisions, or when the critic finds no issue, and returns the last draft that has an
    answer. A candidate whose turn has ended is the first draft; any other is the opening of every draft.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    rounds: int = 2
    critic: str = "generator"

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("rounds", self.rounds)
        check_role_name("critic", self.critic)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        if start.prompt.token_ids is not None:
            raise ConfigError("A critic cannot read a prompt of token ids: give Refine a chat or text.")
        ctx.require(self.critic, **_CRITIQUE)
        if start.finish_reason == "end":
            drafts, start = [start], Candidate(prompt=start.prompt)
        else:
            drafts = [await ctx.run(self.controller, prompt)]

        chat = start.prompt if start.prompt.messages else Prompt(start.prompt.question)
        for _ in range(self.rounds):
            shown = drafts[-1].model_copy(update={"prompt": chat, "text": _visible(drafts[-1]) or drafts[-1].text})
            critique = await attempt(ctx.generate(shown.reply(_CRITICISE), role=self.critic, **_CRITIQUE))
            if not critique or not (feedback := _visible(critique)) or _APPROVAL.search(feedback):
                break
            chat = shown.reply(_REVISE.format(feedback))
            if not (revision := await attempt(ctx.run(self.controller, start.model_copy(update={"prompt": chat})))):
                break
            # A reward, or a reply, must see it as an answer to the question and not to the critique.
            drafts.append(revision.model_copy(update={"prompt": start.prompt}))
        return ([draft for draft in drafts if draft.answer is not None] or drafts)[-1].among(drafts)


def _visible(candidate: Candidate) -> str:
    return without_reasoning(candidate.text).strip()
