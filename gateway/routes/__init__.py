"""What each path does. A module lists its `ROUTES`; `endpoint` runs one for a `call`."""

from gateway.routes import models, operations, text

ROUTES = (*text.ROUTES, *models.ROUTES, *operations.ROUTES)
