"""What each command does. Heavy imports wait until here, so that `--help` is quick."""

import shlex

from gateway.settings import CpuTritonSettings, DemoSettings, Settings
from gateway.sockets import address_of, listen

TRY_THIS = '{"prompt": "1, 2, 3, 4,", "stop": " 8", "stream": true}'


def serve(settings: Settings) -> None:
    """Serve the gateway, beside a running Triton."""
    from gateway import serving

    with listen(settings.host, settings.port) as listener:
        serving.serve(settings, listener)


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
    from gateway import serving
    from gateway.cpu.launch import MODEL, running_cpu_triton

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
        serving.serve(settings.for_gateway(triton.address, MODEL), listener)
