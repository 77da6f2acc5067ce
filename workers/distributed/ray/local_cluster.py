"""A one-node Ray cluster that stays on loopback: a program that prints its address and lives until stdin closes.

`ray.init()` would not do. It finds its address by routing to a public one, and even with the dashboard and usage
statistics off it starts an API server that queries cloud metadata addresses. No public option stops that, so this
file alone builds a node from Ray's private parts.
"""

import argparse
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on any system: the node's address is loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}
_CONFIG: dict[str, Any] = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,  # or an idle Python starts for every CPU
    "prestart_worker_first_driver": False,
    "worker_niceness": 0,  # replicas are the work, and at Ray's 15 anything else on the machine starves them
}
_STORE_BYTES = 256 * 2**20  # only large batches pass through it; Ray would take 30% of the memory


def _start(cpus: int | None) -> str:
    os.environ.update(_ENVIRONMENT)  # Ray reads it on import, and its processes inherit it
    from ray._private import accelerators, node, parameter, ray_constants
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    if ray_constants.ENABLE_RAY_CLUSTER or not hasattr(node.Node, "start_api_server"):
        raise RuntimeError("this release of Ray cannot be kept to loopback: start a cluster, and give its address")
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    ensure_token_if_auth_enabled()

    nvidia = accelerators.NvidiaGPUAcceleratorManager  # asks the local driver
    gpus, visible = nvidia.get_current_node_num_accelerators(), nvidia.get_current_process_visible_accelerator_ids()
    parameters = parameter.RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        num_gpus=gpus if visible is None else min(gpus, len(visible)),
        # Declared as absent, since Ray describes a TPU that it finds from the cloud's metadata.
        resources=dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0),
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        _system_config=dict(_CONFIG),
    )
    return str(node.Node(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True).gcs_address)


def _end(*_: object) -> NoReturn:
    """Kill this process's session. Replicas lead groups of their own, and a frozen one would outlive a polite end."""
    with suppress(ImportError):  # Ray brings psutil; before it is imported, nothing has started
        import psutil  # type: ignore[import-untyped, unused-ignore]

        while True:
            others = []
            for process in psutil.process_iter():
                with suppress(OSError, psutil.Error):
                    ours = process.pid != os.getpid() == os.getsid(process.pid)
                    if ours and process.status() != psutil.STATUS_ZOMBIE:
                        process.kill()
                        others.append(process)
            if not others:
                break
            time.sleep(0.02)
    os.killpg(0, signal.SIGKILL)  # with any child that the main thread has started meanwhile
    raise AssertionError


def _watch() -> None:
    while os.read(0, 1):  # the pipe closes however its owner ends
        pass
    _end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int)
    cpus = parser.parse_args().cpus
    if os.getsid(0) != os.getpid():
        sys.exit("This program ends its whole session, so it must be started in a new one.")
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the address is all that stdout carries
    signal.signal(signal.SIGTERM, _end)
    watcher = threading.Thread(target=_watch)
    watcher.start()
    try:
        print(_start(cpus), file=report, flush=True)
        watcher.join()  # Linux kills Ray's processes when the thread that started them ends
    except Exception:
        traceback.print_exc()
    finally:
        _end()


if __name__ == "__main__":
    main()
