"""Opens the server's socket, which only this machine can reach unless the server has a key."""

import ipaddress
import socket

from maxmoe.config.sections.host import ServingConfig
from maxmoe.io.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bind(settings: ServingConfig) -> socket.socket:
    """Takes the port before any weight is read. Connections are refused until the server listens on it."""
    host = settings.serve_host
    if not settings.serve_api_key and not is_loopback(host):
        raise InputError(f"serve_host={host} would let other machines in. Set serve_api_key, or M_SERVE_API_KEY.")
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, settings.serve_port))
    except (OSError, TypeError, ValueError) as error:
        bound.close()
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on serve_host={host}, serve_port={settings.serve_port}: {reason}.") from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
