"""Settings of the simulator."""

from dnnjit.runtime.devices.sim import simulation

__all__ = ["simulation"]
