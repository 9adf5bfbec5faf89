from .errors import LathostError

__all__ = ["LathostError"]
