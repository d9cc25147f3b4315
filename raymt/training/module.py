"""A module on a worker: one flat vector of weights, and its own optimiser state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raymt.model.parameters import Layout, unflatten
from raymt.training.optimisers import STEPS, BaseOptimiser

WEIGHTS = "weights"  # the weights' name among a module's vectors

_CPU = torch.device("cpu")


class Module:
    """A module that stays resident on its device. `OffloadedModule` is one that does not.

    It keeps whatever state vectors the optimiser declares. They are allocated at the first update,
    so a frozen module never has any.
    """

    def __init__(
        self, layout: Layout, flat: Tensor, optimiser: BaseOptimiser, device: torch.device
    ) -> None:
        self.layout, self.device = layout, device
        self._optimiser = optimiser
        self._state_sizes = optimiser.state_sizes(layout)
        if reserved := self._state_sizes.keys() & {WEIGHTS, STEPS}:
            raise ValueError(f"An optimiser's state vector cannot be named '{min(reserved)}'.")
        self._vectors: dict[str, Tensor] = {}  # the weights, and the optimiser's state
        self._steps_done = torch.zeros(())  # which moves to the device if it is updated there
        self.set_weights(flat)

    @property
    def flat(self) -> Tensor:
        """The weights on the device, as one fp32 vector of the shape (size_of(layout),)."""
        return self._get(WEIGHTS, self.device)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The weights by name, as views of `flat`."""
        return unflatten(self.flat, self.layout)

    @property
    def is_resident(self) -> bool:
        """Whether the weights are on the device now."""
        return True

    def update(self, gradient: Tensor, rate: float) -> None:
        """Take one optimiser step with a flat gradient and the learning rate `rate`."""
        device = _CPU if self._optimiser.on_host else self.device
        flat, steps_done = self._get(WEIGHTS, device), int(self._steps_done)
        state = {
            name: self._get(name, device) if steps_done else flat.new_zeros(size)
            for name, size in self._state_sizes.items()
        }
        grad = gradient.to(device)
        self._optimiser.update(self.layout, flat, grad, state, steps_done, rate)
        self._steps_done += 1
        for name, vector in {WEIGHTS: flat, **state}.items():
            self._put(name, vector)

    def get_device_state(self) -> dict[str, Tensor]:
        """Return the state vectors and `STEPS` on the device, for an update in place."""
        for name in self._state_sizes.keys() - self._vectors.keys():
            self._vectors[name] = self.flat.new_zeros(self._state_sizes[name])
        self._steps_done = self._steps_done.to(self.device)
        return {name: self._vectors[name] for name in self._state_sizes} | {STEPS: self._steps_done}

    def set_weights(self, flat: Tensor) -> None:
        """Replace the weights, and leave the optimiser's state as it is."""
        self._put(WEIGHTS, flat)
        self.release()

    def state(self) -> dict[str, Tensor]:
        """Return the optimiser's state for a checkpoint. It is empty before the first update."""
        if not self._steps_done:
            return {}
        vectors = {name: self._get(name, _CPU) for name in self._state_sizes}
        return vectors | {STEPS: self._steps_done.to(_CPU, copy=True)}

    def set_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore the optimiser's state from what `state` returned."""
        self._steps_done = torch.tensor(float(state.get(STEPS, 0)))
        if self._steps_done:
            for name in self._state_sizes:
                self._put(name, state[name])

    def prefetch(self, trainable: bool) -> None:
        """Start to fetch an offloaded module for the next step, with its state if `trainable`."""

    def release(self) -> None:
        """Free an offloaded module's memory on the device, until it is next used."""

    def _get(self, name: str, device: torch.device) -> Tensor:
        return self._vectors[name].to(device)

    def _put(self, name: str, vector: Tensor) -> None:
        self._vectors[name] = vector.to(self.device)
