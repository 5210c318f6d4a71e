"""Converts a .pt2 file that the `litert:stock` back end has just written to a .tflite file. It does not import Kiln."""

import sys


def main() -> None:
    import litert_torch
    import torch

    source, target = sys.argv[1:]
    program = torch.export.load(source)
    litert_torch.convert(program.module(), program.example_inputs[0]).export(target)


if __name__ == "__main__":
    main()
