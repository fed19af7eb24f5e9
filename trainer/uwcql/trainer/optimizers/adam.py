"""Torch's fused Adam kernel, with its state in a module's buffers, so that one `state_dict` is a whole checkpoint.

The class `torch.optim.Adam` runs the same kernel, but first imports torch's compiler. That adds 0.7 to 0.8 s to each
`train` and `estimate`, and its updates take 2 to 5% longer (benchmarks/own_parts.py).
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam(nn.Module):
    learning_rate: Tensor  # a tensor, so that a captured update sees it change

    def __init__(self, network: nn.Module, learning_rate: float, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        super().__init__()
        self._betas = betas
        self._weights: list[Tensor] = list(network.parameters())
        self.register_buffer("learning_rate", torch.tensor(learning_rate), persistent=False)
        for name, weight in network.named_parameters():
            key = name.replace(".", "_")
            self.register_buffer(f"{key}_mean", torch.zeros_like(weight))
            self.register_buffer(f"{key}_square", torch.zeros_like(weight))
            self.register_buffer(f"{key}_step", weight.new_zeros(()))

    def minimize(self, loss: Tensor) -> None:
        # The fused kernel walks memory in order, so a transposed gradient would land on the wrong weights.
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self._weights)]
        rate, *state = self.buffers(recurse=False)
        with torch.no_grad():
            adam(
                self._weights, gradients, state[0::3], state[1::3], [], state[2::3],
                fused=True, amsgrad=False, beta1=self._betas[0], beta2=self._betas[1], lr=rate,
                weight_decay=0, eps=1e-8, maximize=False,
            )  # fmt: skip
