"""The gateway's own HTTP/1.1 client. On an open connection, a request needs no task or timer."""

import asyncio

from gateway.core.errors import GatewayError
from gateway.core.http import Endpoint, Exchange, HttpRequest, Receiver
from gateway.transport import failures
from gateway.transport.connection import Connection
from gateway.transport.exchange import ReplicaExchange
from gateway.transport.pool import ConnectionPool
from gateway.transport.target import Target
from gateway.transport.tls import Trust


class NativeTransport:
    def __init__(self, trust: Trust, max_headers: int) -> None:
        self._trust = trust
        self._max_headers = max_headers
        self._pool: ConnectionPool[Connection] = ConnectionPool()

    def send(self, endpoint: Endpoint, request: HttpRequest, receiver: Receiver) -> Exchange:
        exchange = ReplicaExchange(receiver)
        try:
            target = self._pool.target(endpoint)
            message = target.encode(request)
        except GatewayError as error:
            exchange.finish(error)
            return exchange
        connection = self._pool.take(endpoint)
        if connection is None:
            self._dial(target, message, exchange)
        else:
            connection.start(message, exchange)
        return exchange

    async def close(self) -> None:
        self._pool.close()
        await asyncio.sleep(0)  # The loop closes sockets on its next turn.

    def _dial(self, target: Target, message: bytes, exchange: ReplicaExchange) -> None:
        exchange.hang_up = asyncio.create_task(self._connect(target, message, exchange)).cancel

    async def _connect(self, target: Target, message: bytes, exchange: ReplicaExchange) -> None:
        endpoint = target.endpoint
        try:
            context = self._trust.context if target.tls else None
            async with asyncio.timeout(endpoint.connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(target, self._pool, self._max_headers, self._dial),
                    endpoint.address or target.host,
                    target.port,
                    ssl=context,
                    server_hostname=target.host if context else None,
                )
        except GatewayError as error:
            exchange.finish(error)
        except Exception as error:
            exchange.finish(failures.unreachable(error, endpoint.connect_timeout))
        else:
            connection.start(message, exchange)
