"""Running a model: devices, graph capture, the solver, the training loop and inference."""
