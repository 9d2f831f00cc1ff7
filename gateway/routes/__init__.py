"""What each path does. A module lists its `ROUTES`; `route` runs one for each request."""

from gateway.routes import audio, models, operations, responses, tasks, text, triton

ROUTES = (
    *text.ROUTES,
    *responses.ROUTES,
    *tasks.ROUTES,
    *audio.ROUTES,
    *models.ROUTES,
    *triton.ROUTES,
    *operations.ROUTES,
)
