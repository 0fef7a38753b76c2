"""The version, in a module that any layer of the package may import."""

__version__ = "0.2.0"
