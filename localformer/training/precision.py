"""Mixed precision."""

import torch

from localformer.errors import UserError
from localformer.training.cpu_bf16 import cpu_has_bf16, emulate_bf16


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        cuda = device.type == "cuda"
        has_bf16 = not cuda or torch.cuda.is_bf16_supported(including_emulation=False)
        if name == "bf16" and not has_bf16:
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp16.")
        if name == "auto":
            name = "fp32" if not cuda else "bf16" if has_bf16 else "fp16"
        if name == "bf16" and device.type == "cpu" and not cpu_has_bf16():
            emulate_bf16()
        if cuda:
            torch.backends.cudnn.benchmark = True
            # TF32 keeps 10 bits of a float's 23. Left alone, convolutions use it and matrix products do not.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = name != "fp32"
        self.name, self.device = name, device

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.name != "fp32")

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "fp16")
