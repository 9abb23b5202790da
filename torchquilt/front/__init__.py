"""From a model to its programs: tracing, autograd, and the object that users call."""
