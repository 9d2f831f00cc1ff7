"""HTTP to the replicas: two implementations of `gateway.core.http.Transport`.

`native` is a small keep-alive client that calls receivers straight from the socket. `stock` goes
through httpx, at several times the cost, for networks that need a proxy.

In both, `send` never raises: failures come from awaiting the exchange. `close` drops the idle
connections and keeps no more, but lets exchanges finish, so a reload can retire a transport.
"""

from gateway.config.schema import Config
from gateway.core.http import Transport
from gateway.transport.native import NativeTransport
from gateway.transport.target import Tls


def create_transport(config: Config) -> Transport:
    """The transport that the config names."""
    tls = Tls(config.tls)
    if config.transport == "httpx":
        from gateway.transport.stock import StockTransport  # httpx is slow to import.

        return StockTransport(tls, config.limits.max_headers)
    return NativeTransport(tls, config.limits.max_headers)
