"""Every slice starts from the step's buffers, and slice 0's are kept, as DDP keeps rank 0's.

Otherwise a slice would depend on which slices the same process had computed before it.
"""

import warnings
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from onward.errors import OnwardWarning


class Buffers:
    """A copy of the modules' buffers as they are now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        owners = dict.fromkeys(owner for module in modules for owner in module.modules())
        self._copies = [
            (owner, name, buffer, buffer._version, buffer.detach().clone())
            for owner in owners
            for name, buffer in owner._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]

    def put_back(self) -> None:
        for owner, name, buffer, _, copy in self._copies:
            owner._buffers[name] = buffer
            # Through .data, so that a graph kept for a later pass does not see a changed version.
            buffer.data.resize_as_(copy).copy_(copy)

    def warn_of_changes(self) -> None:
        for owner, name, buffer, version, copy in self._copies:
            if not isinstance(owner, _NormBase) and _differs(owner._buffers[name], buffer, version, copy):
                warnings.warn(
                    f"The buffer {type(owner).__name__}.{name} changes inside a slice, and only the first "
                    "slice's change is kept. To count every slice, update it after the slices.",
                    OnwardWarning,
                    stacklevel=1,
                )


def _differs(now: Tensor | None, buffer: Tensor, version: int, copy: Tensor) -> bool:
    if now is not buffer or now._version != version:
        return True
    # A change through .data leaves the version alone. On a GPU, looking for it would cost a sync.
    return now.is_cpu and not now.equal(copy)
