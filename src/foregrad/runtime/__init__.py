"""What runs on every call: guards, the generated step functions, and their place in the autograd graph."""
