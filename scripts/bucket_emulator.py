"""gcp-storage-emulator on loopback, with one header added that TensorStore needs and that it leaves out."""

import contextlib
import signal
from typing import Any

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

plain_download = objects.download


def download(request: Any, response: Any, storage: Any, *rest: Any, **options: Any) -> None:
    with contextlib.suppress(NotFound):
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]
    plain_download(request, response, storage, *rest, **options)


objects.download = download
for _, handlers in server.HANDLERS:
    handlers.update({method: download for method, handler in handlers.items() if handler is plain_download})
server.create_server("127.0.0.1", 9023, in_memory=True, default_bucket="bucket").start()
signal.pause()
