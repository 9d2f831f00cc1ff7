"""What each path does. A module lists its `ROUTES`; `route` runs one for a `call`."""

from gateway.routes import audio, models, operations, tasks, text

ROUTES = (
    *text.ROUTES,
    *tasks.ROUTES,
    *audio.ROUTES,
    *models.ROUTES,
    *operations.ROUTES,
)
