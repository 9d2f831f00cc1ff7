"""What a request's `Cache-Control` header allows."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheControl:
    read: bool = True  # Whether a stored answer, or one under way, will do.
    store: bool = True

    @staticmethod
    def parse(value: bytes | None) -> "CacheControl":
        if not value:
            return USE_CACHE
        directives = {directive.strip() for directive in value.lower().split(b",")}
        if b"no-store" in directives:
            return CacheControl(read=False, store=False)
        return CacheControl(read=not directives & {b"no-cache", b"max-age=0"})


USE_CACHE = CacheControl()
