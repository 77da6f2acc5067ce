"""Hard, nested limits on completion tokens, tool calls and time."""

import asyncio
import bisect
import math
from dataclasses import dataclass, field

from pydantic import Field

from scaffolding.errors import BudgetExceeded
from scaffolding.types.base import Value


class Budget(Value):
    """The most that a run, or one branch of it, may spend."""

    tokens: int | None = Field(default=None, ge=1)  # completion tokens
    seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    grace: float = Field(default=5.0, ge=0, allow_inf_nan=False)  # seconds that scoring may go on past `seconds`
    tool_calls: int | None = Field(default=None, ge=0)


@dataclass(eq=False, slots=True)
class Account:
    """One budget of tokens or of tool calls while it is being spent."""

    limit: int
    spent: int = 0
    reserved: int = 0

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
    wanted: int
    tokens: int = 0  # held in every account; less than `wanted` only when a budget has no more to give
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class Ledger:
    """The reservations of one run. Each is taken from all its accounts at once, so nested budgets cannot deadlock."""

    def __init__(self) -> None:
        self._waiting: list[Reservation] = []  # earliest branch first

    async def reserve(self, accounts: tuple[Account, ...], max_tokens: int, path: tuple[int, ...]) -> Reservation:
        """Wait until a whole sample fits, or until no refund can come. The caller must `settle` what it gets."""
        reservation = Reservation(path, accounts, min(max_tokens, *(account.limit for account in accounts)))
        bisect.insort(self._waiting, reservation, key=lambda waiting: waiting.path)
        self._grant()
        try:
            await reservation.decided.wait()
        except asyncio.CancelledError:
            if not reservation.decided.is_set():
                self._waiting.remove(reservation)
            self.settle(reservation, 0)
            raise
        if not reservation.tokens:
            raise out_of_tokens(accounts)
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
            blocked.update(a for a in accounts if a.free < reservation.wanted and a.reserved)
            if blocked.isdisjoint(accounts):
                reservation.tokens = max(0, min(reservation.wanted, *(account.free for account in accounts)))
                for account in accounts:
                    account.reserved += reservation.tokens
                reservation.decided.set()
                del self._waiting[at]
            elif accounts[0] in blocked and accounts[0] is self._waiting[-1].accounts[0]:
                return  # An account covers a contiguous range of paths, so all the rest wait on it too.
            else:
                at += 1


def out_of_tokens(accounts: tuple[Account, ...]) -> BudgetExceeded:
    limit = min(accounts, key=lambda account: account.limit - account.spent).limit
    return BudgetExceeded(f"The budget of {limit} tokens is spent: raise it, or lower n or max_tokens.")
