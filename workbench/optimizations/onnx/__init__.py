"""ONNX export: graphs written from the weights, and run by ONNX Runtime."""
