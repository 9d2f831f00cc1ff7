"""The admin page: a shell without data, so it may be served without a key."""

import base64
import hashlib
from importlib.resources import files

# They are joined into one module, in this order.
_SCRIPTS = ("common", "plots", "fleet", "requests", "playground", "status")


def admin_page() -> tuple[bytes, dict[str, str]]:
    """The HTML and its headers."""
    style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    html = _read("index.html").replace("</style>", f"{style}</style>")
    html = html.replace("</script>", f"{script}</script>")
    policy = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # The browser itself then refuses to turn any string into markup.
        "require-trusted-types-for 'script'",
    )
    return html.encode(), {
        "content-type": "text/html; charset=utf-8",
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }


def _read(name: str) -> str:
    # As text, which mends CRLF as a browser does before it checks the hashes.
    return files(__name__).joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
