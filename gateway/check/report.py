"""Running every check on every replica, and printing the findings."""

import json
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress

from gateway.check.client import ReplicaClient
from gateway.check.findings import CHECKS, Outcome
from gateway.config.settings import CheckSettings
from gateway.errors import GatewayError
from gateway.model.discovery import completed
from gateway.tokenizer import Tokenizer
from gateway.triton.client import Undecided
from gateway.triton.engine_build import EngineBuild
from gateway.triton.fleet import Fleet
from gateway.triton.replica import Replica


async def report(settings: CheckSettings) -> bool:
    """Run the checks and print their findings. Returns whether none failed."""
    # If Triton cannot tell which model to use but --tokenizer is given, run the checks anyway, so
    # that the report explains the problem.
    with suppress(Undecided) if settings.tokenizer else nullcontext():
        settings = completed(settings)
    fleet, findings = Fleet(settings, Tokenizer.load(settings.tokenizer), EngineBuild()), []

    def add(replica: str, name: str, outcome: Outcome) -> None:
        findings.append({"replica": replica, "name": name, **outcome._asdict()})
        if not settings.as_json:
            print(_line(f"{replica}  " if several else "", name, outcome), flush=True)

    async with fleet.connected():
        several = len(fleet.replicas) + len(fleet.unresolved) > 1
        for host in sorted(fleet.unresolved):
            add(host, "ready", Outcome("fail", f"{host} has no address", "Correct --triton."))
        for replica in fleet.replicas:
            async for name, outcome in _outcomes(replica, settings.token_timeout):
                add(replica.address, name, outcome)
    ok = all(finding["status"] != "fail" for finding in findings)
    if settings.as_json:
        print(json.dumps({"ok": ok, "findings": findings}, indent=2))
    return ok


async def _outcomes(replica: Replica, timeout_s: float) -> AsyncIterator[tuple[str, Outcome]]:
    await replica.probed.wait()
    if (dialect := replica.dialect) is None:
        yield "ready", Outcome("fail", "the model cannot be served", replica.operator_hint)
        return
    model = dialect.signature.model
    yield "ready", Outcome("pass", f"Triton at {replica.address} serves {model!r}")
    yield "dialect", Outcome("pass", f"{dialect.name}, with the tensors of {dialect.release}")
    for check in CHECKS:
        if not dialect.generates:
            yield check.__name__, Outcome("skip", "the model has only embeddings")
            continue
        try:
            outcome = await check(ReplicaClient(replica, dialect, timeout_s))
        except GatewayError as error:
            reason = str(error).partition(". ")[0].rstrip(".")
            outcome = Outcome("fail", f"{error.code}: {reason}", "See Triton's log.")
        yield check.__name__, outcome


def _line(where: str, name: str, outcome: Outcome) -> str:
    status, detail, fix = outcome
    return f"{status.upper():<5} {where}{name:<10} {detail}" + (f". {fix}" if fix else "")
