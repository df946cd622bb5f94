"""For imports=: breaks rank 1 in the way that $FAULT names."""

import os
import signal

import torch.distributed as dist

from localformer.classification.task import Classification

real_loss = Classification.loss


def loss(task, model, batch):
    if dist.is_initialized() and dist.get_rank() == 1:
        if os.environ["FAULT"] == "raise":
            raise ZeroDivisionError("a bug of the user's")
        os.kill(os.getpid(), signal.SIGKILL)
    return real_loss(task, model, batch)


Classification.loss = loss
