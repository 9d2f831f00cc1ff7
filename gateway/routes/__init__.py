"""What each path does. A module lists its `ROUTES`; `route` runs one for a `call`."""

from gateway.routes import audio, models, operations, pooling, text, tokens

ROUTES = (
    *text.ROUTES,
    *pooling.ROUTES,
    *tokens.ROUTES,
    *audio.ROUTES,
    *models.ROUTES,
    *operations.ROUTES,
)
