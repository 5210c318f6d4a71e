"""ExecuTorch with XNNPACK."""

from pathlib import Path
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import exported_program, extra, through_file


def _stock_file(job: Job, train: bool) -> Path:
    from executorch.extension.pybindings import portable_lib

    def write(folder: Path) -> None:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower
        from torch.export.experimental import _export_forward_backward

        with torch.set_grad_enabled(train):
            program = _export_forward_backward(exported_program(job)) if train else exported_program(job)
            # Given a training step, the partitioner freezes the weights and gives wrong gradients.
            lowered = to_edge_transform_and_lower(program, partitioner=[] if train else [XnnpackPartitioner()])
        (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)

    if portable_lib._threadpool_get_thread_count() != job.threads:
        portable_lib._unsafe_reset_threadpool(job.threads)
    return job.kept_files("executorch", ["executorch"], write) / "model.pte"


def _stock(job: Job) -> Runner:
    from executorch.runtime import Runtime

    method = Runtime.get().load_program(_stock_file(job, train=False)).load_method("forward")
    return lambda *tensors: method.execute([tensor.contiguous() for tensor in tensors])


def _stock_training(job: Job) -> Runner:
    # The training extension must come second, or XNNPACK misreads the CPU.
    import executorch.runtime  # noqa: F401
    from executorch.extension import training

    content = _stock_file(job, train=True).read_bytes()
    module = training._load_for_executorch_for_training_from_buffer(content)
    optimizers: list[Any] = []

    def step(*tensors: Any, borrowed: bytes = content) -> Any:
        results = module.forward_backward("forward", tensors)
        if not optimizers:  # the parameters are known only after a call
            optimizers.append(training.get_sgd_optimizer(module.named_parameters(), job.learning_rate, 0, 0, 0, False))
        optimizers[0].step(module.named_gradients())
        return results

    return step


_NEEDS = ("executorch",), extra("executorch")
BACKENDS = [
    Backend("executorch", "Kiln's .pte in ExecuTorch", through_file(".pte"), through_file(".pte", True), *_NEEDS),
    Backend("executorch:stock", "ExecuTorch with its own exporter", _stock, _stock_training, *_NEEDS),
]
