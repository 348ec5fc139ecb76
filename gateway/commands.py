"""What each command does. Heavy imports wait until here, so that `--help` is quick."""

import asyncio
import logging
import shlex
import sys

from gateway.server.sockets import address_of, listen
from gateway.settings import CheckSettings, CpuTritonSettings, DemoSettings, Settings

TRY_THIS = '{"prompt": "1, 2, 3, 4,", "stop": " 8", "stream": true}'


def serve(*each_model: Settings) -> None:
    """Serve the gateway, beside a running Triton."""
    from gateway.server import serving

    with listen(each_model[0].host, each_model[0].port) as listener:
        serving.serve(each_model, listener)


def check(settings: CheckSettings) -> None:
    """Try a live deployment against what the gateway assumes."""
    from gateway.check.report import report

    for told_as_findings in ("gateway.triton.replica", "gateway.triton.fleet"):
        logging.getLogger(told_as_findings).setLevel(logging.ERROR)
    sys.exit(0 if asyncio.run(report(settings)) else 1)


def cpu_triton(settings: CpuTritonSettings) -> None:
    """Run a real Triton on the CPU, serving a small real model as cpu_llm."""
    from gateway.cpu.launch import MODEL, running_cpu_triton

    with running_cpu_triton(settings.hf_model, settings.host, settings.port) as triton:
        flags = ["--triton", triton.address, "--model", MODEL, "--tokenizer", settings.hf_model]
        print(
            f"Triton serves {settings.hf_model} as {MODEL} at {triton.address} (gRPC). "
            f"For a gateway before it:\n\n  triton-gateway serve {shlex.join(flags)}\n",
            flush=True,
        )
        triton.wait()


def demo(settings: DemoSettings) -> None:
    """Run the gateway and a real Triton on the CPU together."""
    from gateway.cpu.launch import MODEL, running_cpu_triton
    from gateway.server import serving

    with (
        listen(settings.host, settings.port) as listener,
        running_cpu_triton(settings.hf_model, "127.0.0.1", 0) as triton,
        triton.interrupting_on_death(),
    ):
        url = f"http://{address_of(listener)}"
        print(
            f"\nTriton:   {triton.address} (gRPC), model {MODEL}\n"
            f"Gateway:  {url} has a playground, and {url}/docs the API\n\n"
            f"  curl -N {url}/generate -d '{TRY_THIS}'\n\nCtrl-C ends both.\n",
            flush=True,
        )
        serving.serve([settings.for_gateway(triton.address, MODEL)], listener)
