"""Whom to trust over TLS."""

import ssl
from functools import cached_property
from pathlib import Path

from gateway.core.errors import ReplicaUnreachable


class Trust:
    def __init__(self, ca_file: Path | None) -> None:
        self._ca_file = ca_file

    @cached_property
    def context(self) -> ssl.SSLContext:
        """Built on first use: the system's certificates are slow to read, and seldom needed."""
        context = ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        if self._ca_file:
            try:
                context.load_verify_locations(self._ca_file)
            except OSError:
                raise ReplicaUnreachable("No certificate can be read from tls.ca_file.") from None
        return context
