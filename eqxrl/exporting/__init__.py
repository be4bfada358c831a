"""Write a policy as ONNX, for programs that have no JAX."""
