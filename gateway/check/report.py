"""Running every check on every replica, and printing the findings."""

import json
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress
from typing import NamedTuple

from gateway.check.client import ReplicaClient
from gateway.check.findings import CHECKS, Outcome
from gateway.config.settings import CheckSettings
from gateway.errors import GatewayError
from gateway.model.discovery import completed
from gateway.tokenizer import Tokenizer
from gateway.triton.client import Undecided
from gateway.triton.fleet import Fleet
from gateway.triton.replica import Replica


class Finding(NamedTuple):
    """The outcome of one check on one replica."""

    replica: str
    name: str
    outcome: Outcome


async def report(settings: CheckSettings) -> bool:
    """Run the checks and print their findings. Returns whether none failed."""
    with suppress(Undecided) if settings.tokenizer else nullcontext():  # The findings then say why.
        settings = completed(settings)
    fleet, findings = Fleet(settings, Tokenizer.load(settings.tokenizer)), []
    async with fleet.connected():
        several = len(fleet.replicas) + len(fleet.unresolved) > 1
        async for finding in _findings(fleet, settings.token_timeout):
            findings.append(finding)
            if not settings.as_json:
                print(_line(finding, several), flush=True)
    ok = all(finding.outcome.status != "fail" for finding in findings)
    if settings.as_json:
        listed = [
            {"replica": r, "name": name, **outcome._asdict()} for r, name, outcome in findings
        ]
        print(json.dumps({"ok": ok, "findings": listed}, indent=2))
    return ok


async def _findings(fleet: Fleet, timeout_s: float) -> AsyncIterator[Finding]:
    for name in sorted(fleet.unresolved):
        yield Finding(name, "ready", Outcome("fail", f"{name} has no address", "Correct --triton."))
    for replica in fleet.replicas:
        async for name, outcome in _outcomes(replica, timeout_s):
            yield Finding(replica.address, name, outcome)


async def _outcomes(replica: Replica, timeout_s: float) -> AsyncIterator[tuple[str, Outcome]]:
    await replica.probed.wait()
    if (dialect := replica.dialect) is None:
        yield "ready", Outcome("fail", "the model cannot be served", replica.operator_hint)
        return
    yield (
        "ready",
        Outcome("pass", f"Triton at {replica.address} serves {dialect.signature.model!r}"),
    )
    yield "dialect", Outcome("pass", f"{dialect.name}, with the tensors of {dialect.release}")
    for check in CHECKS:
        try:
            outcome = await check(ReplicaClient(replica, dialect, timeout_s))
        except GatewayError as error:
            reason = str(error).partition(". ")[0].rstrip(".")
            outcome = Outcome("fail", f"{error.code}: {reason}", "See Triton's log.")
        yield check.__name__, outcome


def _line(finding: Finding, with_replica: bool) -> str:
    status, detail, fix = finding.outcome
    where = f"{finding.replica}  " if with_replica else ""
    return f"{status.upper():<5} {where}{finding.name:<10} {detail}" + (f". {fix}" if fix else "")
