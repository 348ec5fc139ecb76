"""The CLI's commands. Each imports its dependencies only when run, so that `--help` is quick."""

import asyncio
import logging
import shlex
import signal
import sys

from gateway.config.file import ConfigFile, Parse
from gateway.config.settings import (
    CheckSettings,
    CpuTritonSettings,
    DemoSettings,
    InitSettings,
    Settings,
)
from gateway.server.sockets import address_of, listen

log = logging.getLogger(__name__)

VLLM_IMAGE = "nvcr.io/nvidia/tritonserver:26.09-vllm-python-py3"
EXAMPLE_BODY = '{"prompt": "1, 2, 3, 4,", "stop": " 8", "stream": true}'


def serve(*model_settings: Settings, parse: Parse | None = None) -> None:
    """Run the gateway in front of a running Triton server."""
    first, file = model_settings[0], None
    # Only a regular config file can be reloaded, since a pipe cannot be read again.
    if parse and first.config and first.config.is_file():
        file = ConfigFile(first.config, parse)
        file.reload_on_sighup()
    else:
        signal.signal(signal.SIGHUP, lambda *_: log.warning("There is no config file to reload."))

    from gateway.server import serving

    with listen(first.host, first.port) as listener:
        serving.serve(file.settings() if file else model_settings, listener, file)


def init(settings: InitSettings) -> None:
    """Write a model that runs vLLM by token ids into a Triton model repository."""
    from gateway.model_folders import folders_named_in, write_vllm_model

    folder = write_vllm_model(settings).absolute()
    mounts = [f"{folder.parent}:/models", *(f"{p}:{p}:ro" for p in folders_named_in(folder))]
    volumes = " ".join(f"-v {shlex.quote(mount)}" for mount in mounts)
    print(
        f"Wrote {folder}. vLLM's options are in its 1/model.json.\n\n"
        "Start Triton on it, in NVIDIA's vLLM image, and then the gateway:\n\n"
        "  docker run --detach --name triton --restart unless-stopped --gpus all --shm-size 2g \\\n"
        f"    -p 127.0.0.1:8001:8001 -e HF_TOKEN {volumes} \\\n"
        f"    {VLLM_IMAGE} tritonserver --model-repository /models\n"
        "  triton-gateway serve --triton localhost:8001\n\n"
        "`docker logs -f triton` shows vLLM loading, or why it cannot."
    )
    for other in sorted(folder.parent.glob("*/*/model.json")):
        if not other.is_relative_to(folder):
            print(
                f"Triton will load {other.parents[1]} too. Move it away if this model replaces it."
            )


def check(settings: CheckSettings) -> None:
    """Test that a live Triton deployment behaves as the gateway expects."""
    from gateway.check.report import report

    # Silence the warnings about Triton's replicas, which would only repeat the report.
    for logger in ("gateway.triton.replica", "gateway.triton.fleet"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    sys.exit(0 if asyncio.run(report(settings)) else 1)


def cpu_triton(settings: CpuTritonSettings) -> None:
    """Run a real Triton on the CPU, serving a small real model as cpu_llm."""
    from gateway.cpu.launch import MODEL, running_cpu_triton

    with running_cpu_triton(settings.hf_model, settings.host, settings.port) as triton:
        print(
            f"Triton serves {settings.hf_model} as {MODEL} at {triton.address} (gRPC). "
            f"To put a gateway in front of it:\n\n  "
            f"triton-gateway serve --triton {triton.address}\n",
            flush=True,
        )
        triton.wait()


def demo(settings: DemoSettings) -> None:
    """Run the gateway together with a real Triton and a small model on the CPU."""
    from gateway.cpu.launch import MODEL, running_cpu_triton
    from gateway.server import serving

    with (
        listen(settings.host, settings.port) as listener,
        running_cpu_triton(settings.hf_model, "127.0.0.1", 0) as triton,
        triton.interrupting_on_death(),
    ):
        url = f"{settings.scheme}://{address_of(listener)}"
        print(
            f"\nTriton:   {triton.address} (gRPC), model {MODEL}\n"
            f"Gateway:  {url} (playground), {url}/docs (API reference)\n\n"
            f"  curl -N {url}/generate -d '{EXAMPLE_BODY}'\n\nCtrl-C stops both.\n",
            flush=True,
        )
        serving.serve([settings.for_gateway(triton.address, MODEL)], listener)
