"""The little that tapping a model needs of MLX and of PyTorch. Neither is imported here."""

import sys
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from mlx_referee.sampling import Floats


class Framework(Protocol):
    module_class: type
    array_class: type

    def is_float(self, array: Any) -> bool: ...

    def to_numpy(self, array: Any) -> Any:
        """Give floats in float32, and integers as they are."""

    def like(self, array: Any, values: Floats) -> Any:
        """Return the values in the type of `array`, and on its device."""

    def weights(self, module: Any) -> Iterator[tuple[str, Any]]: ...


class MlxFramework:
    def __init__(self) -> None:
        self._mx = sys.modules["mlx.core"]
        self.module_class: type = sys.modules["mlx.nn"].Module
        self.array_class: type = self._mx.array

    def is_float(self, array: Any) -> bool:
        return bool(self._mx.issubdtype(array.dtype, self._mx.floating))

    def to_numpy(self, array: Any) -> Any:
        return np.array(array.astype(self._mx.float32) if self.is_float(array) else array)

    def like(self, array: Any, values: Floats) -> Any:
        return self._mx.array(values).astype(array.dtype)

    def weights(self, module: Any) -> Iterator[tuple[str, Any]]:
        yield from sys.modules["mlx.utils"].tree_flatten(module.parameters())


class TorchFramework:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.module_class: type = self._torch.nn.Module
        self.array_class: type = self._torch.Tensor

    def is_float(self, array: Any) -> bool:
        return bool(array.is_floating_point())

    def to_numpy(self, array: Any) -> Any:
        on_the_host = array.detach().cpu()
        return (on_the_host.float() if self.is_float(array) else on_the_host).numpy()

    def like(self, array: Any, values: Floats) -> Any:
        return self._torch.tensor(values).to(device=array.device, dtype=array.dtype)

    def weights(self, module: Any) -> Iterator[tuple[str, Any]]:
        yield from module.state_dict().items()


def loaded_frameworks() -> list[Framework]:
    frameworks: list[Framework] = []
    if sys.modules.get("mlx.nn"):
        frameworks.append(MlxFramework())
    if sys.modules.get("torch"):
        frameworks.append(TorchFramework())
    return frameworks
