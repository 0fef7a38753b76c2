"""int8 TFLite models as torch modules."""

from approx_linear.tflite.model import load_tflite

__all__ = ["load_tflite"]
