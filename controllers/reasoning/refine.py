import re
from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.common.arguments import InnerController, RoleName
from scaffolding.controllers.common.overrides import AUXILIARY, UNCONSTRAINED
from scaffolding.controllers.sample import Sample
from scaffolding.errors import ConfigError, ScaffoldingError
from scaffolding.runtime.branches import result_or_error
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate, is_fragment, response_text
from scaffolding.types.constraints import Count, Validated
from scaffolding.types.prompt import Prompt

_CRITICISE = (
    "Check the answer above step by step, and say what is wrong with it and how to mend it. "
    "If nothing is wrong, end with this line:\nNO ISSUES"
)
_REVISE = "A reviewer wrote this about your answer:\n\n{}\n\nAnswer the question again in full, mending what is wrong."
_CRITIQUE_SAMPLING = AUXILIARY | UNCONSTRAINED
_APPROVAL = re.compile(r"(?:^|[.:!] )[*_ ]{0,4}no issues(?: found)?[*_.! ]{0,5}\Z", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Refine(Validated):
    """Draft, criticise and revise: Self-Refine (Madaan et al., 2023, arXiv:2303.17651).

    `controller` writes the draft and each revision, and the role `critic` writes the critiques. Both see the earlier
    rounds. It ends after `rounds` revisions, or when the critic finds no issue, and returns the last draft that has an
    answer.

    Given a finished candidate, it takes that as the first draft. Given an unfinished one, it starts every draft with
    that candidate's text.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    rounds: Count = 2
    critic: RoleName = "generator"

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        if start.prompt.token_ids is not None:
            raise ConfigError("A critic cannot read a prompt of token ids: give Refine a chat or text.")
        ctx.require(self.critic, **_CRITIQUE_SAMPLING)
        if start.finish_reason == "end":
            drafts, start = [start], Candidate(prompt=start.prompt)
        else:
            drafts = [await ctx.run(self.controller, prompt)]

        chat = start.prompt if start.prompt.messages else Prompt(start.prompt.question)
        for _ in range(self.rounds):
            shown = drafts[-1].model_copy(
                update={"prompt": chat, "text": response_text(drafts[-1]).strip(), "thought_opener": ""}
            )
            request = shown.reply(_CRITICISE)
            critique = await result_or_error(ctx.generate(request, role=self.critic, **_CRITIQUE_SAMPLING))
            if (
                isinstance(critique, ScaffoldingError)
                or not (feedback := critique.final_text.strip())
                or _APPROVAL.search(feedback)
            ):
                break
            chat = shown.reply(_REVISE.format(feedback))
            revision = await result_or_error(ctx.run(self.controller, start.model_copy(update={"prompt": chat})))
            if isinstance(revision, ScaffoldingError):
                break
            # Restore the original prompt, so that a reward or a later reply sees an answer to the question and not to
            # the critique.
            drafts.append(revision.model_copy(update={"prompt": start.prompt}))
        answered = [draft for draft in drafts if draft.answer is not None]
        return (answered or [draft for draft in drafts if not is_fragment(draft)] or drafts)[-1].among(drafts)
