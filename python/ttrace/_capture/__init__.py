"""The hooks that hand one step's tensors to the native tracer."""
