"""What runs on every call: guards, calling conventions, and the programs' place in the autograd graph."""
