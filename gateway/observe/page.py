"""The admin page: a shell without data, so it may be served without a key."""

import base64
import hashlib
import re
from importlib.resources import files


def admin_page() -> tuple[bytes, dict[str, str]]:
    """The HTML and its headers."""
    # Read as text, which mends CRLF as a browser does before it checks the hashes.
    html = files("gateway.observe").joinpath("admin.html").read_text("utf-8")
    policy = (
        "default-src 'none'",
        f"script-src {_hashes(html, 'script')}",
        f"style-src {_hashes(html, 'style')}",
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


def _hashes(html: str, tag: str) -> str:
    blocks = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", html, re.DOTALL)
    digests = (hashlib.sha256(block.encode()).digest() for block in blocks)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
