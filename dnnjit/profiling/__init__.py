"""Where the time goes: each kernel's time and rate, and the device's measured peaks."""
