"""Receive a compiled model's bytes from a server process, and run them with no compiler.

python examples/ship_server.py | python examples/ship_client.py
"""

import sys

import torch

import torchquilt as tq


def main() -> None:
    received = sys.stdin.buffer.read()
    print(f"received {len(received)} bytes")
    for signature in tq.read_manifest(received)["signatures"]:
        print("signature:", signature["inputs"])

    fast = tq.load(received)  # this runs the server's code, so the server must be trusted
    with torch.no_grad():
        for batch in (1, 8, 8, 8):
            features = torch.randn(batch, 16)
            torch.testing.assert_close(fast(features), fast.original(features))
        print("equal to eager:", fast.stats)
        try:
            fast(torch.randn(3, 16))
        except tq.GuardError as error:
            print(error)


if __name__ == "__main__":
    main()
