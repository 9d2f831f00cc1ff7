"""What each path does. A module lists its `ROUTES`; `route` runs one for a `call`."""

from gateway.routes import audio, models, operations, tasks, text, triton

ROUTES = (
    *text.ROUTES,
    *tasks.ROUTES,
    *audio.ROUTES,
    *models.ROUTES,
    *triton.ROUTES,
    *operations.ROUTES,
)
