"""DLPack under the names that PyTorch has here."""

from jflow.core.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
