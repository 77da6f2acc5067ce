"""A script that runs a one-node Ray cluster on loopback. It prints the cluster's address, and exits when stdin closes.

`ray.init()` cannot do this. It finds its own address by routing to a public one, and it starts an API server that
queries cloud metadata addresses even with the dashboard and usage statistics off. No public option prevents that, so
this script builds the node from Ray's private classes.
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
    # Despite its name, this setting gives the node a loopback address on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_CONFIG: dict[str, Any] = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,  # Otherwise Ray starts an idle Python process for every CPU.
    "prestart_worker_first_driver": False,
    "worker_niceness": 0,  # At Ray's default of 15, anything else on the machine starves the replicas.
}
# Only large batches of messages pass through the object store. By default Ray would give it 30% of the memory.
_OBJECT_STORE_BYTES = 256 * 2**20


def _start(cpus: int | None) -> str:
    os.environ.update(_ENVIRONMENT)  # Ray reads these on import, and its processes inherit them.
    from ray._private import accelerators, node, parameter, ray_constants
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    if ray_constants.ENABLE_RAY_CLUSTER or not hasattr(node.Node, "start_api_server"):
        raise RuntimeError("this release of Ray cannot be kept to loopback: start a cluster, and give its address")
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    ensure_token_if_auth_enabled()

    nvidia = accelerators.NvidiaGPUAcceleratorManager  # This one asks only the local driver.
    gpus, visible = nvidia.get_current_node_num_accelerators(), nvidia.get_current_process_visible_accelerator_ids()
    parameters = parameter.RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        num_gpus=gpus if visible is None else min(gpus, len(visible)),
        # Other accelerators are declared absent, because Ray would query cloud metadata to describe a TPU.
        resources=dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0),
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        _system_config=dict(_CONFIG),
    )
    return str(node.Node(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True).gcs_address)


def _kill_session(*_: object) -> NoReturn:
    """Kill every process in our session. Replicas have their own process groups, and a frozen one ignores SIGTERM."""
    with suppress(ImportError):  # psutil comes with Ray. Before Ray is imported, nothing has started.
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
    os.killpg(0, signal.SIGKILL)  # This kills us, and any child that the main thread started meanwhile.
    raise AssertionError


def _watch_stdin() -> None:
    while os.read(0, 1):  # The pipe closes however the parent process ends.
        pass
    _kill_session()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int)
    cpus = parser.parse_args().cpus
    if os.getsid(0) != os.getpid():
        sys.exit("This program ends its whole session, so it must be started in a new one.")
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Other output goes to stderr, so that stdout carries only the address.
    signal.signal(signal.SIGTERM, _kill_session)
    watcher = threading.Thread(target=_watch_stdin)
    watcher.start()
    try:
        print(_start(cpus), file=report, flush=True)
        watcher.join()  # Linux kills Ray's processes when the thread that started them ends, so it stays.
    except Exception:
        traceback.print_exc()
    finally:
        _kill_session()


if __name__ == "__main__":
    main()
