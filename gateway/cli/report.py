"""What was found out about a model, in words for the terminal."""

from typing import Literal

from gateway.core.capabilities import Capabilities
from gateway.models.model import Model
from gateway.runtime import Runtime

Finding = tuple[Literal["ok", "skipped", "warning", "fault"], str]


def model_table(runtime: Runtime) -> str:
    """The table that `serve` prints: each replica, and what was found out about it."""
    rows = [("MODEL", "REPLICA", "ENGINE", "API", "CONTEXT", "CHAT TEMPLATE")]
    for model in runtime.models.values():
        for replica in model.pool.replicas:
            if capabilities := replica.capabilities:
                context = str(model.context_length([capabilities]) or "unknown")
                found = (
                    capabilities.engine,
                    api_names(capabilities),
                    context,
                    _template(model, capabilities),
                )
            else:
                found = ("", "", "", str(replica.status()["last_error"]))
            rows.append((model.name, replica.name, *found))
        rows += [(name, f"adapter of {model.name}", "", "", "", "") for name in model.adapters()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def api_names(capabilities: Capabilities) -> str:
    """A replica's text APIs, for a person to read."""
    return ", ".join(sorted(capabilities.apis)) or "pooling"


def template_source(model: Model) -> str | None:
    """Where the model's chat template came from, if it has one."""
    files, config = model.files, model.config
    if files is None or files.template is None:
        return None
    if config.chat_template:
        return str(config.chat_template)
    served = {
        capabilities.template.source
        for capabilities in model.capabilities()
        if capabilities.template
    }
    if config.tokenizer and files.template.source not in served:
        return config.tokenizer
    return "the server"


def _template(model: Model, capabilities: Capabilities) -> str:
    if model.error:
        return model.error
    if "chat" in capabilities.apis:
        return "applied by the server"
    if model.backend(capabilities, "chat") is None:
        return ""
    source = template_source(model)
    return f"from {source}" if source else "none: chat needs --tokenizer"


def special_markers(model: Model) -> list[str]:
    """The markers of calls and reasoning that a server leaves out of its text by default."""
    if model.prompter is None or model.tokenizer is None:
        return []
    tokenizer, syntax = model.tokenizer, model.prompter.syntax
    special = []
    for marker in syntax.markers:
        ids = tokenizer.encode(marker)
        if tokenizer.decode(ids, skip_special_tokens=True) != tokenizer.decode(ids):
            special.append(marker)
    return special
