"""What an operator sees: the log, metrics, traces and the admin page."""

from gateway.observe.logs import configure_logging
from gateway.observe.observer import Observer, TracingUnavailable, check_tracing
from gateway.observe.page import admin_page

__all__ = ["Observer", "TracingUnavailable", "admin_page", "check_tracing", "configure_logging"]
