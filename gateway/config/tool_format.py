"""A tool-call format that the operator describes."""

from gateway.config.values import Section


class ToolFormatConfig(Section):
    pass
