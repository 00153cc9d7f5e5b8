"""gunicorn's settings. The number of workers comes from WEB_CONCURRENCY, or from --workers."""

from typing import Any

preload_app = True  # load the model before the fork, so that the workers share its weights
worker_tmp_dir = "/dev/shm"  # with the next line, this lets the root file system be read-only
control_socket_disable = True


def post_fork(server: Any, worker: Any) -> None:
    """A model starts with a thread for each of the container's cores. Each worker keeps its share of them."""
    from app import model

    model.threads = max(1, model.threads // server.num_workers)
    worker.log.info("Serving %r", model)
