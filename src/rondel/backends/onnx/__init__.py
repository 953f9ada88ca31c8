"""Programs and layers as ONNX graphs."""
