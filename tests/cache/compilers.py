"""A compiler that takes no time, for testing what surrounds one."""

import hashlib
import os
import time
from dataclasses import dataclass


def code(source, nbytes=2000):
    return hashlib.shake_128(source.encode()).digest(nbytes)


@dataclass
class Stub:
    identity: str = "stub 1"
    options: tuple = ()
    nbytes: int = 2000
    seconds: float = 0.0
    journal: str = os.devnull  # gets a line as each compile starts
    runs: int = 0

    def compile(self, source):
        self.runs += 1
        with open(self.journal, "a") as file:
            print(source, file=file)
        time.sleep(self.seconds)
        return code(source, self.nbytes)
