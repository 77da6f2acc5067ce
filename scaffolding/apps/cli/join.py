"""`scaffolding join`: serves this machine's workers to a fleet through an MQTT broker, until SIGTERM."""

import argparse
import asyncio
import math
import signal
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, TextIO

from scaffolding.apps import options
from scaffolding.apps.cli import process
from scaffolding.apps.terminal import counted, printable, say, write
from scaffolding.apps.worker_flags import Models, connect_models
from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError
from scaffolding.rewards import FunctionReward
from scaffolding.scaffold import Scaffold
from scaffolding.worker import Worker
from scaffolding.workers.distributed.mqtt.address import BrokerAddress, parse_address
from scaffolding.workers.specs import scheme_of

if TYPE_CHECKING:
    from scaffolding.workers.distributed.mqtt.member import Member

SUMMARY = "Lend this machine's model to a fleet, through an MQTT broker."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="BROKER_URL", help="mqtt://HOST[:PORT]/FLEET, or mqtts:// for TLS")
    add = parser.add_argument_group("models").add_argument
    add("--worker", action="append", default=[], metavar="SPEC", help="a generator, as for ask; repeat for more")
    add("--reward", metavar="SPEC", help="a reward, as for ask, beside the generator or instead of one")
    add("--name", help="what the fleet calls the model of --worker, or without one of --reward (default: its own name)")
    add("--model", metavar="NAME", help="which model of a --worker URL (default: the one that it serves)")
    add("--reward-model", metavar="NAME", help="the same for a --reward URL")
    add("--profile", metavar="NAME", help="the kind of server at a --worker URL (default: detected)")
    options.add_loading_flags(add, adapters=options.EACH_ADAPTER)
    parser.add_argument(
        "--drain-seconds",
        type=float,
        default=30.0,
        metavar="S",
        help="how long tasks may go on after SIGTERM (default: %(default)s)",
    )


def run(args: argparse.Namespace, out: TextIO) -> None:
    address = parse_address(args.url)
    _check(args)
    from scaffolding.workers.distributed.mqtt.member import Member  # This import needs the `mqtt` extra.

    async def serve(models: Models) -> None:
        generators, rewards = models.generators, _rewards(models)
        members = [Member(address, worker, reward=False, model=args.name) for worker in generators]
        members += [Member(address, worker, reward=True, model=None if generators else args.name) for worker in rewards]
        await members[0].check_broker()  # A wrong broker should fail now, since weights may take minutes to load.
        # A scaffold starts its workers together. A generator that started first would size its KV cache before the
        # reward model had taken its memory. It also gives each the key of its role.
        async with Scaffold(generators or Worker(), rewards or None):
            models.check()
            await _serve_until_sigterm(address, members, args.drain_seconds, out)

    process.run_interruptibly(serve(connect_models(args.worker, args.reward, vars(args))))
    process.abandon_threads(0)


def _check(args: argparse.Namespace) -> None:
    if not args.worker and (args.reward or "judge").lower() == "judge":
        raise ConfigError("Give the model to serve: --worker SPEC, --reward SPEC, or both.")
    specs = (*args.worker, (args.reward or "").lower().removeprefix("judge:"))
    if any((scheme_of(spec) or "").lower() in ("mqtt", "mqtts") for spec in specs):
        raise ConfigError("A member cannot serve a fleet, or tasks could go round for ever: give it a model.")
    if args.name is not None and not (0 < len(args.name) <= 200 and args.name.isprintable()):
        raise ConfigError("--name must be 1 to 200 printable characters.")
    if not 0 <= args.drain_seconds < math.inf:
        raise ConfigError(f"--drain-seconds must be 0 or more, got {args.drain_seconds}")


def _rewards(models: Models) -> list[Worker]:
    reward = models.reward
    if reward is None:
        return []
    if isinstance(reward, Worker):
        return [reward]
    return [FunctionReward(reward)] if callable(reward) else list(reward)


async def _serve_until_sigterm(
    address: BrokerAddress, members: list["Member"], drain_seconds: float, out: TextIO
) -> None:
    async with AsyncExitStack() as stack:
        for member in members:
            await stack.enter_async_context(member)
        waits: list[asyncio.Future[Any]] = [_on_sigterm(), *(asyncio.create_task(each.failure()) for each in members)]
        stack.push_async_callback(cancel_and_wait, waits)
        names = " and ".join(dict.fromkeys(member.model for member in members))
        write(out, printable(f"Joined {address.name} with {names}\n"))
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in done:
            each.result()

        draining = asyncio.gather(*(member.drain() for member in members))
        await asyncio.sleep(0)  # Let the drains begin, so that no task is accepted after the count below.
        say(f"Draining {counted(sum(member.running for member in members), 'task')}.")
        with suppress(TimeoutError):
            await asyncio.wait_for(draining, drain_seconds)


def _on_sigterm() -> asyncio.Future[None]:
    """Return a future that the first SIGTERM completes.

    A second SIGTERM gets the default action, which ends the process even if a model is blocking the event loop.
    """
    loop = asyncio.get_running_loop()
    terminated: asyncio.Future[None] = loop.create_future()

    def handle(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not loop.is_closed():
            loop.call_soon_threadsafe(lambda: None if terminated.done() else terminated.set_result(None))

    signal.signal(signal.SIGTERM, handle)
    return terminated
