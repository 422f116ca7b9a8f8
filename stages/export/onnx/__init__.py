"""ONNX graphs and ONNX Runtime sessions."""
