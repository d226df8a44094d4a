"""Writing a CTC model as ONNX, which decodes without torch."""
