"""Runs a generation within its token budgets.

A generation normally reserves its whole `max_tokens`. The default limit is larger than most budgets, though, so samples
that all reserved it would run one at a time. In a run that sets no limit they take shares of the budget instead.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from scaffolding.errors import BudgetExceeded, ConfigError
from scaffolding.runtime.budget import SMALLEST_FINAL_SHARE, SMALLEST_SHARE, Account, Ledger, Reservation, out_of_tokens
from scaffolding.runtime.generation import Generation
from scaffolding.types.sampling import PLAIN_MAX_TOKENS, merged
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Worker, check_supported

# Sends a task to a worker. The flag says that its `max_tokens` is only a share, and so does not finish the turn.
Submit: TypeAlias = Callable[[GenerateTask, bool], Awaitable[None]]


class BudgetedAttempt:
    """One attempt at a generation. `cut_short` says afterwards whether a budget ended it."""

    def __init__(self, ledger: Ledger, accounts: tuple[Account, ...], generation: Generation, submit: Submit) -> None:
        self.cut_short = False
        self._ledger, self._accounts, self._generation, self._submit = ledger, accounts, generation, submit

    async def whole(self) -> None:
        """Reserve `max_tokens` in every enclosing budget, and refund what the generation did not use."""
        task = self._generation.task
        reservation = await self._ledger.reserve(self._accounts, task.sampling.max_tokens, task.path)
        used_up = await self._spend(reservation, task, is_share=False)
        self.cut_short = used_up and reservation.tokens < task.sampling.max_tokens
        if used_up and reservation.tokens < reservation.wanted:  # It ran on the budget's remainder.
            raise out_of_tokens(self._accounts)

    async def in_shares(self, workers: Sequence[Worker]) -> None:
        """Run on a share, and on a larger one each time that it is used up.

        The turn is continued where that is exact, and is otherwise sampled again with the same seed.
        """
        task, deltas = self._generation.task, self._generation.deltas
        limit = _limit(task, workers)
        if _can_continue(task, workers):
            try:
                return await self._in_shares(limit, continues=True)
            except ConfigError:  # Some servers turn out only at the first try to be unable to continue.
                if task.stream or not deltas:
                    raise
                deltas.clear()
        # A stream's reader could not take back the text of a first try.
        return await (self.whole() if task.stream else self._in_shares(limit, continues=False))

    async def _in_shares(self, limit: int, *, continues: bool) -> None:
        generation, ledger = self._generation, self._ledger
        task, deltas = generation.task, generation.deltas
        smallest = SMALLEST_SHARE if continues else SMALLEST_FINAL_SHARE
        reservation = await ledger.reserve_share(self._accounts, limit, task.path, smallest=smallest)
        kept = 0  # the tokens of earlier shares that `task` continues
        while await self._spend(reservation, task, is_share=kept + reservation.tokens < limit):
            written = kept + reservation.tokens
            if written == limit:
                break
            if not kept and reservation.tokens < reservation.wanted:  # It ran on the budget's remainder.
                self.cut_short = True
                raise out_of_tokens(self._accounts)
            kept = written if continues and (task.stream or not _may_end_in_a_stop(generation)) else 0
            try:
                reservation = await ledger.reserve_share(self._accounts, limit - kept, task.path, written, kept)
            except BudgetExceeded:
                self.cut_short = True
                deltas.append(Delta(finish_reason="length"))
                break
            task = generation.continuation() if kept else generation.task
            if not kept:
                deltas.clear()

    async def _spend(self, reservation: Reservation, task: GenerateTask, *, is_share: bool) -> bool:
        """Run `task` on a reservation and settle it. Return whether the turn was cut off at the reservation's end."""
        deltas = self._generation.deltas
        first = len(deltas)
        try:
            if reservation.tokens != task.sampling.max_tokens:
                task = task.model_copy(update={"sampling": merged(task.sampling, {"max_tokens": reservation.tokens})})
            await self._submit(task, is_share)
            if deltas[-1].finish_reason:  # This comes before the refund, which later samples take their shares of.
                self._ledger.record_length(sum(delta.completion_tokens for delta in deltas))
        finally:
            used = sum(delta.completion_tokens for delta in deltas[first:])
            self._ledger.settle(reservation, used)
        return used >= reservation.tokens and deltas[-1].finish_reason == (None if is_share else "length")


def _limit(task: GenerateTask, workers: Sequence[Worker]) -> int:
    """A share is an explicit `max_tokens`, so the worker would not apply its own lower default."""
    if "max_tokens" not in task.sampling.model_fields_set and all(w.capabilities.thinks is False for w in workers):
        return PLAIN_MAX_TOKENS
    return task.sampling.max_tokens


def _can_continue(task: GenerateTask, workers: Sequence[Worker]) -> bool:
    """Half a tool call is not in the text, and most servers cannot put text after token ids."""
    prompt = task.prompt
    if prompt.tools or prompt.token_ids is not None:
        return False
    try:
        for worker in workers:
            check_supported(worker, task.sampling, continues=True, prompt=prompt)
    except ConfigError:
        return False
    return True


def _may_end_in_a_stop(generation: Generation) -> bool:
    """Whether the text ends with the start of a stop string, which the worker of a continuation would not see."""
    text = "".join(delta.text for delta in generation.deltas)
    stops = generation.task.sampling.stop
    return any(text.endswith(stop[:length]) for stop in stops for length in range(1, len(stop)))
