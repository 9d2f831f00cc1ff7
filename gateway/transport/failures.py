"""What both transports say when things go wrong. Clients read it, so it quotes no URL or header."""

import os
import socket
import ssl

from gateway.core.errors import ReplicaError, ReplicaUnreachable


def unreachable(error: BaseException, connect_timeout: float) -> ReplicaUnreachable:
    return ReplicaUnreachable(
        f"Could not connect to the replica: {_reason(error, connect_timeout)}."
    )


def _reason(error: BaseException, connect_timeout: float) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = error.verify_message.rstrip(".")
        return f"its TLS certificate was refused ({problem}); a private CA goes in tls.ca_file"
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed ({error.reason}); check that it serves https"
    if isinstance(error, socket.gaierror):
        return "its host name was not found"
    if isinstance(error, TimeoutError):
        return f"no connection within {connect_timeout:g} s (timeouts.connect)"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    # Libraries wrap the error that tells, and have one for each address that they tried.
    if isinstance(error, BaseExceptionGroup):
        return _reason(error.exceptions[0], connect_timeout)
    if cause := error.__cause__ or error.__context__:
        return _reason(cause, connect_timeout)
    return "the connection was refused or closed"


def closed_early(answer_began: bool) -> ReplicaError:
    when = "before the end of its answer" if answer_began else "without answering"
    return ReplicaError(f"The replica closed the connection {when}.")


def not_http() -> ReplicaError:
    return ReplicaError("The replica's answer is not valid HTTP/1.1.")


def headers_too_large(limit: int) -> ReplicaError:
    return ReplicaError(
        f"The replica sent more than {limit} bytes of headers (limits.max_headers)."
    )


def compressed() -> ReplicaError:
    return ReplicaError(
        "The replica compressed its answer (Content-Encoding or Transfer-Encoding), though the "
        "gateway asked it not to. Turn compression off there, or in the proxy in front of it."
    )
