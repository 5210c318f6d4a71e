"""Converts model.onnx in the working folder, and runs it for the `tensorflow` back end. It does not import Kiln.

Arrays come on standard input and go on standard output, each as a length and then the bytes of a .npy file.
"""

import io
import os
import sys


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the converter prints freely

    import numpy as np
    import onnx
    import onnx2tf
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
    tf.config.threading.set_inter_op_parallelism_threads(1)
    graph = onnx.load("model.onnx", load_external_data=False).graph
    model = onnx2tf.convert(
        "model.onnx",
        output_folder_path="saved",
        keep_shape_absolutely_input_names=[port.name for port in graph.input],
        tflite_backend="tf_converter",
        disable_model_save=True,
        not_use_onnxsim=True,
        non_verbose=True,
    )
    run = tf.function(lambda *inputs: tf.nest.flatten(model(list(inputs))))
    shapes = [[size.dim_value for size in port.type.tensor_type.shape.dim] for port in graph.output]

    def read() -> bytes:
        return sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8), "little"))

    while all(parts := [read() for _ in graph.input]):
        for result, shape in zip(run(*(np.load(io.BytesIO(part)) for part in parts)), shapes, strict=True):
            array = result.numpy()
            # The converter leaves images channels-last.
            np.save(content := io.BytesIO(), array if list(array.shape) == shape else np.moveaxis(array, -1, 1))
            replies.write(content.tell().to_bytes(8, "little") + content.getvalue())
        replies.flush()


if __name__ == "__main__":
    main()
