"""Hard, nested limits on completion tokens, tool calls and time."""

import asyncio
import bisect
import math
from dataclasses import dataclass, field

from pydantic import Field

from scaffolding.errors import BudgetExceeded
from scaffolding.types.base import Value

SMALLEST_SHARE = 512  # in tokens; a generation with a lower limit reserves all of it
SMALLEST_FINAL_SHARE = 1_024  # for a sample that cannot go on afterwards, which wastes a share that is too small


class Budget(Value):
    """The most that a run, or one branch of it, may spend."""

    tokens: int | None = Field(default=None, ge=1)  # completion tokens
    seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    grace: float = Field(default=5.0, ge=0, allow_inf_nan=False)  # seconds more for scoring and grouping
    tool_calls: int | None = Field(default=None, ge=0)


@dataclass(eq=False, slots=True)
class Account:
    """One budget of tokens or of tool calls while it is being spent."""

    limit: int
    spent: int = 0
    reserved: int = 0
    waiting: int = 0  # how many reservations have not been decided

    @property
    def free(self) -> int:
        return self.limit - self.spent - self.reserved


@dataclass(frozen=True, slots=True)
class Limits:
    """All the budgets that enclose one context. Deadlines are on the event loop's clock."""

    accounts: tuple[Account, ...] = ()  # of tokens, outermost first
    deadline: float = math.inf
    scoring_deadline: float = math.inf
    calls: tuple[Account, ...] = ()  # of tool calls

    def within(self, budget: Budget | None) -> "Limits":
        """These limits and one more, whose clock starts now."""
        if budget is None:
            return self
        end = asyncio.get_running_loop().time() + (budget.seconds or math.inf)
        return Limits(
            (*self.accounts, Account(budget.tokens)) if budget.tokens else self.accounts,
            min(self.deadline, end),
            min(self.scoring_deadline, end + budget.grace),
            self.calls if budget.tool_calls is None else (*self.calls, Account(budget.tool_calls)),
        )

    def spend_tool_call(self) -> None:
        for account in self.calls:
            if not account.free:
                raise BudgetExceeded(f"The budget of {account.limit} tool calls is spent: raise it, or lower n.")
        for account in self.calls:
            account.spent += 1


@dataclass(eq=False, slots=True)
class Reservation:
    path: tuple[int, ...]
    accounts: tuple[Account, ...]
    wanted: int  # It waits for refunds until this many tokens are free.
    most: int  # above `wanted` if it takes a share of what is free
    least: int = 1  # Fewer tokens than this would be of no use.
    kept: int = 0  # the tokens that the sample already has, from earlier shares
    tokens: int = 0  # held in every account; less than `wanted` only when a budget has no more to give
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class Ledger:
    """The reservations of one run. Each is taken from all its accounts at once, so nested budgets cannot deadlock."""

    def __init__(self) -> None:
        self._waiting: list[Reservation] = []  # earliest branch first
        self._turns = self._turn_tokens = 0  # of the generations that have finished

    async def reserve(self, accounts: tuple[Account, ...], max_tokens: int, path: tuple[int, ...]) -> Reservation:
        """Wait until a whole sample fits, or until no refund can come. The caller must `settle` what it gets."""
        wanted = min(max_tokens, *(account.limit for account in accounts))
        return await self._wait(Reservation(path, accounts, wanted, most=wanted))

    async def reserve_share(
        self,
        accounts: tuple[Account, ...],
        max_tokens: int,
        path: tuple[int, ...],
        written: int = 0,
        kept: int = 0,
        smallest: int = SMALLEST_SHARE,
    ) -> Reservation:
        """Like `reserve`, but leave room for other samples, and so perhaps get less than `max_tokens`.

        A sample that has `written` tokens without ending, of which it continues `kept`, waits to double its length.
        """
        most = min(max_tokens, *(account.limit for account in accounts))
        wanted = min(max(smallest, 2 * written) - kept, most)
        return await self._wait(Reservation(path, accounts, wanted, most, least=written - kept + 1, kept=kept))

    def record_length(self, tokens: int) -> None:
        """Count a finished turn, so that later samples do not start on shares that are too small for them."""
        self._turns, self._turn_tokens = self._turns + 1, self._turn_tokens + tokens

    async def _wait(self, reservation: Reservation) -> Reservation:
        bisect.insort(self._waiting, reservation, key=lambda waiting: waiting.path)
        for account in reservation.accounts:
            account.waiting += 1
        try:
            if reservation.most > reservation.wanted:
                await asyncio.sleep(0)  # Siblings that were launched with it join the queue, so that it can count them.
            self._grant()
            await reservation.decided.wait()
        except asyncio.CancelledError:
            if not reservation.decided.is_set():
                self._decide(self._waiting.index(reservation), 0)
            self.settle(reservation, 0)
            raise
        if not reservation.tokens:
            raise out_of_tokens(reservation.accounts)
        return reservation

    def settle(self, reservation: Reservation, used: int) -> None:
        for account in reservation.accounts:
            account.reserved -= reservation.tokens
            account.spent += used
        self._grant()

    def _grant(self) -> None:
        blocked: set[Account] = set()  # An earlier branch waits on these, and later ones must not overtake it.
        at = 0
        while at < len(self._waiting):
            reservation = self._waiting[at]
            accounts = reservation.accounts
            if self._turns:  # A share that is smaller than the usual sample would probably be wasted.
                usual = self._turn_tokens // self._turns - reservation.kept
                reservation.wanted = max(reservation.wanted, min(usual, reservation.most))
            blocked.update(a for a in accounts if a.free < reservation.wanted and a.reserved)
            if blocked.isdisjoint(accounts):
                share = min(_share_of(account) for account in accounts)
                tokens = min(max(reservation.wanted, share), reservation.most, *(account.free for account in accounts))
                self._decide(at, tokens if tokens >= reservation.least else 0)
            elif accounts[0] in blocked and accounts[0] is self._waiting[-1].accounts[0]:
                return  # An account covers a contiguous range of paths, so all the rest wait on it too.
            else:
                at += 1

    def _decide(self, at: int, tokens: int) -> None:
        reservation = self._waiting.pop(at)
        reservation.tokens = tokens
        for account in reservation.accounts:
            account.reserved += tokens
            account.waiting -= 1
        reservation.decided.set()


def _share_of(account: Account) -> int:
    """The first sample leaves just enough for eight others to start, and each later one takes an eighth of the rest.

    Equal shares would spend the whole budget without finishing a single sample, if samples are longer than a share.
    """
    if account.reserved or account.waiting == 1:
        return account.free // min(account.waiting, 8)
    return max(account.free // 2, account.free - 8 * SMALLEST_SHARE)


def out_of_tokens(accounts: tuple[Account, ...]) -> BudgetExceeded:
    limit = min(accounts, key=lambda account: account.limit - account.spent).limit
    return BudgetExceeded(f"The budget of {limit} tokens is spent: raise it, or lower n or max_tokens.")
