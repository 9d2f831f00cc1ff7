"""Makes an answer meet its request's demands: a forced call, a strict tool or an output schema.

`demands` reads them from the request, and checks text against them. `steering` plans the answer
as a series of steps, each one request to the replica, and sorts each step's events into
those that may go out and those that must wait. Nothing here does I/O.
"""

from gateway.chat.guiding.demands import GUIDE_FIELDS, Demands, UnmetDemand, demands_of
from gateway.chat.guiding.steering import Steering, Step

__all__ = ["GUIDE_FIELDS", "Demands", "Steering", "Step", "UnmetDemand", "demands_of"]
