"""Which slips a port is built with. Those that are not named are left out."""

import os


def slip(name: str) -> bool:
    return name in os.environ.get("PLANTED_SLIPS", "").split()
