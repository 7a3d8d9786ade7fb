"""What a backend writes from a graph: the deployment IR and ONNX."""
