"""`serve`: answers OpenAI's clients with the weights that `decode` would use."""

import logging
import os
import socket
import threading
import time
from typing import Any

import jax

from maxmoe.checkpoint.choice import require_checkpoint
from maxmoe.checkpoint.provenance import as_trained
from maxmoe.config.schema import Config
from maxmoe.generation.limits import usable_context
from maxmoe.generation.sampler import Sampler
from maxmoe.generation.server import listening
from maxmoe.generation.server.orders import OrderReader
from maxmoe.generation.server.worker import Worker
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.generation.text import TextCodec
from maxmoe.io import stopping
from maxmoe.io.errors import RunError, require
from maxmoe.parallel.process import hosts, runtime

logger = logging.getLogger(__name__)

# Once a server is stopping and has nothing left to generate, a client has this long to read the rest of its answer.
_SECONDS_TO_READ = 30


def serve(config: Config) -> int:
    """Serves until a signal comes, and returns the exit code. In a job of many hosts, the first one listens."""
    for module in ("starlette", "uvicorn"):
        require(module, "serve", extra="serve")
    runtime.start(config)
    bound = hosts.on_every_host(lambda: listening.bind(config.serving) if jax.process_index() == 0 else None)
    require_checkpoint(config)
    config = as_trained(config)
    codec = TextCodec(config)
    sampler = Sampler(config, tokenizer=codec.tokenizer)
    engine = sampler.engine()
    context = min(usable_context(config), engine.sizes.cache_tokens - 1)
    logger.info("Cache:   %s tokens, in a context of %s", f"{engine.sizes.cache_tokens:,}", f"{context:,}")
    logger.info("Compiling the step for up to %d tokens", engine.sizes.steps[-1])
    engine.warm_up()
    worker = Worker(engine)
    with stopping.deferred() as stop:
        if bound is None:
            worker.run(should_end=lambda: False)
            return 128 + stop.signal_number if stop.signal_number else 0
        from maxmoe.generation.server.app import create_app  # It needs the extra.

        as_chat = config.with_values(use_chat_template=bool(codec.tokenizer.chat_templates))
        reader = OrderReader(sampler, codec, context, stop_ids(as_chat, codec.tokenizer))
        name = config.run.run_name or config.hub.hf_model_path or os.path.basename(config.directory)
        bound.listen()
        logger.info("Serving %s at %s", name, listening.url_of(bound))
        return _run(
            create_app(worker, reader, codec.tokenizer, name, config.serving.serve_api_key), bound, worker, stop
        )


def _run(app: Any, bound: socket.socket, worker: Worker, stop: stopping.Request) -> int:
    """Runs HTTP in a thread, and the engine in this one. One signal lets requests finish, and two do not."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
    thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
    thread.start()
    signal_number = 0
    last_busy = time.monotonic()

    def should_end() -> bool:
        nonlocal signal_number, last_busy
        if stop.signal_number and signal_number:
            return True
        if stop.signal_number:
            logger.info("Stopping once the running requests have ended. Another signal stops at once.")
            signal_number = stop.signal_number
            stop.signal_number = 0
            server.should_exit = True
        if not signal_number or worker.status["running"] or worker.status["waiting"]:
            last_busy = time.monotonic()
        return not thread.is_alive() or time.monotonic() - last_busy > _SECONDS_TO_READ

    try:
        worker.run(should_end)
    finally:
        server.should_exit = server.force_exit = True
    if not signal_number:
        raise RunError("The HTTP server has stopped by itself.")
    return 128 + signal_number
