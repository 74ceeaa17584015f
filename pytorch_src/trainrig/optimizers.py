"""Optimizers that torch lacks, and its usual ones without the import of its compiler."""

from collections.abc import Iterable
from inspect import unwrap
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

__all__ = ["SOAP"]

LONGEST_ROTATED_AXIS = 512


class _Eager(torch.optim.Optimizer):
    """PyTorch's methods, without the decorators that hide them from its compiler.

    Those import the compiler, which takes as long as torch itself. No run compiles its optimizer.
    """

    add_param_group = unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = unwrap(torch.optim.Optimizer.load_state_dict)


class Adam(_Eager, torch.optim.Adam):
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))


class AdamW(_Eager, torch.optim.AdamW):
    step = torch.no_grad()(unwrap(torch.optim.AdamW.step))


class SGD(_Eager, torch.optim.SGD):
    step = torch.no_grad()(unwrap(torch.optim.SGD.step))


EAGER: dict[type, type[torch.optim.Optimizer]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}


class SOAP(_Eager):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al. 2024), with weight decay.

    A parameter's last two axes are a matrix, whose gradient is rotated on both sides. The bases
    are renewed every `refresh` steps. Vectors, and axes longer than 512, get plain AdamW.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegativeFloat = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: PositiveFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.0,
        refresh: PositiveInt = 40,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 to below 1, not {betas}.")
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "refresh": refresh}
        super().__init__(params, {"lr": lr, **settings})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # Parameters of one shape are stacked: for small ones, a call costs more than its sums.
            stacks: dict[Any, list[Tensor]] = {}
            for parameter in group["params"]:
                stacks.setdefault((parameter.shape, parameter.dtype), []).append(parameter)
            for stack in stacks.values():
                if any(parameter.grad is not None for parameter in stack):
                    self._update(stack, group)
        return loss

    def _update(self, stack: list[Tensor], group: dict[str, Any]) -> None:
        shape, state, (first, second) = stack[0].shape, self.state[stack[0]], group["betas"]
        gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in stack])
        sides = [
            side for side in (-2, -1) if len(shape) > 1 and 1 < shape[side] <= LONGEST_ROTATED_AXIS
        ]
        if sides:
            gradient = gradient.flatten(0, -3)
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        step = state["step"] = state["step"] + 1
        for side in sides:
            _track_basis(state, gradient, side, second, renew=(step - 1) % group["refresh"] == 0)

        left, right = state.get("basis-2"), state.get("basis-1")
        mean = _rotated(state["mean"].lerp_(gradient, 1 - first), left, right)
        square = state["square"].lerp_(_rotated(gradient, left, right).square(), 1 - second)
        direction = mean / square.div(1 - second**step).sqrt_().add_(group["eps"])
        direction = _rotated(direction, *(q if q is None else q.mT for q in (left, right)))
        for parameter, change in zip(stack, direction.reshape(-1, *shape), strict=True):
            if parameter.grad is not None:
                if group["weight_decay"]:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(change, alpha=-group["lr"] / (1 - first**step))


def _track_basis(
    state: dict[str, Any], gradient: Tensor, side: int, decay: float, renew: bool
) -> None:
    """Update the covariance along one axis of (n, rows, columns) gradients, and its eigenbasis."""
    rows = gradient if side == -2 else gradient.mT
    if f"covariance{side}" not in state:
        state[f"covariance{side}"] = rows.new_zeros(len(rows), rows.shape[1], rows.shape[1])
    covariance = state[f"covariance{side}"].baddbmm_(rows, rows.mT, beta=decay, alpha=1 - decay)
    if not renew:
        return
    # A diverged run must reach the loop's own check of the loss, not fail in here.
    basis = torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0))[1].to(rows.dtype)
    if (old := state.get(f"basis{side}")) is not None:
        # The second moments move to the new basis, as variances of independent parts would.
        shares = (old.mT @ basis).square()
        state["square"] = _rotated(
            state["square"], *((shares, None) if side == -2 else (None, shares))
        )
    state[f"basis{side}"] = basis.contiguous()


def _rotated(matrices: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    matrices = matrices if left is None else left.mT.bmm(matrices)
    return matrices if right is None else matrices.bmm(right)
