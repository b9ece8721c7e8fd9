"""What this machine has to train on."""

import os

import torch

from dwindle.torch_compat import cpu_has_bfloat16


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Where that is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def devices() -> list[torch.device]:
    """Every accelerator of this machine, or else its CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    return [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]


def use(device: torch.device) -> torch.device:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
        torch.backends.cudnn.benchmark = True
    return device


def only_gpu(index: int) -> dict[str, str]:
    """The environment in which a new process sees just one of the GPUs that this one sees."""
    names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]  # ROCm prefers its own.
    visible = next(filter(None, map(os.environ.get, names)), None)
    return dict.fromkeys(names, visible.split(",")[index] if visible else str(index))
