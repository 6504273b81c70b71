"""ONNX models: read in `files/`, written in `algebra/` by the table in `operators/`, and run in stages."""
