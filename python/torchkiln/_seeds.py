"""Seeds for the programs that are given none."""

import hashlib
import itertools
import secrets
import sys

_count = itertools.count()


def draw() -> int:
    """For a program's first call. It comes from PyTorch's generator, so `torch.manual_seed` makes a run repeatable."""
    torch = sys.modules.get("torch")
    return int(torch.randint(2**63 - 1, (), device="cpu")) if torch else secrets.randbits(63)


def spare() -> int:
    """For a file whose runtime cannot draw one. Each differs from the last, and no generator is moved."""
    torch = sys.modules.get("torch")
    if torch is None:
        return secrets.randbits(63)
    digest = hashlib.blake2b(f"{torch.initial_seed()} {next(_count)}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
