"""Lets `torch.load` open, under `weights_only`, the checkpoints that name `list` or a reference."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tessalloc._support.imports import after_import


def _ignore(*_arguments: object) -> Any:
    return None


class _UntrustedReference(Sequence[Any]):
    """A reference under `weights_only`, where a file must not choose what is unpickled.

    It turns into a `SharedList`, whose module need not be imported until then.
    """

    __getitem__ = __len__ = _ignore

    def __setstate__(self, _state: object) -> None:
        from tessalloc.shared.pack import LostPack
        from tessalloc.shared.shared_list import SharedList

        self.__class__ = SharedList  # type: ignore[assignment]
        self._pack = LostPack()


def _grant(serialization: ModuleType) -> None:
    # From torch 2.6, which made `weights_only` the default and takes globals under other names.
    if hasattr(serialization, "get_unsafe_globals_in_checkpoint"):
        stand_ins = [
            (_UntrustedReference, "tessalloc.shared.shared_list.SharedList"),
            (_ignore, "tessalloc.shared.pack._find"),
            (_ignore, "tessalloc.shared.pack.LostPack"),
        ]
        serialization.add_safe_globals([list, *stand_ins])


def allow_in_torch_load() -> None:
    after_import({"torch.serialization": _grant})
