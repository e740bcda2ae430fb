"""One copy of a dataset for all the processes of a machine."""

from tessalloc._aliases import submodule_getter

__getattr__ = submodule_getter(__name__)
