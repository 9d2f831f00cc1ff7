"""What the choice of replica does to users' waits, on simulated GPUs, beside other routers."""
