"""``python -m conformance_onnx MODEL.onnx OUT.safetensors``: a model's weights, for --weights."""

import sys
from pathlib import Path

from safetensors.numpy import save

from conformance import Refused
from conformance_onnx._files import read_model


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 2:
            raise Refused("run `python -m conformance_onnx MODEL.onnx OUT.safetensors`.")
        content = save(read_model(Path(arguments[0])).weights)
        with open(arguments[1], "xb") as file:
            file.write(content)
    except (Refused, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
